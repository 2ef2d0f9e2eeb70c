"""Progress in the terminal, also while a step is still sampling."""

import sys
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from math import ceil, inf
from typing import Any, Protocol, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, Timer
from tqdm import tqdm

from lit_rl.errors import require
from lit_rl.integration.attaching import callbacks_of
from lit_rl.runs.outcomes import PromptOutcome

SHOWN = {
    "train/reward": "reward {:.3f}",
    "train/comparable_reward": "comparable {:.3f}",
    "train/forfeited": "forfeited {:.0%}",
    "train/losses/supervised": "loss {:.3f}",
    "train/losses/distillation": "distillation {:.3f}",
    "train/accuracy": "accuracy {:.3f}",
    "train/margin": "margin {:.3f}",
    "train/losses/bradley_terry": "loss {:.3f}",
    "train/losses/dpo": "loss {:.3f}",
    "train/kl": "KL {:.2f}",
    "train/entropy": "entropy {:.2f}",
    "train/completion_length": "length {:.1f}",
    "time/step": "{:.1f} s",
}
VALIDATED = {
    name.replace("train/", "val/"): layout
    for name, layout in SHOWN.items()
    if name.startswith(("train/reward", "train/accuracy", "train/margin", "train/losses/"))
}
REDRAW_SECONDS = 0.1


class Reports(Protocol):
    """What a module tells of its progress and of its latest evaluation."""

    on_progress: list[Callable[[int, int, int], None]]
    last_evaluation: dict[str, float]
    last_outcomes: list[PromptOutcome]


class Pace:
    """Estimates how long the rest of some steps or batches will take. `total` is `None` if nothing ends them."""

    def __init__(self, done: int, total: int | None) -> None:
        self._left = total and total - done
        self._times = [time.monotonic()]  # of the start, and of each one's end

    def advance(self) -> None:
        self._times.append(time.monotonic())

    def seconds_left(self) -> float:
        """Return the estimate, which is infinite while there is none."""
        done = len(self._times) - 1
        if not done or self._left is None:
            return inf
        # The first one also warms up, and the latest say most about those to come.
        recent = self._times[min(done - 1, max(1, done // 2)) :]
        each = (recent[-1] - recent[0]) / (len(recent) - 1)
        return each * (self._left - done) - min(each, time.monotonic() - recent[-1])


class Progress(ProgressBar):
    """Prints a line for each step and each validation, above a live bar if the output is a terminal.

    Without a terminal, the lines say how much time is left.

    Args:
        heartbeat: Without a terminal, say how far sampling has got after this many seconds of silence.
    """

    def __init__(self, heartbeat: float = 60.0) -> None:
        super().__init__()
        require(heartbeat >= 0, f"heartbeat must be 0 seconds or more, not {heartbeat}.")
        self.heartbeat = heartbeat
        self._enabled = True
        self._bar: tqdm | None = None
        self._pace = Pace(0, None)
        self._activity = ""
        self._shown_at = 0.0

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        if self._enabled:
            tqdm.write(sep.join(map(str, args)), **kwargs)
            sys.stdout.flush()
            self._shown_at = time.monotonic()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._shown_at = time.monotonic()
        listeners = cast(Reports, pl_module).on_progress
        if self._on_sampling not in listeners:
            listeners.append(self._on_sampling)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        cast(Reports, pl_module).on_progress.remove(self._on_sampling)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open_bar(trainer.global_step, _last_step(trainer))

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._begin(f"step {trainer.global_step + 1}")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        last = _last_step(trainer)
        step = f"{trainer.global_step:>{len(str(last))}}/{last}" if last else trainer.global_step
        self._advance()
        self.print(f"step {step}  {_describe(outputs['metrics'], SHOWN)}{self._time_left()}")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close_bar()

    on_test_end = on_predict_end = on_exception = on_train_end

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.predicting:
            stage, batches = "prediction", trainer.num_predict_batches
        elif trainer.testing:
            stage, batches = "test", trainer.num_test_batches
        else:
            stage = "validation"
            batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        counts = batches if isinstance(batches, list) else [batches]
        total = int(sum(counts)) if inf not in counts else None
        index = batch_idx + sum(count for count in counts[:dataloader_idx] if count != inf)
        if not self._in_training:  # else the bar goes on counting steps
            if index == 0:
                self._open_bar(0, total)
            else:
                self._advance()
        self._begin(f"{stage} batch {index + 1}" + (f"/{total}" if total else ""))

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._in_training:
            self._close_bar()
        metrics = cast(Reports, pl_module).last_evaluation
        if trainer.state.fn == "fit" and (results := _describe(metrics, VALIDATED)):
            self.print(f"validation at step {trainer.global_step}: {results}")

    @property
    def _in_training(self) -> bool:
        return self.trainer.state.fn == "fit" and not self.trainer.sanity_checking

    def _begin(self, activity: str) -> None:
        self._activity = activity
        if self._bar is not None:
            self._bar.set_postfix_str(activity)

    def _on_sampling(self, tokens: int, finished: int, episodes: int) -> None:
        status = f"{self._activity}: {finished}/{episodes} episodes, {tokens:,} tokens sampled"
        silence = time.monotonic() - self._shown_at
        if self._bar is None:
            if silence >= self.heartbeat:
                self.print(status + self._time_left())
        elif silence >= REDRAW_SECONDS or finished == episodes:
            self._bar.set_postfix_str(status)
            self._shown_at = time.monotonic()

    def _time_left(self) -> str:
        """Return the end of a line for a log. A terminal's bar has an estimate of its own."""
        timers = [each for each in callbacks_of(self.trainer) if isinstance(each, Timer) and self._in_training]
        limits = [limit for timer in timers if (limit := timer.time_remaining()) is not None]
        seconds = min([self._pace.seconds_left(), *limits])
        return f"  {timedelta(seconds=ceil(seconds))} left" if self._bar is None and 0 < seconds < inf else ""

    def _open_bar(self, done: int, total: int | None) -> None:
        self._pace = Pace(done, total)
        if self._enabled and sys.stdout.isatty():
            layout = "{bar:16} {elapsed}<{remaining}{postfix}"
            self._bar = tqdm(
                initial=done, total=total, file=sys.stdout, leave=False, dynamic_ncols=True, bar_format=layout
            )

    def _advance(self) -> None:
        self._pace.advance()
        if self._bar is not None:
            self._bar.update()

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _describe(metrics: Mapping[str, float], layouts: Mapping[str, str]) -> str:
    shown = {name: value for name, value in metrics.items() if value or name != "train/forfeited"}
    return "  ".join(layout.format(shown[name]) for name, layout in layouts.items() if name in shown)


def _last_step(trainer: Trainer) -> int | None:
    """Return the step at which training will end, if anything ends it."""
    limits = [trainer.max_steps, (trainer.max_epochs or -1) * trainer.num_training_batches]
    return min((int(limit) for limit in limits if 0 < limit < inf), default=None)
