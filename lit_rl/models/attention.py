"""The tuned path's hook into transformers: attention is handed to a layout, which knows who may see whom."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from lit_rl.backends.portable.attention import TreeLayout
from lit_rl.backends.protocol import AttentionCall, Forwards, Layer, Layout
from lit_rl.backends.tree import PrefixTree

IMPLEMENTATION = "lit_rl"


@contextmanager
def layout_attention(model: Any) -> Iterator[None]:
    """Route the model's attention to its `layout` argument, only for a while, since the model may be the user's."""
    usual = model.config._attn_implementation
    model.config._attn_implementation = IMPLEMENTATION
    try:
        yield
    finally:
        model.config._attn_implementation = usual


@contextmanager
def standing_in(forwards: Forwards) -> Iterator[None]:
    """Replace some modules' forwards, likewise only for a while."""
    usual = {part: vars(part).get("forward") for part in forwards}
    for part, forward in forwards.items():
        vars(part)["forward"] = forward
    try:
        yield
    finally:
        for part, own in usual.items():
            del vars(part)["forward"]
            if own is not None:
                vars(part)["forward"] = own


def hidden_states(model: Any, layout: Layout) -> Tensor:
    """The last layer's output, `[tokens, width]`."""
    inputs = {"input_ids": layout.ids, "position_ids": layout.positions, "attention_mask": torch.ones_like(layout.ids)}
    with layout_attention(model):
        return model.base_model(**inputs, use_cache=False, layout=layout).last_hidden_state.flatten(0, 1)


@torch.no_grad()
def attention_calls(model: Any) -> list[AttentionCall]:
    """What each layer hands to attention, found by running one token."""
    calls = []

    class Recorder(TreeLayout):
        def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            calls.append(AttentionCall(layer, query, key, value))
            return super().attend(layer, query, key, value)

    hidden_states(model, Recorder(PrefixTree([(0,)]), model.device))
    return calls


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
    index = None if torch.compiler.is_compiling() else module.layer_idx
    layer = Layer(index, scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    return layout.attend(layer, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(IMPLEMENTATION, _attend)
