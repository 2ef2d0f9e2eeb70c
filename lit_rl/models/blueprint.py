"""Frozen copies of a model that is being trained, and may be sharded."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.models import arena
from lit_rl.models.head import LogitShape, head_centre
from lit_rl.models.kernels import has_kernels
from lit_rl.models.lora import unwrap
from lit_rl.models.products import speed_up_products
from lit_rl.models.sharding import whole


class Blueprint:
    """A model's structure without its weights, taken before sharding changes it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._skeleton = _copy(model, model, lambda weight: torch.empty_like(weight, device="meta"))

    @torch.inference_mode(False)  # which Lightning validates in, and where a sharded weight can't be detached
    def snapshot(self, dtype: torch.dtype | None = None, clone: bool = False, device: str | None = None) -> Any:
        """The model as it is now, whole and frozen. It shares the weights that need no cast, unless told to clone.

        Every rank must call this when the model is sharded.
        """
        return _copy(self._skeleton, self._model, lambda weight: whole(weight.to(dtype=dtype, copy=clone)).to(device))

    @torch.inference_mode(False)
    def for_decoding(self, dtype: torch.dtype | None, tuned: bool) -> Any:
        """A transformers model whose weights are cast once a rollout, and whose products suit small batches."""
        if dtype is not None and not has_kernels(*self._model.parameters()):
            arena.release()  # casts will lie on the heap
        model = unwrap(_copy(self._skeleton, self._model, partial(_cast, dtype=dtype)))
        # A run that freezes weights does so to save memory.
        may_copy = all(weight.requires_grad for weight in self._model.parameters())
        head = model.get_output_embeddings()
        centre = head_centre(head.weight, LogitShape.of(model), head.weight.dtype) if tuned and may_copy else None
        if centre is not None:
            centred = arena.empty(head.weight.shape, head.weight)
            head.weight = nn.Parameter(torch.sub(head.weight, centre.to(centred.dtype), out=centred), False)
        speed_up_products(model, tuned, may_copy)
        return model


def _cast(weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    """On a CPU, into the pages that gradients and activations have left."""
    return arena.cast(weight, dtype or weight.dtype) if has_kernels(weight) else whole(weight.to(dtype=dtype))


def _copy(structure: nn.Module, source: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of `structure` that holds `source`'s buffers and its converted weights."""
    weights = dict(source.named_parameters(remove_duplicate=False))
    buffers = dict(source.named_buffers(remove_duplicate=False))
    memo: dict[int, Any] = {id(buffer): buffers[name] for name, buffer in structure.named_buffers()}
    for name, parameter in structure.named_parameters():
        memo[id(parameter)] = nn.Parameter(convert(weights[name].detach()), requires_grad=False)
    return deepcopy(structure, memo)
