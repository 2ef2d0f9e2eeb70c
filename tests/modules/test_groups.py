"""Groups that can't be compared in the usual way: their rewards are equal, or their problems are not."""

from itertools import count

import pytest
import torch
from lightning import Callback

from lit_rl import PPO, Sampling
from lit_rl.advantages import GroupNormalized, ReinforcePlusPlus
from lit_rl.envs import StepResult
from tests.support.runs import letters, simple_module, trace


def penalties(rollout, kl_coef):
    """Each episode's, less its group's mean."""
    totals = (kl_coef * (rollout.old_logprobs - rollout.ref_logprobs)).where(rollout.mask, 0).sum(dim=1).view(4, 3)
    return (totals - totals.mean(dim=1, keepdim=True)).flatten()


def test_a_penalty_keeps_its_size_in_a_group_of_equal_rewards_and_other_groups_are_scaled():
    def equal_in_two_groups(group_ids):
        return [place % 3 if group < 2 else 0.7 for place, group in enumerate(group_ids)]

    (rollout,) = trace(simple_module(rewards=equal_in_two_groups, kl_in="reward", kl_coef=0.01), nudge=0.03).rollouts
    advantages, expected = rollout.advantages[:, 0], -penalties(rollout, 0.01)
    assert expected[6:].abs().max() > 1e-4
    torch.testing.assert_close(advantages[6:], expected[6:], atol=1e-6, rtol=0)
    torch.testing.assert_close(advantages[:6].view(2, 3).std(dim=1), torch.ones(2))


@pytest.mark.parametrize("advantage", [GroupNormalized("batch"), ReinforcePlusPlus(), ReinforcePlusPlus(baseline=True)])
def test_nor_is_it_scaled_up_in_a_whole_rollout_of_equal_rewards(advantage):
    settings = {"rewards": lambda prompts: [1.0] * len(prompts), "kl_in": "reward", "kl_coef": 0.01}
    (rollout,) = trace(simple_module(advantage=advantage, **settings), nudge=0.03).rollouts
    assert 1e-4 < rollout.advantages.abs().max() < 0.05


def test_nor_does_ppo_scale_it_up_while_nothing_has_earned_a_reward():
    module = simple_module(PPO, rewards=lambda prompts: [0.0] * len(prompts), kl_coef=0.01, value_head_lr=0.0)
    _, rollout = trace(module, None, MovePolicy(), max_steps=2).rollouts
    assert 1e-4 < rollout.advantages.abs().max() < 0.1


class MovePolicy(Callback):
    """Moves the policy off its reference, and leaves the critic's values at 0."""

    def on_train_batch_end(self, trainer, module, *_):
        module.networks.policy.model.lm_head.weight.data *= 1.5


def test_an_environment_that_ignores_its_seed_is_told_of():
    problems = count()

    class Unseeded:
        def reset(self, row, seed):
            return "a" * (1 + next(problems))

        def step(self, text):
            return StepResult(None, done=True)

    with pytest.warns(match="Despite their common seed, two episodes of a group opened differently: …a+… and …a+…"):
        trace(simple_module(environment=Unseeded, rewards=letters, sampling=Sampling(2)))
