"""The episodes that each method needs to reach plain GRPO's final accuracy: `python -m benchmarks.efficiency`.

A finished run is kept and not repeated.
"""

import argparse
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from lightning import Callback, Trainer

from benchmarks.measure import DEVICE, hardware
from benchmarks.mixed_tasks import TASKS, warm_start
from benchmarks.results import QUIET, remembered
from lit_rl import GRPO, RLDataModule, Sampling, callbacks

METHODS = {
    "plain": lambda: [],
    "spares": lambda: [],
    "curriculum": lambda: [callbacks.Curriculum(by="level")],
    "hints": lambda: [callbacks.Curriculum(by="level"), callbacks.Hints("solution")],
}


class Curve(Callback):
    """Measures held-out accuracy at equal intervals of episodes, and stops the run when it has played its budget."""

    def __init__(self, task, held_out):
        self.task = task
        self.held_out = held_out
        self.played = 0
        self.equal_groups = []
        self.points = []

    def reward(self, completions, answer):
        """The task's reward. It sees the groups that were dropped too, so the episodes are counted here."""
        self.played += len(completions)
        return self.task.reward(completions, answer=answer)

    def on_train_start(self, trainer, module):
        self.validate(module)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.equal_groups.append(outputs["metrics"]["train/equal_groups"])
        if self.played >= len(self.points) * self.task.episodes / self.task.validations:
            self.validate(module)
        trainer.should_stop |= self.played >= self.task.episodes

    def validate(self, module):
        replies = module.generate([row["prompt"] for row in self.held_out], Sampling(temperature=0))
        scores, levels = self.task.reward(replies, answer=[row["answer"] for row in self.held_out]), {}
        for row, score in zip(self.held_out, scores, strict=True):
            levels.setdefault(row["level"], []).append(score)
        by_level = {level: fmean(values) for level, values in levels.items()}
        self.points.append({"episodes": self.played, "accuracy": fmean(scores), "levels": by_level})
        print(f"{self.played} episodes: {fmean(scores):.3f}", flush=True)


def train(task, method, seed):
    training, held_out = task.split()
    curve, start = Curve(task, held_out), time.process_time()
    spares = task.prompts if method == "spares" else 0
    sampling = Sampling(task.max_new_tokens)
    module = GRPO(task.policy, rewards=curve.reward, sampling=sampling, lr=task.lr, spare_prompts=spares, seed=seed)
    device = {"accelerator": DEVICE.type, "devices": 1, "precision": hardware()["precision"]}
    trainer = Trainer(max_steps=task.episodes, callbacks=[*METHODS[method](), curve], **device, **QUIET)
    trainer.fit(module, RLDataModule(training, batch_size=task.prompts + spares))
    minutes = (time.process_time() - start) / 60
    return {"points": curve.points, "equal_groups": curve.equal_groups, "cpu_minutes": minutes}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/efficiency"))
    options = parser.parse_args(arguments)
    for name, method, seed in product(options.tasks, options.methods, options.seeds):
        task = TASKS[name]
        if task.policy is None:
            task = replace(task, policy=options.output / name / "model")
            if not (task.policy / "model.safetensors").exists():
                warm_start(task, task.policy)
        result = remembered(options.output / name / f"{method}-{seed}.json", train, task, method, seed)
        print(name, method, seed, [round(point["accuracy"], 3) for point in result["points"]], flush=True)


if __name__ == "__main__":
    main()
