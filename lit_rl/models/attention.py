"""The tuned path's hook into transformers: attention is handed to a layout, which knows who may see whom."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from lit_rl.backends.portable.attention import TreeLayout
from lit_rl.backends.portable.delta import delta_rule
from lit_rl.backends.protocol import AttentionCall, Forwards, Layer, Layout
from lit_rl.backends.tree import PrefixTree
from lit_rl.models.routers import recording
from lit_rl.types import ModelInput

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
    """Replace some modules' forwards for a while."""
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


def run_body(model: Any, layout: Layout, routers: bool = False, shifts: Tensor | None = None) -> Any:
    """Run all of the model but its head. A layout for a hybrid model brings the `states` of its recurrent layers.

    `shifts` move each token's rotary position away from the layout's, as M-RoPE does after a picture.
    """
    positions = layout.positions if shifts is None else layout.positions + shifts.view_as(layout.positions)
    inputs = {"input_ids": layout.ids, "position_ids": positions, "attention_mask": torch.ones_like(layout.ids)}
    states = {"cache": layout.states, "use_cache": True} if hasattr(layout, "states") else {"use_cache": False}
    with layout_attention(model), delta_rule(model):
        return model.base_model(**inputs, **states, **recording(model, routers), layout=layout)


@torch.no_grad()
def attention_calls(model: Any) -> list[AttentionCall]:
    """Find what each layer hands to attention, by running one token."""
    calls: list[AttentionCall] = []

    class Recorder(TreeLayout):
        def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            owner = next((call.owner for call in calls if call.value is value), layer.index)
            calls.append(AttentionCall(layer, query, key, value, owner))
            return super().attend(layer, query, key, value)

    run_body(model, Recorder(PrefixTree([ModelInput((0,))]), model.device))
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
    index = None if torch.compiler.is_compiling() else module.layer_idx
    one_way = sliding_window is None and type(module).__name__ == "Gemma4TextAttention"
    layer = Layer(index, scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux, one_way)
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    return layout.attend(layer, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(IMPLEMENTATION, _attend)
