"""The back end for CUDA, from torch's own parts: torch.compile, flex_attention and CUDA graphs, on fixed shapes.

All but the graphs runs on a CPU too, for the tests.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.nn.functional import pad
from transformers.utils import output_capturing

from lit_rl.backends.cuda.attention import BLOCK, FlexTree
from lit_rl.backends.cuda.cache import FlexCache, FlexPages
from lit_rl.backends.cuda.compiler import Compiler
from lit_rl.backends.cuda.graphs import Graphs
from lit_rl.backends.cuda.head import CompiledHead
from lit_rl.backends.hooks import replaceable
from lit_rl.backends.portable import PREFILL_TOKENS, Portable
from lit_rl.backends.portable.draw import draw
from lit_rl.backends.protocol import AttentionCall, Drawing, Draws, Forwards, Layout, LogitShape, Pages
from lit_rl.backends.tree import PrefixTree

HEAD, TREE, BLOCKS = "compiled head", "flex attention", "compiled blocks"
DRAW, PAGES, STEP, GRAPHS = "compiled draw", "paged flex attention", "compiled decoding", "CUDA graphs"
NEEDED_BY = {TREE: [BLOCKS], PAGES: [STEP, GRAPHS]}
ROUTER_LOGITS = "router_logits"
LENGTHS = 4  # of packed rows, up to micro_batch_tokens


class Cuda(Portable):
    name = "cuda"
    scoring_paths = HEAD, TREE, BLOCKS
    decoding_paths = DRAW, PAGES, STEP, GRAPHS
    row_counts = 32, 128, 256, 512

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._compiled: tuple[int, int] | None = None
        self._on_gpu = device.type == "cuda"
        if not self._on_gpu:
            self.off[GRAPHS] = "they need a GPU"

    def turn_off(self, path: str, reason: str) -> None:
        super().turn_off(path, reason)
        self.off |= dict.fromkeys(NEEDED_BY.get(path, ()), f"it needs {path}")

    def memory(self) -> int | None:
        self.end_phase()
        return torch.cuda.mem_get_info(self.device)[0] if self._on_gpu else None

    def peak_memory(self) -> int | None:
        return torch.cuda.max_memory_allocated(self.device) if self._on_gpu else None

    def end_phase(self) -> None:
        if (compiled := (counters["stats"]["unique_graphs"], len(self.off))) != self._compiled:
            self._compiled = compiled
            gc.collect()  # compiling leaves cycles of frames behind, which can hold a whole cache
        # Else small tensors that last, as the optimizer's do, settle in the cache's large blocks and pin them.
        torch.cuda.empty_cache()

    @property
    def length_unit(self) -> int:
        return 1 if TREE in self.off else self._unit

    def tree(self, tree: PrefixTree) -> Layout:
        if TREE in self.off:
            return super().tree(tree)
        # An episode beyond micro_batch_tokens compiles as it comes, so each doubling adds only a few lengths.
        tree.pad(self._unit << ((len(tree.ids) - 1) // (2 * LENGTHS * self._unit)).bit_length())
        return FlexTree(tree, self.device, Compiler(self, TREE))

    def stand_ins(self, model: Any, blocks: Sequence[nn.Module], autocast: torch.dtype | None) -> Forwards:
        return super().stand_ins(model, blocks, autocast) | self._compiled_blocks(blocks, BLOCKS)

    def score(
        self, head: nn.Linear, shape: LogitShape, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        if HEAD in self.off:
            return super().score(head, shape, hidden, targets, temperature, entropy)
        compiled, tokens = CompiledHead(self, shape, temperature, Compiler(self, HEAD)), len(hidden)
        spare = -tokens % self._unit
        tiles = zip(
            pad(hidden, (0, 0, 0, spare)).split(self._unit), pad(targets, (0, spare)).split(self._unit), strict=True
        )
        logprobs, entropies = zip(*(compiled.score(head, *tile, entropy) for tile in tiles), strict=True)
        return torch.cat(logprobs)[:tokens], torch.cat(entropies)[:tokens] if entropy else None

    def pages(self, calls: Sequence[AttentionCall], tokens: int) -> Pages:
        if PAGES in self.off:
            return super().pages(calls, tokens)
        return FlexCache(calls, tokens, min(PREFILL_TOKENS, self._unit), Compiler(self, PAGES))

    def decoding_stand_ins(self, model: Any, blocks: Sequence[nn.Module], may_copy: bool) -> Forwards:
        return self._compiled_blocks(blocks, STEP)

    def draw(self, logits: Tensor, shape: LogitShape, uniforms: Tensor, drawing: Drawing) -> Draws:
        if len(logits) not in self.row_counts:  # the plain path's
            return draw(logits, shape, uniforms, drawing)
        return Compiler(self, DRAW)(draw, logits, shape, uniforms.clone(), drawing)

    def replayed(self, step: Callable[..., Draws]) -> Callable[..., Draws]:
        return Graphs(step, self, GRAPHS)

    @property
    def _unit(self) -> int:
        return -(-self.micro_batch_tokens // (LENGTHS * BLOCK)) * BLOCK

    def _compiled_blocks(self, blocks: Sequence[nn.Module], path: str) -> Forwards:
        """Block by block, so that they share their compiled code. A whole model would take as many times as long."""
        routed: set[nn.Module] = set()  # a block that is recomputed in backward must run the same code again

        def forward(index: int, block: nn.Module, *args: Any, layout: Layout, **kwargs: Any) -> Any:
            if isinstance(layout, FlexPages):
                layout = layout.of_layer(index)
            recorded = (output_capturing._active_collector.get() or {}).get(ROUTER_LOGITS)
            if recorded is None and block not in routed:
                return Compiler(self, path)(_block_forward, block, *args, layout=layout, **kwargs)
            routed.add(block)
            outputs, logits = Compiler(self, path)(_routed_forward, block, *args, layout=layout, **kwargs)
            output_capturing._active_collector.reset(None)  # compiled code leaves it set to this block's list
            if recorded is not None:
                recorded += logits
            return outputs

        return {block: partial(forward, index, block) for index, block in enumerate(blocks) if replaceable(block)}


def _block_forward(block: nn.Module, *args: Any, recorded: dict[str, list[Tensor]] | None = None, **kwargs: Any) -> Any:
    # transformers records outputs by hooks, which stay once they have been used, and compile only after this is set.
    token = output_capturing._active_collector.set(recorded)
    outputs = type(block).forward(block, *args, **kwargs)
    output_capturing._active_collector.reset(token)
    return outputs


def _routed_forward(block: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, list[Tensor]]:
    """With its router's logits in a list of their own. Adding to the model's list would compile each block anew."""
    logits: list[Tensor] = []
    return _block_forward(block, *args, recorded={ROUTER_LOGITS: logits}, **kwargs), logits
