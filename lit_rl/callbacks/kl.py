"""Controllers of a module's KL coefficient."""

import math
from typing import Any, Protocol, runtime_checkable

from lightning import Callback, LightningModule, Trainer

from lit_rl.errors import LitRLError, require, warn
from lit_rl.integration.attaching import callbacks_of


@runtime_checkable
class HasKLCoefficient(Protocol):
    kl_coef: float


class KLController(Callback):
    """Owns a module's `kl_coef`, updates it after each rollout, and keeps it in checkpoints."""

    def __init__(self, init_kl_coef: float | None = None) -> None:
        self._value: float | None = None
        self._module: HasKLCoefficient | None = None
        if init_kl_coef is not None:
            self._start_at(init_kl_coef)

    @property
    def value(self) -> float:
        """The coefficient for the next rollout."""
        if self._value is None:
            raise LitRLError(f"{type(self).__name__} has no value until a Trainer sets it up. Give it init_kl_coef.")
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        self._value = float(value)
        if self._module is not None:
            self._module.kl_coef = self._value

    def update(self, kl: float, n: int) -> None:
        """React to a rollout of `n` sequences with a mean KL of `kl` nats each."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        names = [type(callback).__name__ for callback in callbacks_of(trainer) if isinstance(callback, KLController)]
        require(len(names) <= 1, f"{' and '.join(names)} would both set kl_coef. Keep one of them.")
        if not isinstance(pl_module, HasKLCoefficient):
            raise LitRLError(f"{type(pl_module).__name__} has no kl_coef for {type(self).__name__}. Use GRPO or PPO.")
        self._module = pl_module
        if self._value is None:
            self._start_at(pl_module.kl_coef)
        # This can't wait, because the module builds its reference next, and only if the coefficient is above 0.
        pl_module.kl_coef = self.value

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Strategies restore the module and the callbacks in different orders. By now both are done.
        pl_module.kl_coef = self.value  # type: ignore[assignment]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        metrics = outputs["metrics"]
        if "train/kl" in metrics:
            self.update(metrics["train/kl"], metrics["train/episodes"])

    def state_dict(self) -> dict[str, Any]:
        return {} if self._value is None else {"value": self._value}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            self.value = state_dict["value"]

    def _start_at(self, value: float) -> None:
        require(0 <= value < math.inf, f"init_kl_coef must be 0 or more, not {value}.")
        self.value = value


class FixedKLController(KLController):
    """Holds the KL coefficient where it starts. A resumed run keeps the checkpoint's.

    Args:
        init_kl_coef: The coefficient. None takes the module's `kl_coef`.
    """

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        asked = self._value
        super().load_state_dict(state_dict)
        if asked not in (None, self._value):
            warn(
                f"FixedKLController keeps the checkpoint's coefficient of {self._value}, not {asked}. "
                "To change it, resume without the controller and set the module's kl_coef."
            )


class AdaptiveKLController(KLController):
    """Steers the KL towards a target: β ← β · (1 + clip(KL / target − 1, ±0.2) · min(n / horizon, 1)), once a rollout.

    Args:
        init_kl_coef: The first β, above 0. None takes the module's `kl_coef`.
        target_kl: The KL to hold, in nats a sequence, as `train/kl` logs it.
        horizon: β changes by at most about 20% over this many episodes.

    Examples:
        >>> controller = AdaptiveKLController(1.0, target_kl=0.1, horizon=100)
        >>> controller.update(0.2, 50)
        >>> controller.value
        1.1
    """

    def __init__(self, init_kl_coef: float | None = None, target_kl: float = 6.0, horizon: int = 10_000) -> None:
        require(target_kl > 0, f"target_kl must be above 0, not {target_kl}.")
        require(horizon > 0, f"horizon must be above 0, not {horizon}.")
        super().__init__(init_kl_coef)
        self.target_kl = target_kl
        self.horizon = horizon

    def update(self, kl: float, n: int) -> None:
        if math.isnan(kl):
            warn("The KL was NaN, so AdaptiveKLController left its coefficient as it was.")
            return
        error = min(max(kl / self.target_kl - 1, -0.2), 0.2)
        self.value *= 1 + error * min(n / self.horizon, 1)

    def _start_at(self, value: float) -> None:
        require(
            value > 0,
            f"AdaptiveKLController multiplies its coefficient, so it can't start at {value}. "
            "Set its init_kl_coef, or the module's kl_coef, above 0.",
        )
        super()._start_at(value)
