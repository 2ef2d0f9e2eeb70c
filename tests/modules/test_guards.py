"""What the modules refuse, skip or survive, and the settings that steer their updates."""

from dataclasses import dataclass

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lit_rl import GRPO, PPO, EpisodeLimits, LitRLError, LitRLWarning, RLDataModule, Sampling
from lit_rl.advantages import GAE, GDPO
from lit_rl.callbacks import RefreshReference
from lit_rl.envs import StepResult
from lit_rl.modules.checks import check_trainer
from lit_rl.objectives import GSPO, Clipped
from tests.support.runs import ROWS, letters, make_trainer, simple_module, trace
from tests.support.sampling import Echo
from tests.support.tiny import make_model


@pytest.mark.parametrize(
    ("algorithm", "settings", "reason"),
    [
        (GRPO, {"group_size": 1}, "group of 1 learns nothing"),
        (GRPO, {"sampling": Sampling(temperature=0)}, "can't explore at temperature 0"),
        (GRPO, {"advantage": GAE()}, "needs a critic"),
        (GRPO, {"kl_estimator": "kl"}, "no expected gradient"),
        (GRPO, {"advantage": GDPO(), "kl_in": "reward"}, "would not see a KL penalty"),
        (GRPO, {"objective": GSPO(), "environment": Echo}, "erases GroupNormalized's credit for each turn"),
        (PPO, {"objective": GSPO()}, "erases GAE's credit for each token"),
        (PPO, {"group_size": 1, "spare_prompts": 1}, "Raise group_size"),
        (GRPO, {"minibatches": 5}, "can't fill 5 minibatches"),
        (GRPO, {"rewards": None}, "Nothing gives a reward"),
        (GRPO, {"family": "t5", "environment": Echo}, "single turns only"),
        (GRPO, {"sampling": Sampling(max_new_tokens=512)}, "Lower max_new_tokens"),
        (GRPO, {"sampling": Sampling(max_new_tokens=508)}, "Lower max_new_tokens"),
        (GRPO, {"limits": EpisodeLimits(max_tokens=9)}, "only 8 fit: limits.max_tokens is 9"),
        (PPO, {"critic": make_model("gpt2", n_positions=12)}, "only 6 fit: the critic has 12 positions"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(algorithm, settings, reason):
    with pytest.raises(LitRLError, match=reason):
        trace(simple_module(algorithm, **settings))


@pytest.mark.parametrize(
    ("option", "cure"),
    [({"gradient_clip_val": 1.0}, "max_grad_norm"), ({"accumulate_grad_batches": 2}, "micro_batch_tokens")],
)
def test_the_trainers_own_clipping_and_accumulation_point_to_the_modules(option, cure):
    with pytest.raises(LitRLError, match=cure):
        trace(simple_module(), **option)


def test_a_static_graph_is_refused():
    with pytest.raises(LitRLError, match="static_graph"):
        check_trainer(Trainer(accelerator="cpu", strategy=DDPStrategy(static_graph=True), logger=False))


def test_a_reference_that_doesnt_exist_is_missed_before_the_first_step():
    with pytest.raises(LitRLError, match="no reference to refresh"):
        trace(simple_module(), None, RefreshReference(100))


@dataclass
class Poisoned(Clipped):
    bad_calls: range = range(1, 2)
    calls: int = 0

    def __call__(self, *args):
        self.calls += 1
        return super().__call__(*args) * (torch.nan if self.calls - 1 in self.bad_calls else 1)


def test_a_non_finite_loss_never_reaches_the_weights():
    with pytest.warns(LitRLWarning, match="not finite"):
        run = trace(simple_module(objective=Poisoned()), max_steps=3)
    assert run.logged("skipped_updates") == [0, 1, 0]
    assert torch.equal(run.weights[2], run.weights[1])  # nor does Adam's momentum move them
    assert run.weights[3].isfinite().all()
    assert not torch.equal(run.weights[3], run.weights[2])


def test_a_run_whose_losses_stay_non_finite_stops():
    with pytest.raises(LitRLError, match="last 20 updates"):
        trace(simple_module(objective=Poisoned(bad_calls=range(99)), epochs=30))


def test_during_critic_warm_up_only_the_value_head_moves():
    run = trace(simple_module(PPO, critic_warmup=1), max_steps=2)
    head = sum(weight.numel() for weight in run.module.networks.value_head.parameters())
    first, second = ((after != before).sum() for before, after in zip(run.weights[:-1], run.weights[1:], strict=True))
    assert 0 < first <= head < second


def test_stop_kl_ends_a_rollouts_updates():
    assert trace(simple_module(PPO, epochs=4, stop_kl=1e-6)).logged("updates") == [1]
    assert trace(simple_module(PPO, epochs=4, stop_kl=1e3)).logged("updates") == [4]


def test_the_learning_rate_warms_up_and_decays_by_rollout():
    run = trace(simple_module(lr=0.01, lr_schedule="linear", warmup_steps=1, epochs=2), max_steps=5)
    assert run.logged("lr") == pytest.approx([0.005, 0.01, 0.0075, 0.005, 0.0025])
    assert run.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.0025)


def test_spare_prompts_replace_equal_groups_in_order():
    def flat_for_ab(prompts):
        return [0.0 if prompt == "ab" else float(row) for row, prompt in enumerate(prompts)]

    run = trace(simple_module(rewards=flat_for_ab, spare_prompts=2))
    assert [episode.sample.prompt for episode in run.episodes[::3]] == ["cde fgh a", "f"]


class Fragile:
    def reset(self, row, seed):
        self.prompt = row["prompt"]

    def step(self, text):
        if self.prompt == "f":
            raise OSError("the sandbox is down")
        return StepResult("", letters([text])[0], done=True)


@pytest.mark.parametrize(("penalty", "score"), [(None, 0.0), (-1.0, -1.0)])
def test_a_failing_environment_costs_its_episodes_alone(penalty, score):
    with pytest.warns(LitRLWarning, match="the sandbox is down"):
        run = trace(simple_module(environment=Fragile, rewards=None, limits=EpisodeLimits(failure_reward=penalty)))
    assert [episode.score for episode in run.episodes if episode.error] == [score] * 3
    assert (run.logged("environment_failures"), run.logged("unscored")) == ([3], [0])
    assert not torch.equal(*run.weights)


def test_a_validation_is_judged_whole_and_not_batch_by_batch():
    def validate(rows):
        data = RLDataModule(val=rows, val_batch_size=1)
        return make_trainer().validate(simple_module(environment=Fragile), data, verbose=False)[0]

    assert validate(ROWS)["val/environment_failures"] == 1
    with pytest.raises(LitRLError, match="2 of 3 episodes"):
        validate(["ab", "f", "f"])


def test_failures_are_counted_even_if_a_spare_replaces_their_group():
    data = RLDataModule(train=["ab", "f", "cd", "gh a"], batch_size=4, shuffle=False)
    run = trace(simple_module(environment=Fragile, spare_prompts=1), data)
    assert (run.logged("environment_failures"), run.logged("unscored")) == ([3], [0])


def test_under_gdpo_a_crash_loses_to_any_answer():
    class CrashesOnA(Fragile):
        def step(self, text):
            return StepResult("", 1 / ("a" not in text) - 1, done=True)

    settings = {"environment": CrashesOnA, "rewards": None, "limits": EpisodeLimits(failure_reward=-10)}
    (rollout,) = trace(simple_module(advantage=GDPO(), group_size=8, **settings)).rollouts
    crashed = torch.tensor([episode.error is not None for episode in rollout.episodes])
    assert rollout.advantages[crashed, 0].max() < 0 <= rollout.advantages[~crashed, 0].min()


def test_when_most_of_a_rollout_fails_the_run_stops_with_the_first_traceback():
    data = RLDataModule(train=[*ROWS[:1], *[{"prompt": "f"}] * 2], batch_size=3)
    with pytest.raises(LitRLError, match=r"(?s)6 of 9 episodes.*Traceback.*the sandbox is down"):
        trace(simple_module(environment=Fragile), data)


def test_predict_returns_each_batchs_episodes():
    batches = make_trainer().predict(simple_module(), RLDataModule(test=ROWS, val_batch_size=3))
    assert [[episode.sample.id for episode in batch] for batch in batches] == [[0, 1, 2], [3]]
