"""Run folders for the report's tests, written by the real callbacks and Lightning's own logger."""

import csv
import warnings

import torch
import yaml
from lightning.pytorch.loggers import CSVLogger

from lit_rl.callbacks import EpisodeLog, Health
from lit_rl.types import Sample
from tests.support.replay import make_episode, make_report, make_step, replay

MARKUP = "</script><!--<script>document.title='changed'</script><img src=x> $title &amp;"
MESSAGE = {
    "role": "assistant",
    "content": MARKUP,
    "reasoning_content": "Hm",
    "tool_calls": [{"id": "call00000", "type": "function", "function": {"name": "<b>", "arguments": {"x": 1}}}],
    "invalid_tool_calls": [{"id": "call00001", "error": "it is empty"}],
}


def save(folder, reports, every=1):
    with warnings.catch_warnings(action="ignore"):
        replay(reports, Health(), EpisodeLog(every, None), logger=CSVLogger(folder, name="", version=""))
    return folder


def make_table(folder, metrics, first=1):
    """A run that has only a metrics.csv."""
    folder.mkdir(exist_ok=True)
    rows = ([step, *row] for step, row in enumerate(zip(*metrics.values(), strict=True), first))
    with (folder / "metrics.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["step", *metrics], *rows])
    return folder


def make_run(folder, steps=4, lr=1e-5):
    def report(step):
        turns = (
            make_step(MARKUP, reward=0.25),
            make_step("ok", 1, observation=[{"role": "tool", "content": MARKUP}], message=MESSAGE),
        )
        episodes = [make_episode(prompt=MARKUP, steps=turns, score=1.0, sample=Sample(0, MARKUP, source=MARKUP))]
        episodes.append(make_episode("no", prompt=MARKUP))
        episodes.append(make_episode(prompt=MARKUP, steps=(), score=None, error=MARKUP))
        metrics = {"train/reward": step / 4, "train/entropy": 0.7, "train/kl": 0.0, "train/logprob_gap": 0.5}
        metrics |= {"train/rewards/<b>": -1e-9 * step, "time/step": 4.0, "time/sample": 3.0, "mine": float("nan")}
        signs = torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, len(MARKUP) + 2)
        return make_report(episodes, metrics, advantages=signs, entropy_threshold=1.0)

    save(folder, [report(step) for step in range(1, steps + 1)])
    config = {"model": {"class_path": "lit_rl.GRPO", "init_args": {"policy": MARKUP, "lr": lr}}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder
