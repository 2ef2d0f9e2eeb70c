"""The back end in plain torch. It runs on any device, and is the reference for the others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from lit_rl.backends.portable.attention import TreeLayout
from lit_rl.backends.portable.cache import PagedCache
from lit_rl.backends.portable.delta import with_delta_rule
from lit_rl.backends.portable.draw import draw
from lit_rl.backends.portable.gradients import sparing_lookup
from lit_rl.backends.portable.head import Head
from lit_rl.backends.protocol import AttentionCall, Backend, Cache, Drawing, Draws, Forwards, Layout, LogitShape, Pages
from lit_rl.backends.tree import PrefixTree
from lit_rl.errors import warn

PREFILL_TOKENS = 1024  # in a pass, whose attention takes memory beside the cache


class Portable(Backend):
    name = "portable"
    scoring_paths: tuple[str, ...] = ()
    decoding_paths: tuple[str, ...] = ()
    micro_batch_tokens = 4096
    steps_between_reads = 8
    row_counts: tuple[int, ...] = ()
    ridge_tokens = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.off = {}

    def turn_off(self, path: str, reason: str) -> None:
        self.off[path] = reason
        warn(f"The fast path '{path}' is off, so steps give the same results more slowly: {reason}")

    @contextmanager
    def running(self) -> Iterator[None]:
        # torch's attention prefers cuDNN on Hopper, which plans each new shape, and a step has hundreds.
        usual = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(usual)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def memory(self) -> int | None:
        return None

    def peak_memory(self) -> int | None:
        return None

    def empty(self, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return like.new_empty(shape, dtype=dtype)

    def end_phase(self) -> None:
        pass

    def close(self) -> None:
        self.end_phase()

    @property
    def length_unit(self) -> int:
        return 1

    def tree(self, tree: PrefixTree) -> Layout:
        return TreeLayout(tree, self.device)

    def stand_ins(self, model: Any, blocks: Sequence[nn.Module], autocast: torch.dtype | None) -> Forwards:
        forwards: Forwards = {part: _gelu for part in model.modules() if type(part) is NewGELUActivation}
        embedding = model.get_input_embeddings()
        return with_delta_rule(model, forwards) | {embedding: partial(sparing_lookup, self, embedding.forward)}

    def score(
        self, head: nn.Linear, shape: LogitShape, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        return Head(self, shape, temperature).score(head, hidden, targets, entropy)

    def cache(self, calls: Sequence[AttentionCall], tokens: int) -> Cache:
        return self.pages(calls, tokens)

    def pages(self, calls: Sequence[AttentionCall], tokens: int, dtype: torch.dtype | None = None) -> Pages:
        return PagedCache(calls, tokens, min(PREFILL_TOKENS, self.micro_batch_tokens), dtype)

    def decoding_stand_ins(self, model: Any, blocks: Sequence[nn.Module], may_copy: bool) -> Forwards:
        return {}

    def draw(self, logits: Tensor, shape: LogitShape, uniforms: Tensor, drawing: Drawing) -> Draws:
        return draw(logits, shape, uniforms, drawing)

    def replayed(self, step: Callable[..., Draws]) -> Callable[..., Draws]:
        return step


def _gelu(inputs: Tensor) -> Tensor:
    """Compute NewGELU in one operation. A partial would be new to compiled blocks in every pass."""
    return nn.functional.gelu(inputs, approximate="tanh")
