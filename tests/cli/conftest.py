import sys
from types import SimpleNamespace

import pytest

from lit_rl.cli import main
from tests.support.cli import write_config, write_rows
from tests.support.tiny import FEW_CHARACTERS, make_tokenizer, save_model

PROJECT_CODE = '''
import os
import signal
import warnings

from lightning import Callback

from lit_rl.envs import StepResult


class Touchy:
    def reset(self, row, seed):
        self.fails = row["prompt"] == "ab"

    def step(self, text):
        return StepResult(None, 1 / (not self.fails), done=True)


def count_a(completions):
    return [float(completion.count("a")) for completion in completions]


def brevity(completions):
    return [-len(completion) for completion in completions]


def broken(completions):
    return [1 / 0]


def once(completions, trainer_state):
    return [1 / (1 - trainer_state.global_step)] * len(completions)


def odd(completions):
    warnings.warn(chr(27) + "]0;w")
    raise OSError(chr(27) + "[1m")


class Bug(Callback):
    def setup(self, *_, **__):
        raise RuntimeError(chr(27) + "[2J")


class Wait(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            open("waiting", "w").close()
            signal.pause()


class CtrlC(Callback):
    """As a terminal does, interrupts the whole pipeline. That is during the second step's update."""

    def on_before_backward(self, trainer, *_):
        if trainer.global_step == 1 and trainer.is_global_zero and not os.path.exists("interrupted"):
            open("interrupted", "w").close()
            os.killpg(0, signal.SIGINT)


class Crash(Callback):
    """Ends the run with no chance to save, as it starts the step that CRASH_AT names."""

    def on_train_batch_start(self, trainer, *_):
        if str(trainer.global_step + 1) == os.environ.get("CRASH_AT"):
            if "CRASH_HARD" in os.environ:
                os.kill(os.getpid(), signal.SIGKILL)
            trainer.checkpoint_callback.on_exception = lambda *_: None
            raise RuntimeError("crash")
'''


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("policy"), tokenizer=make_tokenizer(FEW_CHARACTERS))


@pytest.fixture
def project(tmp_path, monkeypatch, policy, command_line):
    """A working directory with data, a module of the user's, and run.yaml, whose runs go to out/."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project_code.py").write_text(PROJECT_CODE)
    for name, prompts in {"train": ["ab", "cd", "ef", "gh", "ba", "dc"], "val": ["ha", "bed", "fad"]}.items():
        write_rows(f"{name}.jsonl", [{"prompt": prompt} for prompt in prompts])
    model = {
        "policy": policy,
        "rewards": {"a": "project_code.count_a"},
        "group_size": 4,
        "lr": 0.01,
        "sampling": {"max_new_tokens": 4, "temperature": 0.9},
    }
    data = {"train": "train.jsonl", "val": "val.jsonl", "test": "val.jsonl", "batch_size": 2}
    trainer = {"max_steps": 2, "accelerator": "cpu", "precision": "32-true", "default_root_dir": "out"}
    write_config(model, data=data, trainer=trainer)
    yield tmp_path
    sys.modules.pop("project_code", None)


@pytest.fixture
def cli(project, capsys):
    """Runs a Trainer command on run.yaml in this process."""

    def run(command, *arguments, status=0):
        returned = main([command, "-c", "run.yaml", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert returned == status, err
        return SimpleNamespace(out=out, err=err)

    return run
