"""Promises 1 to 3 as checks on `train(**settings)`, which runs a fresh module for one step."""

from dataclasses import fields, replace

import pytest
import torch

from lit_rl import Rollout
from tests.support.naive import assert_same_gradient, naive_scores


def assert_same_run(actual, expected):
    assert actual.tokens == expected.tokens
    assert_same_gradient(torch.cat(actual.raw_gradients), torch.cat(expected.raw_gradients))
    learned = [{k: v for k, v in run.metrics[0].items() if k.startswith("train/")} for run in (actual, expected)]
    assert learned[0] == pytest.approx(learned[1], rel=1e-3, abs=1e-4)


def assert_padding_changes_nothing(train, usual):
    def widened(*args, **kwargs):
        rollout = from_episodes(*args, **kwargs)
        tables = {field.name: getattr(rollout, field.name) for field in fields(rollout)}
        tables = {name: table for name, table in tables.items() if getattr(table, "ndim", 0) == 2}
        wide = {name: torch.nn.functional.pad(table, (0, 7)) for name, table in tables.items()}
        junk = {torch.float32: torch.nan, torch.long: 99, torch.bool: False}
        return replace(rollout, **{name: t.where(wide["mask"], junk[t.dtype]) for name, t in wide.items()})

    from_episodes = Rollout.from_episodes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rollout, "from_episodes", widened)
        padded = train()
    assert padded.rollouts[0].rewards[:, -7:].isnan().all()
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
