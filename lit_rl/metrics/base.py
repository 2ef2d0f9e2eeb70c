"""Metrics that keep their state in fp32, and sums and means under names that are known only as they come."""

from collections.abc import Callable, Collection, Sequence
from math import fsum
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class Float32Metric(Metric):
    """A metric whose state follows its module's device but not its dtype. In bf16, 300 ones would sum to 256."""

    is_differentiable = False
    full_state_update = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def _apply(self, fn: Callable, exclude_state: Sequence[str] = "") -> torch.nn.Module:
        return super()._apply(lambda state: state.to(fn(state).device), exclude_state)

    def _seen(self, state: str) -> Tensor:
        """Return all that a list state holds as one tensor."""
        seen = getattr(self, state)
        return dim_zero_cat(seen) if len(seen) else torch.empty(0, dtype=self.dtype, device=self.device)


class NamedMeans(Float32Metric):
    """A mean for each name that has had a value. It is not synchronised, since processes may meet other names."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(sync_on_compute=False, **kwargs)
        self._states: dict[str, str] = {}

    def update(self, name: str, values: Collection[float] | Tensor, count: int | None = None) -> None:
        """Take some values, or partial sums of `count` values."""
        if name not in self._states:
            self._states[name] = f"total_and_count_{len(self._states)}"
            self.add_state(self._states[name], torch.zeros(2, dtype=self.dtype, device=self.device))
        total = values.sum().item() if isinstance(values, Tensor) else fsum(values)
        state = getattr(self, self._states[name])
        setattr(self, self._states[name], state + state.new_tensor([total, len(values) if count is None else count]))

    def compute(self) -> dict[str, Tensor]:
        states = {name: getattr(self, state) for name, state in self._states.items()}
        return {name: self._result(*state) for name, state in states.items() if state[1]}

    def _result(self, total: Tensor, count: Tensor) -> Tensor:
        return total / count


class NamedSums(NamedMeans):
    """A sum for each name that has had a value."""

    def _result(self, total: Tensor, count: Tensor) -> Tensor:
        return total
