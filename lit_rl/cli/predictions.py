"""The callback behind `lit-rl predict`."""

import json
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_rl.callbacks.episodes import episode_record
from lit_rl.errors import printable
from lit_rl.runs.journal import without_keys
from lit_rl.runs.mirror import mirrored


def begins_predictions(line: bytes) -> bool:
    """Whether a file's first line is one that `PredictionWriter` wrote. Those of `episodes.jsonl` begin otherwise."""
    return line.startswith(b'{"id": ') and b'"final_observation": ' in line


class PredictionWriter(Callback):
    """Writes a line of JSON for each episode, batch by batch, so that an interrupted command keeps what it has."""

    def __init__(self, output: str) -> None:
        self.output = output
        self.count = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.path = mirrored(self.output)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text("")

    def on_predict_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if trainer.is_global_zero:
            with self.path.open("a", encoding="utf-8") as file:
                records = (without_keys(episode_record(episode)) for episode in outputs)
                file.writelines(json.dumps(record, default=str) + "\n" for record in records)
            self.count += len(outputs)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero:
            print(printable(f"Wrote {self.count} episodes to {self.path}"))
