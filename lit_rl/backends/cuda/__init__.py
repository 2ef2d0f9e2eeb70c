"""The back end for CUDA, from torch's own parts: torch.compile, flex_attention and CUDA graphs, on fixed shapes.

All but the graphs runs on a CPU too, for the tests.
"""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.nn.functional import pad

from lit_rl.backends.cuda.attention import BLOCK, FlexTree
from lit_rl.backends.cuda.blocks import CompiledBlock
from lit_rl.backends.cuda.cache import FlexCache
from lit_rl.backends.cuda.card import Card
from lit_rl.backends.cuda.compiler import Compiler
from lit_rl.backends.cuda.graphs import Graphs
from lit_rl.backends.cuda.head import CompiledHead, precise_logits
from lit_rl.backends.hooks import hooked, replaceable
from lit_rl.backends.portable import PREFILL_TOKENS, Portable
from lit_rl.backends.portable.delta import has_delta_rule, with_delta_rule
from lit_rl.backends.portable.draw import draw
from lit_rl.backends.protocol import AttentionCall, Drawing, Draws, Forwards, Layout, LogitShape, Pages
from lit_rl.backends.tensors import expert_weights
from lit_rl.backends.tree import PrefixTree
from lit_rl.errors import summarise, warn

HEAD, TREE, BLOCKS = "compiled head", "flex attention", "compiled blocks"
DRAW, PAGES, STEP, GRAPHS = "compiled draw", "paged flex attention", "compiled decoding", "CUDA graphs"
FLA = "flash-linear-attention"
LENGTHS = 4  # of packed rows, up to micro_batch_tokens


class Cuda(Portable):
    name = "cuda"
    scoring_paths: tuple[str, ...] = HEAD, TREE, BLOCKS
    decoding_paths: tuple[str, ...] = DRAW, PAGES, STEP, GRAPHS
    row_counts = 32, 128, 256, 512
    ridge_tokens = 150  # by their data sheets, cards from a T4 to an H100 lie within a factor of two of this

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._compiled: tuple[int, int] | None = None
        self._on_gpu = device.type == "cuda"
        self._card = Card.of(device)
        if not self._on_gpu:
            self.off[GRAPHS] = "they need a GPU"
        if not self._card.has_tensor_cores:
            self.off[TREE] = "torch's own attention is faster on this card, where only that uses the tensor cores"
        if find_spec("fla"):
            self.scoring_paths, self.decoding_paths = (FLA, *self.scoring_paths), (FLA, *self.decoding_paths)
            if torch.are_deterministic_algorithms_enabled():
                self.off[FLA] = "it chooses its kernels by timing them, and the Trainer is deterministic"

    def turn_off(self, path: str, reason: str) -> None:
        super().turn_off(path, reason)
        if path == PAGES:
            self.off[GRAPHS] = f"they need {PAGES}"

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
        return FlexTree(tree, self.device, Compiler(self, TREE), self._card)

    def stand_ins(self, model: Any, blocks: Sequence[nn.Module], autocast: torch.dtype | None) -> Forwards:
        return super().stand_ins(model, blocks, autocast) | self._compiled_blocks(model, blocks, BLOCKS, TREE)

    def score(
        self, head: nn.Linear, shape: LogitShape, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        if HEAD in self.off:
            return super().score(head, shape, hidden, targets, temperature, entropy)
        compiled = CompiledHead(self, shape, temperature, Compiler(self, HEAD))
        spare = -len(hidden) % self._unit
        rows, tokens = pad(hidden, (0, 0, 0, spare)), pad(targets, (0, spare))
        tiles = zip(rows.split(self._unit), tokens.split(self._unit), strict=True)
        logprobs, entropies = zip(*(compiled.score(head, *tile, entropy) for tile in tiles), strict=True)
        return torch.cat(logprobs)[: len(hidden)], torch.cat(entropies)[: len(hidden)] if entropy else None

    def pages(self, calls: Sequence[AttentionCall], tokens: int, dtype: torch.dtype | None = None) -> Pages:
        if PAGES in self.off:
            return super().pages(calls, tokens, dtype)
        return FlexCache(calls, tokens, min(PREFILL_TOKENS, self._unit), dtype, Compiler(self, PAGES), self._card)

    def decoding_stand_ins(self, model: Any, blocks: Sequence[nn.Module], may_copy: bool) -> Forwards:
        grouped = all(self._card.groups_products(weight.dtype) for weight in expert_weights(model).values())
        if GRAPHS not in self.off and not grouped:
            self.turn_off(GRAPHS, "experts' products wait for the host, except in bf16 on a card like an H100 or B200")
        forwards = self._compiled_blocks(model, blocks, STEP, PAGES)
        head = model.get_output_embeddings()
        if DRAW not in self.off and type(head) is nn.Linear and not hooked(head):
            forwards[head] = partial(precise_logits, head)
        return forwards

    def draw(self, logits: Tensor, shape: LogitShape, uniforms: Tensor, drawing: Drawing) -> Draws:
        rows = len(logits)
        spare = next((count - rows for count in self.row_counts if count >= rows), 0)
        padded = pad(logits.float(), (0, 0, 0, spare)) if spare else logits.float()
        tokens, logprobs, entropies = Compiler(self, DRAW)(draw, padded, shape, pad(uniforms, (0, spare)), drawing)
        return tokens[:rows], logprobs[:rows], entropies[:rows]

    def replayed(self, step: Callable[..., Draws]) -> Callable[..., Draws]:
        return Graphs(step, self, GRAPHS)

    @property
    def _unit(self) -> int:
        return -(-self.micro_batch_tokens // (LENGTHS * BLOCK)) * BLOCK

    def _compiled_blocks(self, model: Any, blocks: Sequence[nn.Module], path: str, attention: str) -> Forwards:
        compiler = Compiler(self, path)
        compiled: Forwards = {block: CompiledBlock(block, compiler, attention) for block in filter(replaceable, blocks)}
        return with_delta_rule(model, compiled, kernels=has_delta_rule(model) and self._uses_fla(model))

    def _uses_fla(self, model: Any) -> bool:
        if FLA not in self.scoring_paths:
            if self._on_gpu:
                warn(
                    f"{type(model).__name__}'s recurrent layers train in plain torch, which moves several times as "
                    f'much memory as {FLA} would. Install the hybrid extra: pip install ".[hybrid]"'
                )
            return False
        if FLA not in self.off:
            try:
                import_module("fla.ops.gated_delta_rule")
            except Exception as error:  # transformers has already met this error, and hidden it.
                self.turn_off(FLA, f"importing it raised {summarise(error)}")
        return FLA not in self.off
