"""The tuned path's hook into transformers: attention is handed to a layout, which knows who may see whom."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from lit_rl.models.kernels import has_kernels

IMPLEMENTATION = "lit_rl"


@dataclass(frozen=True)
class Layer:
    """One attention layer's settings."""

    index: int
    scale: float
    window: int | None
    softcap: float | None

    def suits_kernels(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """Whether the CPU kernels can take these, which have their heads in dimension 1."""
        ours, theirs = query.shape, key.shape
        fit = theirs == value.shape and ours[0] == theirs[0] and ours[1] % theirs[1] == 0 and ours[2:] == theirs[2:]
        return fit and self.softcap is None and has_kernels(value)

    def suits_sdpa(self, query: Tensor) -> bool:
        """Whether torch's fused attention suits. It has no soft cap, and in bf16 on a CPU it is the slower way."""
        return self.softcap is None and not (query.is_cpu and query.dtype.itemsize == 2)

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Take `[rows, heads, tokens, dim]` each, and give `[rows, tokens, heads, dim]`."""


def in_reach(query_positions: Tensor, key_positions: Tensor, window: int | None) -> Tensor:
    """`[..., queries, keys]`: the key is not after the query, nor outside its sliding window."""
    distance = query_positions[..., :, None] - key_positions[..., None, :]
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


@contextmanager
def layout_attention(model: Any) -> Iterator[None]:
    """Route the model's attention to its `layout` argument, only for a while, since the model may be the user's."""
    usual = model.config._attn_implementation
    model.config._attn_implementation = IMPLEMENTATION
    try:
        yield
    finally:
        model.config._attn_implementation = usual


def hidden_states(model: Any, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """The last layer's output, `[rows, tokens, width]`. Call it under `layout_attention`."""
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
    return model.base_model(**inputs, use_cache=False, layout=layout).last_hidden_state


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if s_aux is not None:  # in bf16, their effect is too small for the start-up check to see
        raise NotImplementedError("its attention has sinks")
    layer = Layer(module.layer_idx, scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    inputs = layer, query.to(value.dtype), key.to(value.dtype), value
    if not torch.is_grad_enabled() or layer.suits_kernels(query, key, value) or layer.suits_sdpa(value):
        return layout.attend(*inputs), None
    # Plain products would keep their weights for backward, and those grow quadratically.
    return checkpoint(layout.attend, *inputs, use_reentrant=False, preserve_rng_state=False), None


AttentionInterface.register(IMPLEMENTATION, _attend)
