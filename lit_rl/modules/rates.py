"""Learning rates: a function of the rollout alone, which has no state to resume, or else the user's scheduler's."""

from collections.abc import Callable
from functools import partial
from math import cos, inf, pi
from typing import Any

import torch
from lightning import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_rl.errors import LitRLError, require, warn
from lit_rl.modules.settings import Settings

DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + cos(pi * progress)) / 2,
}


def build_optimizer(settings: Settings, groups: list[dict[str, Any]], scaled: bool) -> Optimizer:
    rates = [group["lr"] for group in groups]
    # Lightning leaves a fused optimizer's gradients scaled, and then they couldn't be clipped.
    optimizer = (settings.optimizer or partial(torch.optim.AdamW, weight_decay=0.0, fused=not scaled))(groups)
    for group, rate in zip(optimizer.param_groups, rates, strict=False):  # A factory may have made its own groups.
        group["lr"] = rate
    return optimizer


def last_step(trainer: Trainer) -> float:
    """Return the `global_step` at which the run ends, if it knows."""
    limits = trainer.max_steps, (trainer.max_epochs or -1) * trainer.num_training_batches
    return min((limit for limit in limits if limit >= 0), default=inf)


class Rates:
    """Moves the rates of the Trainer's optimizer. `wanted` gives the module's own, which a callback may change."""

    def __init__(self, trainer: Trainer, settings: Settings, wanted: Callable[[], list[float]]) -> None:
        require(len(trainer.optimizers) == 1, "configure_optimizers must give one optimizer. Use parameter groups.")
        self._trainer, self._settings = trainer, settings
        self._schedulers = trainer.lr_scheduler_configs
        if trainer.precision == "16-mixed" and trainer.optimizers[0].defaults.get("fused"):
            raise LitRLError("16-mixed can't clip for a fused optimizer. Unfuse it.")
        scheduled = settings.lr_schedule != "constant" or settings.warmup_steps > 0
        require(
            not (scheduled and self._schedulers),
            "Your scheduler and the module's lr_schedule or warmup_steps would both set the rate. Keep one of them.",
        )
        own = [group["lr"] for group in self._groups]
        self._base = wanted if own == wanted() else lambda: own  # An optimizer with rates of its own keeps them.
        self._written = own
        self._counts: dict[Any, int] = {}
        if any(isinstance(config.scheduler, ReduceLROnPlateau) for config in self._schedulers):
            warn("ReduceLROnPlateau is yours to step: call self.lr_schedulers().step(metric) in on_validation_end.")

    def start(self) -> None:
        """Set the first rates once any checkpoint is restored, which holds a scheduler's state but no rates."""
        for config in self._schedulers:
            for group, rate in zip(self._groups, config.scheduler.get_last_lr(), strict=True):
                group["lr"] = rate
        self.set()

    def set(self) -> float:
        """Set the rates for the next rollout's updates, and give the first group's."""
        rates = [rate * self._factor() for rate in self._base()]
        if rates != self._written and not self._schedulers:  # Otherwise what a hook has set stands.
            for group, rate in zip(self._groups, rates, strict=False):
                group["lr"] = rate
            self._written = rates
        return float(self._groups[0]["lr"])

    def advance(self, ends_epoch: bool) -> None:
        """Step the schedulers after a rollout's updates, as Lightning does under automatic optimization."""
        trainer = self._trainer
        for config in self._schedulers:
            scheduler = config.scheduler
            count = trainer.global_step if config.interval == "step" else trainer.current_epoch + 1
            due = (config.interval == "step" or ends_epoch) and count % config.frequency == 0
            if due and not isinstance(scheduler, ReduceLROnPlateau):
                require(
                    self._counts.get(scheduler) in (None, getattr(scheduler, "last_epoch", None)),
                    "The module steps your scheduler at its `interval`, and so does your code. Remove that call.",
                )
                trainer.lightning_module.lr_scheduler_step(scheduler, None)
                self._counts[scheduler] = getattr(scheduler, "last_epoch", None)  # type: ignore[assignment]
        if trainer.global_step != last_step(trainer):
            self.set()  # Callbacks may read them as the next batch starts.

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self._trainer.optimizers[0].param_groups

    def _factor(self) -> float:
        step = self._trainer.global_step
        schedule, warmup = self._settings.lr_schedule, self._settings.warmup_steps
        rise = min(1.0, (step + 1) / (warmup + 1))
        if callable(schedule):
            return rise * schedule(step)
        require(
            schedule == "constant" or last_step(self._trainer) < inf,
            f"The {schedule} lr_schedule needs to know where the run ends, and the data has no length. Set max_steps.",
        )
        return rise * DECAYS[schedule](max(0, step - warmup) / max(1, last_step(self._trainer) - warmup))
