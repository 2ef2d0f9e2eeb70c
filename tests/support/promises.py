"""Promises 1 to 3 as checks on `train(**settings)`, which runs a fresh module for one step."""

from dataclasses import replace

import pytest
import torch

from lit_rl.functional.spans import Spans
from lit_rl.modules import split
from tests.support.naive import assert_same_gradient, naive_scores


def assert_same_run(actual, expected):
    assert actual.tokens == expected.tokens
    assert_same_gradient(torch.cat(actual.raw_gradients), torch.cat(expected.raw_gradients))
    learned = [{k: v for k, v in run.metrics[0].items() if k.startswith("train/")} for run in (actual, expected)]
    assert learned[0] == pytest.approx(learned[1], rel=1e-3, abs=1e-4)


def assert_padding_changes_nothing(train, usual):
    def widened(*args, usual=Spans.of):
        spans = usual(*args)
        return replace(spans, width=spans.width + 7)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Spans, "of", staticmethod(widened))
        patch.setattr(split, "TABLE_CELLS", 12)  # so that a micro-batch's loss takes several tables
        padded = train()
    assert not padded.rollouts[0].mask[:, -7:].any()
    assert_same_run(padded, usual)


@torch.no_grad()
def assert_what_is_sampled_is_scored(run):
    rollout, temperature = run.rollouts[0], run.module.sampling.temperature
    expected = torch.cat([naive_scores(run.start[0], episode, temperature)[0] for episode in rollout.episodes])
    old = rollout.old_logprobs[rollout.mask]
    ran = ~old.isnan()
    assert ran.any()
    torch.testing.assert_close(rollout.sampler_logprobs[rollout.mask], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(old[ran], expected[ran], atol=1e-4, rtol=0)
    assert run.logged("logprob_gap")[0] < 1e-5
