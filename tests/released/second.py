"""Runs of the second release, which leave to it the rate, the lengths and the rows to hold out.

Commit db96313 wrote the data, and it must never be made again by a later one. With this folder's scripts and
tests/support/ in a checkout of it:

    python -m tests.released.second /tmp/lit-rl

Then copy `stored` to second/. Its `run` is what `lit-rl fit` wrote, less TensorBoard's events and the links.
"""

import csv
import json
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

from lightning import Trainer

from lit_rl import GRPO, RLDataModule
from lit_rl.cli import main
from tests.released.runs import HERE, Values, length, letters, write

DATA = HERE / "second"
PROMPTS = ["ab", "cde f", "g", "hah bed", "fad", "bag", "e", "dab", "head", "cab"]
REPEATED = [*PROMPTS[:4], "dab", *PROMPTS[5:]]  # the rows that are held out are "g", the later "dab" and "cab"
CONFIG = """\
model:
  class_path: lit_rl.GRPO
  init_args:
    policy: model
    rewards: {letters: tests.released.runs.letters, length: tests.released.runs.length}
    group_size: 4
    kl_coef: 0.1
    val_sampling: {temperature: 0.6}
    val_samples: 2
    val_metrics: {prompt: tests.released.second.which_prompt}
data: {train: rows.jsonl, val_split: 3, batch_size: 3}
trainer: {accelerator: cpu, precision: 32-true, max_steps: 2, val_check_interval: 2, default_root_dir: run}
"""


def which_prompt(prompts):
    """Its mean tells which prompts were validated on."""
    return [2.0 ** PROMPTS.index(prompt) for prompt in prompts]


def enter_project(folder):
    """The working directory of these runs, as their user left it."""
    shutil.copytree(HERE / "model", folder / "model")
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    (folder / "mine.yaml").write_text(CONFIG)
    os.chdir(folder)


def module():
    rewards = {"letters": letters, "length": length}
    return GRPO("model", rewards=rewards, group_size=4, val_metrics={"prompt": which_prompt}, seed=0)


def play(module, steps, ckpt_path=None):
    """What a plain Trainer logs. One of the prompts that it holds out is also among its training rows."""
    trainer = Trainer(
        accelerator="cpu",
        max_steps=steps,
        val_check_interval=2,
        check_val_every_n_epoch=None,
        logger=(values := Values()),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = RLDataModule([{"prompt": prompt} for prompt in REPEATED], val_split=3, batch_size=3)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return dict(values.logged)


def resume(config):
    """What the run's folder holds after two more steps, but for the timings."""
    assert main(["fit", "-c", config, "--trainer.max_steps", "4", "--ckpt_path", "last"]) == 0
    logged = defaultdict(list)
    for row in csv.DictReader(Path("run/metrics.csv").read_text().splitlines()):
        for name, value in row.items():
            if value and name != "step" and not name.startswith(("time/", "perf/")):
                logged[name].append([int(row["step"]), float(f"{float(value):.7g}")])
    return dict(logged)


def make(folder):
    enter_project(folder)
    stored = folder / "stored"
    assert main(["fit", "-c", "mine.yaml"]) == 0
    shutil.copytree("run", stored / "run", ignore=shutil.ignore_patterns("events.*", "last.ckpt", "best.ckpt"))
    play(module(), 2)
    shutil.copytree("checkpoints", stored / "checkpoints", ignore=shutil.ignore_patterns("last.ckpt", "best.ckpt"))
    write(stored, "run-resumed", resume("mine.yaml"))
    logged = play(module(), 4, "last")
    write(stored, "python-resumed", {name: each for name, each in logged.items() if not name.startswith("perf/")})


if __name__ == "__main__":
    make(Path(sys.argv[1]))
