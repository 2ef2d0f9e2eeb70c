"""The episodes that each method needs to reach plain GRPO's final accuracy: `python -m benchmarks.efficiency`.

A finished run is kept and not repeated.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from lightning import Callback, Trainer

from benchmarks.measure import DEVICE, hardware
from benchmarks.mixed_tasks import TASKS, warm_start
from benchmarks.results import BLUE, GREEN, GREY, ORANGE, QUIET, cell, picture, print_table, remembered
from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.callbacks import Curriculum, Hints

METHODS = {
    "plain": ("Plain GRPO", GREY),
    "spares": ("spare_prompts", ORANGE),
    "curriculum": ("Curriculum", BLUE),
    "hints": ("Curriculum and Hints", GREEN),
}
COLUMNS = ["Method", "Episodes to the target", "By seed", "Share of plain GRPO's", "Final accuracy", "Equal groups"]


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
    print(f"Training {task.policy} by {METHODS[method][0]}, with seed {seed}", flush=True)
    training, held_out = task.split()
    curve, start = Curve(task, held_out), time.process_time()
    spares = task.prompts if method == "spares" else 0
    callbacks = {"curriculum": [Curriculum(by="level")], "hints": [Curriculum(by="level"), Hints("solution")]}
    sampling = Sampling(task.max_new_tokens)
    module = GRPO(task.policy, rewards=curve.reward, sampling=sampling, lr=task.lr, spare_prompts=spares, seed=seed)
    device = {"accelerator": DEVICE.type, "devices": 1, "precision": hardware()["precision"]}
    trainer = Trainer(max_steps=task.episodes, callbacks=[*callbacks.get(method, []), curve], **device, **QUIET)
    trainer.fit(module, RLDataModule(training, batch_size=task.prompts + spares))
    minutes = (time.process_time() - start) / 60
    return {"points": curve.points, "equal_groups": curve.equal_groups, "cpu_minutes": minutes}


def smoothed(run, grid):
    """Rows of episodes and accuracy: the start, and then the mean of each three validations in a row."""
    # A step with spares can pass a point of the grid.
    accuracies = np.interp(grid, *([point[key] for point in run["points"]] for key in ("episodes", "accuracy")))
    points = np.column_stack([grid, accuracies])
    return np.vstack([points[0], (points[:-2] + points[1:-1] + points[2:]) / 3])


def reach(curve, target):
    """The episodes at which the line through the curve's points first meets the target, or `None`."""
    for place, (episodes, accuracy) in enumerate(curve):
        if accuracy >= target:
            return np.interp(target, *curve[place - 1 : place + 1].T[::-1]) if place else episodes
    return None


def report(name, task, runs, axes):
    """Print and draw one task's runs, which are listed by method."""
    grid = np.linspace(0, task.episodes, task.validations + 1)
    curves = {method: np.array([smoothed(run, grid) for run in each]) for method, each in runs.items()}
    means = {method: each.mean(axis=0) for method, each in curves.items()}
    target, rows = means["plain"][-1, 1], []
    baseline = reach(means["plain"], target)

    def counted(curve):
        return "not reached" if (episodes := reach(curve, target)) is None else f"{round(episodes, -1):,.0f}"

    for method, each in curves.items():
        (label, color), needed = METHODS[method], reach(means[method], target)
        share = f"{needed / baseline:.2f}" if needed and baseline else ""
        equal = fmean(fmean(run["equal_groups"]) for run in runs[method])
        by_seed = "; ".join(map(counted, each))
        rows.append((label, counted(means[method]), by_seed, share, cell(each[:, -1, 1]), f"{equal:.2f}"))
        axes.plot(*means[method].T, color=color, label=label)
        axes.fill_between(each[0, :, 0], each[..., 1].min(0), each[..., 1].max(0), color=color, alpha=0.12, linewidth=0)
        if needed is not None:
            axes.plot(needed, target, "o", color=color, zorder=3)
    axes.axhline(target, color=GREY, linestyle=":")
    axes.set_title(name)
    print(f"\nOn {name}, plain GRPO goes from {means['plain'][0, 1]:.3f} to the target of {target:.3f}.")
    print_table(COLUMNS, rows)


def run_task(task, folder, methods, seeds):
    if task.policy is None:
        task = replace(task, policy=folder / "model")
        if not (task.policy / "model.safetensors").exists():
            warm_start(task, task.policy)
    return {
        method: [remembered(folder / f"{method}-{seed}.json", train, task, method, seed) for seed in seeds]
        for method in methods
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[*METHODS], help="the results need plain")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/efficiency"))
    options = parser.parse_args(arguments)
    root = options.output
    runs = {name: run_task(TASKS[name], root / name, options.methods, options.seeds) for name in options.tasks}
    if "plain" not in options.methods:
        print(f"The runs are in {root}. To compare them, add plain to --methods: it sets the target.")
        return
    with picture(root / "efficiency.png", len(runs), xlabel="episodes played", ylabel="held-out accuracy") as panels:
        for name, axes in zip(runs, np.atleast_1d(panels), strict=True):
            report(name, TASKS[name], runs[name], axes)


if __name__ == "__main__":
    main()
