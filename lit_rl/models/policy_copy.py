"""The policy as a sampler gets it."""

from functools import cached_property
from typing import Any

import torch
from torch import nn

from lit_rl.backends.hooks import hooked
from lit_rl.backends.portable.head import head_centre
from lit_rl.backends.protocol import AttentionCall, Backend, LogitShape
from lit_rl.models.attention import attention_calls
from lit_rl.models.blueprint import Blueprint
from lit_rl.models.lora import unwrap
from lit_rl.models.precision import weight_types
from lit_rl.models.sharding import is_sharded, whole


class PolicyCopy:
    """A frozen transformers model in the type of mixed precision. It lasts a run, and has weights only on request.

    The `model` is whole even where the policy is sharded, and shares the weights that need no cast.
    """

    def __init__(
        self, blueprint: Blueprint, backend: Backend, dtype: torch.dtype | None, tuned: bool, cache_bytes: float
    ) -> None:
        self.backend = backend
        self.tuned = tuned  # whether the tuned path suits it
        self.cache_bytes = cache_bytes  # the memory that sampling may take besides
        self._policy = unwrap(blueprint.model)
        self._dtype = dtype
        # Weights may be held twice for speed, except in a run that freezes some, which does so to save memory.
        self.may_copy = all(weight.requires_grad for weight in self._policy.parameters())
        self.model: Any = unwrap(blueprint.copy(lambda _, weight: torch.empty(0, device=backend.device)))
        self._head = self.model.get_output_embeddings()
        self._centres = tuned and self.may_copy and not hooked(self._head)
        if self._centres:  # A centred head can't stay tied to the embedding.
            with torch.inference_mode(False):
                self._head.weight = nn.Parameter(torch.empty(0, device=backend.device), requires_grad=False)
        self._owned: set[torch.Tensor] = set()

    @cached_property
    def attention_calls(self) -> list[AttentionCall]:
        return attention_calls(self.model)

    @torch.inference_mode(False)
    @torch.no_grad()
    def refresh(self) -> None:
        """Take the policy's present weights, in place. Every rank must call this when the policy is sharded."""
        originals = dict(self._policy.named_parameters(remove_duplicate=False))
        type_of = weight_types(self._policy, self._dtype)
        for name, weight in self.model.named_parameters():
            value = originals[name].detach()
            dtype = type_of(name) or value.dtype
            value = whole(value.to(dtype)) if is_sharded(value) else value
            centred = self._centres and weight is self._head.weight
            centre = head_centre(value, LogitShape.of(self.model), dtype) if centred else None
            if weight not in self._owned:
                if centre is None and value.dtype == dtype and not is_sharded(originals[name]):
                    weight.data = value
                    continue
                weight.data = self.backend.empty(value.shape, value, dtype)
                self._owned.add(weight)
            if centre is None:
                weight.copy_(value)
            else:
                torch.sub(value, centre, out=weight.data)

    @torch.inference_mode(False)
    def release(self) -> None:
        """Give up the weights' memory until the next `refresh`."""
        for weight in self.model.parameters():
            weight.data = weight.new_empty(0)
        self._owned.clear()
