"""`perf/tokens_per_pass`, from what the sampler says of its passes."""

from dataclasses import replace

import pytest

from lit_rl.samplers import LocalSampler
from tests.support.runs import simple_module, trace


class Counting(LocalSampler):
    """Claims the same number of passes for every poll, so that a mean of the polls' ratios would be wrong."""

    def __init__(self, passes):
        super().__init__()
        self.passes, self.polls = passes, []

    def poll(self):
        self.polls.append(replace(super().poll(), passes=self.passes))
        return self.polls[-1]


def test_it_is_a_ratio_of_sums_over_the_rollout_with_its_spare_prompts():
    sampler = Counting(passes=2)
    (metrics,) = trace(
        simple_module(sampler=sampler, rewards=lambda prompts: [0] * len(prompts), spare_prompts=2)
    ).timings
    tokens = sum(progress.tokens for progress in sampler.polls)
    assert metrics["perf/tokens_per_pass"] == pytest.approx(tokens / (2 * len(sampler.polls)))


def test_it_is_absent_if_the_sampler_counts_no_passes():
    assert "perf/tokens_per_pass" not in trace(simple_module(sampler=Counting(passes=0))).timings[0]
