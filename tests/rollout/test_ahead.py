"""Sampling ahead, on a stand-in server."""

import threading
import time

import pytest
from lightning import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch.utils.data import DataLoader

from lit_rl import EpisodeLimits, LitRLError, LitRLWarning
from lit_rl.checkpoints import find_last_checkpoint
from lit_rl.samplers import VLLMServer
from tests.support.engines import save_policy
from tests.support.runs import Echo, early_letters, fit, make_data, make_module, make_trainer
from tests.support.stand_in import GENERATE, StandIn


@pytest.fixture
def server(tmp_path_factory):
    with StandIn(save_policy(tmp_path_factory.mktemp("policy"), num_hidden_layers=1)) as server:
        yield server


def ahead(server, by, **settings):
    return make_module(policy=server.name, sampler=VLLMServer(server.url), max_staleness=by, group_size=2, **settings)


def prompts(*records):
    return [[prompt for prompt, _ in step] for record in records for step in record.samples]


def under_way(module):
    return sum(group.under_way for group in module._run.scheduler.buffer)


class Waiting(Callback):
    """Holds the update back until the rollouts ahead are done, so that their staleness is known."""

    def on_before_backward(self, trainer, module, loss):
        while under_way(module):
            time.sleep(0.005)


def test_rollouts_are_sampled_during_earlier_updates_and_corrected_for_it(server):
    threads = set()

    def reward(completions):
        threads.add(threading.current_thread())
        return early_letters(completions)

    record = fit(ahead(server, 2, lr=0.02, rewards=reward), make_data(batch_size=2), Waiting(), max_steps=4)
    assert record.logged("staleness") == [0, 1, 2, 2]
    assert record.logged("logprob_gap")[0] < 1e-5 < record.logged("logprob_gap")[1]
    assert record.logged("capped_tokens")[0] == 0 < sum(record.logged("capped_tokens"))
    assert threads == {threading.main_thread()}
    assert len(server.bodies(GENERATE)) == 4 + 4 * 4  # the start-up check's, and none beyond the last step


def test_nothing_is_sampled_beyond_the_last_epoch(server):
    fit(ahead(server, 2), make_data(["a", "b"], batch_size=1), Waiting(), max_steps=-1, max_epochs=1)
    assert len(server.bodies(GENERATE)) == 4 + 2 * 2


def test_with_weights_that_stay_put_staleness_changes_nothing(server):
    def run(by):
        module = ahead(server, by, lr=0.0, environment=Echo, spare_prompts=1)
        return fit(module, make_data(batch_size=3), max_steps=3).samples

    assert run(2) == run(0)


@pytest.mark.slow
def test_max_open_holds_over_the_rollouts_ahead_and_validation(server):
    alive, counts = set(), []

    class Counted(Echo):
        def __init__(self):
            alive.add(self)
            counts.append(len(alive))

        def close(self):
            alive.remove(self)

    def is_alive(environments):
        return [float(each in alive) for each in environments]

    module = ahead(server, 2, environment=Counted, rewards=is_alive, limits=EpisodeLimits(max_open=3))
    record = fit(module, make_data(batch_size=3, validate=True), max_steps=5, val_check_interval=2)
    assert (max(counts), alive, record.logged("rewards/is_alive")) == (3, set(), [1] * 5)
    assert len(record.evaluations) >= 2


def test_a_resume_skips_no_prompt_and_trains_on_none_twice(server, tmp_path):
    saving, opened, closed = {"default_root_dir": tmp_path, "enable_checkpointing": True}, [], []

    class Counted(Echo):
        def __init__(self):
            opened.append(self)

        def close(self):
            closed.append(self)

    class Stop(Waiting):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 2

    first = fit(ahead(server, 2, environment=Counted), make_data(batch_size=1), Stop(), max_steps=6, **saving)
    assert len(opened) == len(closed) == 2 * 4
    last = find_last_checkpoint(tmp_path)
    second = fit(ahead(server, 2), make_data(batch_size=1), max_steps=6, ckpt_path=last, **saving)
    assert prompts(first, second) == prompts(fit(make_module(group_size=2), make_data(batch_size=1), max_steps=6))
    assert not [thread for thread in threading.enumerate() if thread.name in ("lit_rl-rollout", "lit_rl-vllm")]


def test_no_training_episode_is_drawn_from_the_average_that_validation_uses(server):
    server.seconds_a_token, counts = 0.02, []

    def note(path, body):
        if path.startswith("/pause"):
            counts.append(under_way(module))

    module, server.fault = ahead(server, 2), note
    fit(module, make_data(["a"], validate=True, batch_size=1), EMAWeightAveraging(), max_steps=3, val_check_interval=1)
    assert counts[1::2] == [0, 0, 0]


def test_a_failure_ahead_ends_the_run_at_its_own_step(server, tmp_path):
    server.fault = lambda path, body: path == GENERATE and body["cache_salt"].endswith(":1") and (400, {})
    with pytest.raises(LitRLError, match="refused"):
        fit(ahead(server, 1), make_data(batch_size=1), Waiting(), default_root_dir=tmp_path, enable_checkpointing=True)
    assert find_last_checkpoint(tmp_path).resolve().name.endswith("2.ckpt")


def test_a_rollout_whose_settings_changed_is_sampled_again(server):
    class Grow(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.group_size = 3

    with pytest.warns(LitRLWarning, match="sampled again"):
        record = fit(ahead(server, 1), make_data(batch_size=1), Grow(), max_steps=2)
    assert [len(step) for step in record.samples] == [2, 3]


def test_a_loader_of_the_users_is_refused(server):
    with pytest.raises(LitRLError, match="only an RLDataModule"):
        make_trainer().fit(ahead(server, 1), DataLoader([{"prompt": "a"}]))
