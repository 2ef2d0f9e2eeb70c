"""The frozen policy that KL is measured against. It lives outside the module tree, and so outside checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from lit_rl.models.network import Network, Scores
from lit_rl.models.sharding import assign, whole
from lit_rl.models.shelf import Shelf


class Scorer(Protocol):
    def __call__(self, episodes: Any, temperature: float) -> Scores: ...


class Reference:
    """Frozen values for the policy's trainable weights.

    They sit in a `copy` of the policy if one is given. Without one (LoRA), they are swapped into the policy itself
    while it scores, so the frozen base is never held twice. On a CPU the copy waits on a `Shelf` between rollouts.
    """

    def __init__(self, policy: Network, copy: Network | None) -> None:
        self._policy = policy
        self._copy = copy
        self._refreshed = False
        self._shelf: Shelf | None = None
        trainable = self._trainable()
        if copy is None:
            self._weights = {name: weight.detach().clone() for name, weight in trainable.items()}
        else:
            self._weights = {name: weight for name, weight in copy.model.named_parameters() if name in trainable}

    @contextmanager
    def scorer(self, device: torch.device, autocast: torch.dtype | None) -> Iterator[Scorer]:
        if self._copy is not None:
            self._copy.to(device)
            self._shelf = self._shelf or Shelf([] if isinstance(self._copy, FSDPModule) else [*self._copy.parameters()])
            with self._shelf.in_use():
                yield self._copy  # already in the autocast type
            return
        self._swap()
        try:
            yield partial(self._policy, autocast=autocast)
        finally:
            self._swap()

    def refresh(self) -> None:
        """Become the policy as it is now."""
        self.restore(self._trainable())

    def state(self) -> dict[str, Tensor] | None:
        """What a checkpoint needs: nothing, while this is still the starting policy. A collective if sharded."""
        return (
            {name: whole(weight.detach()).cpu() for name, weight in self._weights.items()} if self._refreshed else None
        )

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            assign(weight, state[name].detach().to(weight.dtype))
        self._refreshed, self._shelf = True, None

    def _trainable(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._policy.model.named_parameters() if weight.requires_grad}

    def _swap(self) -> None:
        for name, weight in self._trainable().items():
            held, self._weights[name] = self._weights[name], weight.detach().clone()
            assign(weight, held)
