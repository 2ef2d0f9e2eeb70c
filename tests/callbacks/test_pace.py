"""The estimate of the time left, on a clock that the test moves."""

import re
from types import SimpleNamespace

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lit_rl.callbacks import Progress, progress
from tests.support.runs import make_data, make_module, make_trainer


@pytest.fixture
def clock(monkeypatch):
    seconds = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: sum(seconds)))
    return seconds


def test_a_logs_lines_say_what_is_left_and_forget_the_slow_first_step(clock, capsys):
    tick = LambdaCallback(on_train_batch_start=lambda trainer, *_: clock.append(60 if trainer.global_step else 600))
    make_trainer(tick, Progress(heartbeat=1e9), max_steps=4, enable_progress_bar=True).fit(make_module(), make_data())
    left = re.findall(r"^step \d/4 .*?(\S+ left)?$", capsys.readouterr().out, re.M)
    assert left == ["0:30:00 left", "0:02:00 left", "0:01:00 left", ""]


def test_a_long_validation_says_what_is_left(clock, capsys):
    tick = LambdaCallback(on_validation_batch_end=lambda *_: clock.append(90))
    trainer = make_trainer(tick, Progress(heartbeat=0), enable_progress_bar=True)
    trainer.validate(make_module(), make_data(validate=True, val_batch_size=1), verbose=False)
    assert re.search(r"^validation batch 2/5: .* 0:06:00 left$", capsys.readouterr().out, re.M)


def test_a_resumed_run_counts_only_its_own_steps_and_an_endless_one_has_no_estimate(clock):
    resumed, endless = progress.Pace(90, 100), progress.Pace(0, None)
    clock.append(5)
    resumed.advance()
    endless.advance()
    assert (resumed.seconds_left(), endless.seconds_left()) == (45, float("inf"))
