"""The back end for CPUs: C++ kernels, and memory that is kept from phase to phase."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.backends.cpu import allocator, arena, kernels, softmax
from lit_rl.backends.cpu.blocks import fused_block
from lit_rl.backends.cpu.cache import RowCache, suits_cache
from lit_rl.backends.cpu.decoding import streamed_forwards
from lit_rl.backends.cpu.tree import KernelTree
from lit_rl.backends.portable import Portable
from lit_rl.backends.protocol import AttentionCall, Cache, Drawing, Draws, Forwards, Layout, LogitShape
from lit_rl.backends.tree import PrefixTree

SCORING, DECODING = "scoring kernels", "decoding kernels"


class Cpu(Portable):
    name = "cpu"
    scoring_paths = (SCORING,)
    decoding_paths = (DECODING,)
    micro_batch_tokens = 1536
    steps_between_reads = 1

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), allocator.keeping_freed_memory():
            try:
                yield
            except BaseException:  # after which Lightning tears nothing down
                self.close()
                raise

    def peak_memory(self) -> int | None:
        if sys.platform == "win32":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def empty(self, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return arena.empty(shape, like, dtype) if self._uses(SCORING) else super().empty(shape, like, dtype)

    def close(self) -> None:
        arena.release()
        allocator.release_freed_memory()

    def tree(self, tree: PrefixTree) -> Layout:
        fast = self._uses(SCORING) and tree.lasts is None  # The kernels let no token look ahead.
        return KernelTree(tree, self.device) if fast else super().tree(tree)

    def stand_ins(self, model: Any, blocks: Sequence[nn.Module], autocast: torch.dtype | None) -> Forwards:
        forwards = super().stand_ins(model, blocks, autocast)
        fused = {block: own for block in blocks if self._uses(SCORING) and (own := fused_block(block, self, autocast))}
        if fused:  # their tensors are in the arena, so what lies free on the heap would stay unused
            allocator.release_freed_memory()
        return forwards | fused

    def score(
        self, head: nn.Linear, shape: LogitShape, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        fast = self._uses(SCORING) and kernels.builds("softmax") and hidden.dtype != torch.float64
        kind = softmax.KernelHead if fast else softmax.SmallHead
        return kind(self, shape, temperature).score(head, hidden, targets, entropy)

    def cache(self, calls: Sequence[AttentionCall], tokens: int) -> Cache:
        if self._uses(DECODING) and all(map(suits_cache, calls)):
            return RowCache(calls, self.micro_batch_tokens)
        return super().cache(calls, tokens)

    def decoding_stand_ins(self, model: Any, blocks: Sequence[nn.Module], may_copy: bool) -> Forwards:
        if self._uses(DECODING) and kernels.can_stream(model.get_output_embeddings().weight):
            return streamed_forwards(model, self, blocks, may_copy)
        return {}

    def draw(self, logits: Tensor, shape: LogitShape, uniforms: Tensor, drawing: Drawing) -> Draws:
        if drawing.temperature and not drawing.truncates and self._uses(DECODING) and kernels.builds("softmax"):
            return softmax.draw(shape.apply(logits.float()), uniforms, drawing)
        return super().draw(logits, shape, uniforms, drawing)

    def _uses(self, path: str) -> bool:
        if path not in self.off and not kernels.can_build():
            self.off[path] = "they need Linux, and g++ with OpenMP"
        return path not in self.off
