import pytest
import torch

from lit_rl.advantages import GDPO, GroupNormalized, ReinforcePlusPlus
from tests.support.runs import fit, make_module

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "advantage",
    [
        GroupNormalized(),
        ReinforcePlusPlus(),
        *(pytest.param(each, marks=pytest.mark.slow) for each in (GroupNormalized(scale="batch"), GDPO())),
    ],
)
def test_the_size_of_normalised_rewards_changes_no_gradient(advantage):
    def run(size):
        def reward(completions):
            return [size * (row % 3 == 0) for row in range(len(completions))]

        return fit(make_module(rewards=reward, advantage=advantage, kl_coef=0), max_steps=1)

    usual = run(1.0)
    assert usual.metrics[0]["train/grad_norm"] > 0
    for size in (1e20, 1e30):
        huge = run(size)
        torch.testing.assert_close(huge.gradients, usual.gradients, rtol=1e-3, atol=1e-6)
        assert huge.metrics[0]["train/reward_std"] == pytest.approx(size * usual.metrics[0]["train/reward_std"])
