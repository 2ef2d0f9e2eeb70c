"""Sampling ahead on the local sampler, whose turns pause for the update."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging

from benchmarks import long_tail
from lit_rl import EpisodeLimits, LitRLError, LitRLWarning, Sampling
from lit_rl.checkpoints import find_last_checkpoint
from lit_rl.envs import Agent
from lit_rl.samplers import LocalSampler
from tests.support.agents import rewriting
from tests.support.naive import naive_scores
from tests.support.runs import Echo, fit, make_data, make_module, tiny
from tests.support.sampling import hybrid

LONG = Sampling(max_new_tokens=30)


def ahead(by=1, **settings):
    return make_module(**{"max_staleness": by, "group_size": 2, "sampling": LONG, "kl_coef": 0} | settings)


def prompts(*runs):
    return [[prompt for prompt, _ in step] for run in runs for step in run.samples]


def paused_turns(run):
    return [step for episode in run.episodes for step in episode.steps if len(set(step.versions)) > 1]


class Snapshots(Callback):
    """Keeps the policy of each version."""

    def __init__(self):
        self.models = []

    def on_train_batch_start(self, trainer, module, *_):
        self.models.append(deepcopy(module.networks.policy.model))


@torch.no_grad()
def assert_drawn_by_their_versions(run, models):
    for episode in run.episodes:
        versions = torch.tensor([version for step in episode.steps for version in step.versions])
        by_version = torch.stack([naive_scores(model, episode)[0] for model in models])
        found = torch.tensor([logprob for step in episode.steps for logprob in step.logprobs])
        torch.testing.assert_close(found, by_version.gather(0, versions[None])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model", "by"), [(tiny, 1), (tiny, 2), (lambda: hybrid("LFM2"), 1)], ids=["1", "2", "hybrid"])
def test_a_paused_turn_goes_on_under_the_new_weights_and_each_token_knows_which_drew_it(model, by):
    snapshots = Snapshots()
    run = fit(ahead(by, policy=model(), lr=0.02), make_data(batch_size=1), snapshots, max_steps=6)
    assert paused_turns(run)
    assert_drawn_by_their_versions(run, snapshots.models)
    for step, rollout in enumerate(run.rollouts):
        assert all(step - by <= min(turn.versions) for episode in rollout.episodes for turn in episode.steps)
    assert max(metrics.get("train/logprob_gap", 0) for metrics in run.metrics) > 1e-3
    assert any("train/capped_tokens" in metrics for metrics in run.metrics)


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": LocalSampler(draft_tokens=2), "sampling": Sampling(30, top_p=0.9, stop="ab")},
        {"plain": True},
        {"environment": Echo, "spare_prompts": 1, "limits": EpisodeLimits(max_open=3), "sampling": Sampling(9)},
        pytest.param(
            {"environment": Agent(rewriting), "rewards": None, "sampling": Sampling(9)}, marks=pytest.mark.slow
        ),
    ],
    ids=["drafts", "plain", "environment", "agent"],
)
def test_with_weights_that_stay_put_staleness_changes_no_episode(settings):
    def run(by):
        return fit(ahead(by, lr=0.0, **settings), make_data(batch_size=2, validate=True), val_check_interval=2)

    found, expected = run(2), run(0)
    assert (found.samples, found.validated) == (expected.samples, expected.validated)


def test_the_present_rollout_gets_the_rows_first():
    """With room for one row, the next rollout can start only once this one has ended, and so not before the update."""
    run = fit(
        ahead(cache_gb=1e-7, spare_prompts=1, rewards=lambda prompts: [0] * len(prompts)), make_data(batch_size=2)
    )
    assert run.logged("staleness") == [0, 0, 0]


def test_no_training_token_is_drawn_from_the_average_that_validation_uses():
    snapshots, data = Snapshots(), make_data(["a", "b"], batch_size=1, validate=True)
    run = fit(ahead(lr=0.02), data, EMAWeightAveraging(), snapshots, max_steps=6, val_check_interval=1)
    assert paused_turns(run)
    assert_drawn_by_their_versions(run, snapshots.models)


def test_generating_between_steps_loses_no_paused_turn():
    class Generate(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.generate(["ab"])

    runs = [fit(ahead(), make_data(batch_size=1), *callbacks, max_steps=6) for callbacks in ([], [Generate()])]
    assert paused_turns(runs[0])
    assert runs[0].samples == runs[1].samples


def test_a_resume_skips_no_prompt_and_leaves_no_environment_open(tmp_path):
    saving, alive = {"default_root_dir": tmp_path, "enable_checkpointing": True, "max_steps": 5}, set()

    class Counted(Echo):
        def __init__(self):
            alive.add(self)

        def close(self):
            alive.remove(self)

    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            assert alive
            trainer.should_stop = trainer.global_step == 2

    first = fit(ahead(2, environment=Counted), make_data(batch_size=1), Stop(), **saving)
    assert not alive
    second = fit(ahead(2), make_data(batch_size=1), ckpt_path=find_last_checkpoint(tmp_path), **saving)
    assert prompts(first, second) == prompts(fit(ahead(0), make_data(batch_size=1), max_steps=5))


def test_a_mistake_in_a_later_batch_ends_the_run_at_its_own_step(tmp_path):
    class Refusing(LocalSampler):
        def submit(self, request):
            if request.episode[2] == 2:
                raise LitRLError("The third rollout is refused.")
            super().submit(request)

    with pytest.raises(LitRLError, match="third rollout"):
        fit(ahead(2, sampler=Refusing()), default_root_dir=tmp_path, enable_checkpointing=True)
    assert find_last_checkpoint(tmp_path).resolve().name.endswith("2.ckpt")


@pytest.mark.timeout(120)
def test_the_plain_path_finishes_a_wave_that_holds_only_a_failed_rollouts_turns():
    class Refusing(LocalSampler):
        def submit(self, request):
            if request.episode[2:] == (1, 0, 1):
                raise LitRLError("The second rollout is refused.")
            super().submit(request if request.episode[2] else replace(request, sampling=Sampling(1)))

    with pytest.raises(LitRLError, match="second rollout"):
        fit(ahead(sampler=Refusing(), plain=True), make_data(batch_size=1))


def test_running_out_of_memory_while_validation_finishes_the_rollouts_ahead_names_the_cure():
    class Greedy(LocalSampler):
        def poll(self):
            if module.trainer.validating:
                raise torch.OutOfMemoryError
            return super().poll()

    module = ahead(sampler=Greedy(), environment=Echo, limits=EpisodeLimits(max_open=1))
    with pytest.raises(LitRLError, match="Out of memory in the wait phase"):
        fit(module, make_data(batch_size=1, validate=True), val_check_interval=1)


def test_a_rollout_whose_settings_changed_is_sampled_again():
    class Grow(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.group_size = 3

    with pytest.warns(LitRLWarning, match="sampled again"):
        run = fit(ahead(), make_data(batch_size=1), Grow())
    assert [len(step) for step in run.samples] == [2, 3, 3]


def test_with_long_tailed_lengths_a_step_takes_a_fifth_fewer_passes():
    plain, stale, _ = long_tail.main(["--prompts", "2", "--median", "12", "--steps", "6"])
    assert stale <= 0.8 * plain
