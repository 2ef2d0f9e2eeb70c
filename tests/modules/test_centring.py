"""What moves the value head's bias. test_updates.py compares whole centred updates with the naive learner's."""

import pytest
import torch

from lit_rl import PPO, RLDataModule
from lit_rl.data import DataSource
from lit_rl.losses import Distillation
from tests.support.runs import LAST, ROWS, SAVING, Run, fit, make_module, tiny

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


class Moves(Run):
    """Records how far each step moved the bias, and turns centring on or off before each."""

    def __init__(self, *centres):
        super().__init__()
        self.centres, self.moves = list(centres), []

    def on_train_batch_start(self, trainer, module, *_):
        self.before = module.networks.value_head.bias.item()
        module.center_values = self.centres.pop(0) if self.centres else module.center_values

    def on_train_batch_end(self, trainer, module, *arguments):
        super().on_train_batch_end(trainer, module, *arguments)
        self.moves.append(module.networks.value_head.bias.item() - self.before)

    def mean_error(self, step):
        flat = self.rollouts[step].flat
        return pytest.approx((flat.returns - flat.values)[flat.mask].mean().item(), abs=1e-6)


def ppo(algorithm=PPO, **settings):
    return make_module(algorithm, **{"value_head_lr": 0.01, "compile": False} | settings)


class OwnOptimizer(PPO):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, weight_decay=1.0)


@pytest.mark.parametrize("settings", [{"algorithm": OwnOptimizer}, {"critic_warmup": 1, "minibatches": 2}])
def test_the_bias_moves_by_the_mean_error_that_callbacks_see_and_by_nothing_else(settings):
    run = fit(ppo(**settings), run=Moves(), max_steps=2)
    assert run.moves == [run.mean_error(0), run.mean_error(1)]


def test_centring_can_be_turned_off_and_on_in_a_run_and_as_it_resumes():
    run = fit(ppo(), run=Moves(True, False, True), **SAVING)
    assert run.moves[::2] == [run.mean_error(0), run.mean_error(2)]
    assert abs(run.moves[1]) == pytest.approx(0.01, rel=1e-3)  # Adam's first step is its rate.
    run.trainer.save_checkpoint(LAST)
    resumed = fit(ppo(center_values=False), run=Moves(), max_steps=4, ckpt_path=LAST, **SAVING)
    assert 0 < abs(resumed.moves[0]) < 0.011


def test_a_skipped_update_leaves_the_bias():
    run = fit(ppo(rewards=lambda prompts: [1e30, 0] * (len(prompts) // 2)), run=Moves(), max_steps=1)
    assert (run.logged("skipped_updates"), run.moves) == ([1], [0])


def test_an_episode_that_only_a_teacher_judges_gives_the_critic_no_target():
    rewarded = DataSource(ROWS[:2], rewards=lambda prompts: [5.0] * len(prompts))
    data = RLDataModule({"rewarded": rewarded, "taught": ROWS[2:]}, batch_size=2)
    rollout = fit(ppo(rewards=None, losses=[Distillation(tiny(seed=1))]), data, max_steps=2).rollouts[1]
    unscored = rollout.mask & torch.tensor([episode.score is None for episode in rollout.episodes])[:, None]
    assert rollout.values[unscored].min() > 1
    assert torch.equal(rollout.returns[unscored], rollout.values[unscored])
