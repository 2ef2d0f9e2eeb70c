"""Frozen models that score the policy's tokens. They live outside the module tree, and so outside checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from lit_rl.errors import LitRLError
from lit_rl.models.ends import Ends
from lit_rl.models.scorer import Scores, TokenScorer

STAYS = "A reference that you give stays as it is, so it can't be refreshed. Remove `reference`, or RefreshReference."


class Frozen:
    """A frozen model in the type of mixed precision. It has `ends` if it stops at other tokens than the policy."""

    def __init__(self, copy: TokenScorer | None) -> None:
        self.copy = copy
        self.ends: Ends | None = None

    @contextmanager
    def scorer(self, device: torch.device, autocast: torch.dtype | None) -> Iterator[Callable[..., Scores]]:
        assert self.copy is not None
        copy = self.copy.to(device)
        yield partial(self.ends.score, copy, autocast) if self.ends else copy

    def refresh(self) -> None:
        raise LitRLError(STAYS)

    def state(self) -> dict[str, Tensor]:
        return {}


class Reference(Frozen):
    """What KL is measured against: frozen values for the policy's trainable weights.

    They sit in a `copy` of the policy if one is given. Without one (LoRA), they are swapped into the policy itself
    while it scores, so the frozen base is never held twice.
    """

    def __init__(self, policy: TokenScorer, copy: TokenScorer | None) -> None:
        super().__init__(copy)
        self._policy = policy
        self._refreshed = False
        trainable = self._trainable()
        if copy is None:
            self._weights = {name: weight.detach().clone() for name, weight in trainable.items()}
        else:
            self._weights = {name: weight for name, weight in copy.model.named_parameters() if name in trainable}

    @contextmanager
    def scorer(self, device: torch.device, autocast: torch.dtype | None) -> Iterator[Callable[..., Scores]]:
        if self.copy is not None:
            yield self.copy.to(device)
            return
        self._swap()
        try:
            yield partial(self._policy, autocast=autocast)
        finally:
            self._swap()

    def refresh(self) -> None:
        """Take the policy's present weights."""
        for name, weight in self._trainable().items():
            self.restore(name, weight)

    def state(self) -> dict[str, Tensor]:
        """Return the weights for a checkpoint, sharded like the policy's. The starting policy needs none."""
        return {name: weight.detach() for name, weight in self._weights.items()} if self._refreshed else {}

    @torch.no_grad()
    def restore(self, name: str, value: Tensor) -> None:
        self._weights[name].copy_(value)
        self._refreshed = True

    def _trainable(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._policy.model.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def _swap(self) -> None:
        for name, weight in self._trainable().items():
            held, self._weights[name] = self._weights[name], weight.detach().clone()
            weight.copy_(held)
