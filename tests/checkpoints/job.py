"""A preemptible job in processes of its own: `python -m tests.checkpoints.job ROOT SETTINGS_AS_JSON`."""

import asyncio
import json
import os
import signal
import sys
import time

import torch
from lightning import Callback

from lit_rl import PPO
from lit_rl.callbacks import Checkpoints
from lit_rl.checkpoints import files, find_last_checkpoint
from lit_rl.ranks import Ranks
from tests.support.parts import controller
from tests.support.processes import started
from tests.support.runs import early_letters, make_data, make_module, make_trainer


class Mishap(Callback):
    """On one rank or all (`None`), once `step` rollouts are done, raises an error or sends itself signals."""

    def __init__(self, what, step, during, rank=0):
        self.what, self.step, self.during, self.rank = what, step, during, rank

    def on_train_start(self, trainer, module):
        module.poll.insert(0, lambda: self._happen(trainer, "sampling"))

    def on_before_backward(self, trainer, *_):
        self._happen(trainer, "update")

    def on_train_batch_start(self, trainer, *_):
        self._happen(trainer, "start")

    def on_train_batch_end(self, trainer, *_):
        print(f"step {trainer.global_step}", flush=True)

    def _happen(self, trainer, during):
        if (trainer.global_step, during) == (self.step, self.during) and self.rank in (None, trainer.global_rank):
            self.step = None
            if self.what == "error":
                raise RuntimeError("a bug on one rank")
            for name in self.what.split():
                os.kill(os.getpid(), signal.Signals[name])
                time.sleep(0.3)  # time for the listener's thread to hear of it


def hanging_on(rank, asynchronous):
    """A reward that at step 2 hangs on one rank, once it has sent SIGTERM to rank 0."""

    def reward(completions, trainer_state):
        if (trainer_state.global_step, Ranks.of_process().rank) == (2, rank):
            os.kill(os.getppid() if rank else os.getpid(), signal.SIGTERM)
            time.sleep(999)
        return early_letters(completions)

    async def in_a_thread(completions, trainer_state):
        return await asyncio.to_thread(reward, completions, trainer_state)

    return in_a_thread if asynchronous else reward


def train(root, mishap=None, every=100, steps=4, module=None, hung_rank=None, asynchronous=False, **trainer):
    module = module or ({} if hung_rank is None else {"rewards": hanging_on(hung_rank, asynchronous)})
    callbacks = [controller(), Checkpoints(every_n_steps=every), *([Mishap(*mishap)] if mishap else [])]
    options = {"enable_checkpointing": True, "default_root_dir": root, "max_steps": steps} | trainer
    make_trainer(*callbacks, **options).fit(make_module(PPO, group_size=2, **module), make_data(), ckpt_path="last")


def last_saved(root):
    """The step and the weights of the newest checkpoint."""
    checkpoint = files.read(find_last_checkpoint(root))
    weights = [files.join(weight).flatten() for _, weight in sorted(checkpoint["state_dict"].items())]
    return checkpoint["global_step"], torch.cat(weights)


def run(root, **settings):
    """The job's status, and what it printed."""
    root.mkdir(exist_ok=True)
    (root / "log.txt").write_text("")
    with started("-m", "tests.checkpoints.job", root, json.dumps(settings), log=root / "log.txt") as process:
        return process.wait(timeout=120), (root / "log.txt").read_text()


if __name__ == "__main__":
    train(sys.argv[1], **json.loads(sys.argv[2]))
