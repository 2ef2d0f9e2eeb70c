"""Compiling a model block by block. The blocks share their code, where a whole model would take many times as long."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import output_capturing

from lit_rl.backends.cuda.compiler import Compiler, in_pieces
from lit_rl.backends.protocol import Layer, Layout

ROUTER_LOGITS = "router_logits"


class CompiledBlock:
    """Stands in for a block's forward. While the fast path named `attention` is off, it is compiled around that."""

    def __init__(self, block: nn.Module, compiler: Compiler, attention: str) -> None:
        self._block = block
        self._compiler = compiler
        self._attention = attention
        self._numbered = [part for part in block.modules() if isinstance(vars(part).get("layer_idx"), int)]
        self._index = vars(self._numbered[0])["layer_idx"] if self._numbered else 0
        self._routed = False  # a block that is recomputed in backward must run the same code again

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layout = kwargs.get("layout")
        if layout is None:  # a hybrid's padded batch, of any shape and with a recurrence that can't be traced
            return self._compiler(_forward_in_pieces, self._block, *args, **kwargs)
        if hasattr(layout, "states"):
            return self._with_states(*args, **kwargs)
        return self._run(*args, **kwargs)

    def _with_states(self, *args: Any, layout: Any, **kwargs: Any) -> Any:
        """Run a hybrid's block as layer 0 of its own states. Reading them by its index, it could share no code."""
        if not layout.decodes:  # a prefill's shapes vary, and it is short
            return type(self._block).forward(self._block, *args, layout=layout, **kwargs)
        own = layout.states.of_layer(self._index)
        kwargs = {name: own if value is layout.states else value for name, value in kwargs.items()}
        self._number(0)
        try:
            return self._run(*(own if value is layout.states else value for value in args), layout=layout, **kwargs)
        finally:
            self._number(self._index)

    def _number(self, index: int) -> None:
        for part in self._numbered:
            vars(part)["layer_idx"] = index

    def _run(self, *args: Any, layout: Any, **kwargs: Any) -> Any:
        layout = layout.of_layer(self._index) if hasattr(layout, "of_layer") else layout
        if self._attention in self._compiler.backend.off:
            return self._compiler(_forward_in_pieces, self._block, *args, layout=_Untraced(layout), **kwargs)
        recorded = (output_capturing._active_collector.get() or {}).get(ROUTER_LOGITS)
        if recorded is None and not self._routed:
            return self._compiler(_forward, self._block, *args, layout=layout, **kwargs)
        self._routed = True
        outputs, logits = self._compiler(_routed_forward, self._block, *args, layout=layout, **kwargs)
        output_capturing._active_collector.reset(None)  # compiled code leaves it set to this block's list
        if recorded is not None:
            recorded += logits
        return outputs


class _Untraced:
    """A `Layout` whose attention stays out of the compiled code around it."""

    def __init__(self, layout: Layout) -> None:
        self.ids, self.positions = layout.ids, layout.positions
        self._layout = layout

    @torch.compiler.disable
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._layout.attend(layer, query, key, value)


def _forward(block: nn.Module, *args: Any, recorded: dict[str, list[Tensor]] | None = None, **kwargs: Any) -> Any:
    # transformers records outputs by hooks, which stay once they have been used, and compile only after this is set.
    token = output_capturing._active_collector.set(recorded)
    outputs = type(block).forward(block, *args, **kwargs)
    output_capturing._active_collector.reset(token)
    return outputs


def _routed_forward(block: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, list[Tensor]]:
    """Return a block's outputs and its router's logits. Adding those to the model's list would compile each block."""
    logits: list[Tensor] = []
    return _forward(block, *args, recorded={ROUTER_LOGITS: logits}, **kwargs), logits


@in_pieces
def _forward_in_pieces(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)
