"""Promises 1 to 3 on one device."""

from functools import partial

import pytest
import torch

from lit_rl import GRPO, PPO, RLDataModule, Sampling
from tests.support.promises import assert_padding_changes_nothing, assert_same_run, assert_what_is_sampled_is_scored
from tests.support.runs import ROWS, simple_module, trace
from tests.support.sampling import Echo

EVERYTHING = {"kl_coef": 0.1, "entropy_coef": 0.05, "importance_cap": 2.0, "optimizer": torch.optim.SGD, "epochs": 2}


@pytest.fixture(
    scope="module",
    params=[(GRPO, "gpt2", None), (GRPO, "llama", Echo), (PPO, "llama", None), (PPO, "gpt2", Echo), (GRPO, "t5", None)],
    ids=lambda case: "-".join(getattr(part, "__name__", part) for part in case if part),
)
def case(request):
    algorithm, family, environment = request.param

    def train(**settings):
        sampling = Sampling(max_new_tokens=5, temperature=1.2, top_k=12)
        settings |= {"environment": environment, "sampling": sampling, "top_entropy_fraction": 0.7}
        return trace(simple_module(algorithm, family, **EVERYTHING | settings), nudge=0.03)

    return train, train()


def test_padding_changes_nothing(case):
    assert_padding_changes_nothing(*case)


def test_what_is_sampled_is_what_is_scored(case):
    assert_what_is_sampled_is_scored(case[1])


@pytest.mark.parametrize(
    "split", [{"micro_batch_tokens": 1, "cache_gb": 2e-5}, {"plain": True, "micro_batch_tokens": 50}], ids=str
)
def test_the_split_changes_nothing(case, split):
    train, usual = case
    assert_same_run(train(**split), usual)


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_before_the_first_update_kl_is_0_and_the_ratio_is_1(algorithm, family):
    module = simple_module(algorithm, family, kl_coef=0.1, sampling=Sampling(max_new_tokens=6, temperature=0.7))
    run = trace(module.train(), max_steps=2)
    assert run.logged("kl")[0] == pytest.approx(0, abs=1e-5)
    assert abs(run.logged("kl")[1]) > 1e-3
    assert run.logged("policy_kl") == pytest.approx([0, 0], abs=1e-9)
    assert run.logged("clip_fraction") == [0, 0]
    assert max(run.logged("logprob_gap")) < 1e-5  # so the sampler has the updated weights


def test_draws_depend_on_the_seed_and_the_step_alone():
    frozen = partial(simple_module, lr=0.0)
    usual = trace(frozen(), max_steps=2)
    assert usual.tokens[:12] != usual.tokens[12:]
    assert usual.tokens[:12] != trace(frozen(seed=1)).tokens
    torch.rand(1)
    data = RLDataModule(train=ROWS, val=ROWS, batch_size=4, shuffle=False)
    assert (
        usual.tokens
        == trace(frozen(val_samples=2), data, max_steps=2, val_check_interval=1, num_sanity_val_steps=2).tokens
    )
