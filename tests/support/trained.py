"""A step of training that is saved, and the ways out of it."""

from pathlib import Path

import pytest
import torch

from lit_rl import GRPO
from lit_rl.checkpoints import export
from tests.support.runs import LAST, SAVING, fit, logits, make_module


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def train(policy, algorithm=GRPO, trainer=None, **settings):
    module = make_module(algorithm, policy, **{"lr": 1e-2} | settings)
    fit(module, **{"max_steps": 1} | SAVING | (trainer or {}))
    return module


def policy_logits(module):
    return logits(module.networks.policy.model)


def both_exports(module, adapter=False):
    """The folders that the checkpoint and the live module give."""
    folders = [Path(f"{way}-{'adapter' if adapter else 'whole'}") for way in ("exported", "saved")]
    export(LAST, folders[0], adapter)
    module.save_pretrained(folders[1], adapter)
    return folders


def assert_logits(model, expected):
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=2e-5)
