"""Attention over a prefix tree, a block of queries at a time."""

from collections.abc import Callable
from functools import cached_property
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from lit_rl.backends.protocol import Layer
from lit_rl.backends.tensors import to_device
from lit_rl.backends.tree import PrefixTree

BLOCK_TOKENS = 128
MOST_SCORES = 2**28  # in a row whose blocks are all held at once. A longer one holds a quarter of that at a time


class Blocks(NamedTuple):
    """The places that each block may see, one block after another. A block's last keys are its queries."""

    keys: Tensor
    key_counts: list[int]
    query_counts: list[int]

    def places(self) -> list[tuple[Tensor, Tensor]]:
        """Return the places of each block's queries and of its keys."""
        blocks = zip(self.keys.split(self.key_counts), self.query_counts, strict=True)
        return [(keys[-count:], keys) for keys, count in blocks]


class TreeLayout:
    """A `Layout` for a prefix tree.

    In depth-first order a block needs only its own keys and those of its first token's ancestors, so the cost of a wide
    tree grows with its size and not with the square of it.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.tree = tree
        rows = tree.ids[None], tree.positions[None], tree.ends
        self.ids, self.positions, self.ends = (to_device(row, device) for row in rows)
        self.lasts = None if tree.lasts is None else to_device(tree.lasts, device)
        self._biases: dict[tuple[int | None, bool, int], list[Tensor]] = {}

    @cached_property
    def blocks(self) -> Blocks:
        keys, key_counts, query_counts = list[int](), [], []
        depths, ends = self.tree.positions.tolist(), self.tree.ends.tolist()
        start = 0
        seen: list[int] = []
        while start < len(depths):
            stop = _block_end(depths, start)
            stop = stop if self.tree.lasts is None else int(self.tree.lasts[stop - 1]) + 1
            seen = [*(place for place in seen if ends[place] > start), *range(start, stop)]
            keys += seen
            key_counts.append(len(seen))
            query_counts.append(stop - start)
            start = stop
        return Blocks(to_device(keys, self.ids.device), key_counts, query_counts)

    @torch.compiler.disable  # for blocks that the user has compiled
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # A fused kernel holds a bias for each head of a group, and plain products hold every head's scores.
        heads = query.shape[1] // (key.shape[1] if layer.ordinary else 1)
        if heads * sum(map(mul, self.blocks.key_counts, self.blocks.query_counts)) > MOST_SCORES:
            return self._attend_in_parts(layer, query, key, value, MOST_SCORES // 4 // heads)
        if layer.ordinary:
            return self._attend(layer, query, key, value)
        # Plain products would keep their weights for backward, and those grow quadratically.
        return _keeping_inputs(self._attend, layer, query, key, value)

    def _attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        blocks = self.blocks
        kind = layer.window, layer.one_way, query.shape[1] // key.shape[1]
        if kind not in self._biases:
            self._biases[kind] = [self._bias(layer, *places, kind[-1], query.dtype) for places in blocks.places()]
        keys, values = (tensor.index_select(2, blocks.keys).split(blocks.key_counts, dim=2) for tensor in (key, value))
        parts = zip(query.split(blocks.query_counts, dim=2), keys, values, self._biases[kind], strict=True)
        return torch.cat([_attention(layer, *part) for part in parts], dim=1)

    def _attend_in_parts(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, pairs: int) -> Tensor:
        """Attend in parts of `pairs` queries × keys, since a long episode's biases would take tokens × tokens."""

        def part(queries: Tensor, keys: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            bias = self._bias(layer, queries, keys, query.shape[1] // key.shape[1], query.dtype)
            return _attention(layer, query, key.index_select(2, keys), value.index_select(2, keys), bias)

        places = [(some, keys) for own, keys in self.blocks.places() for some in own.split(max(1, pairs // len(keys)))]
        parts = zip(places, query.split([len(some) for some, _ in places], dim=2), strict=True)
        return torch.cat([_keeping_inputs(part, *where, some, key, value) for where, some in parts], dim=1)

    def _bias(self, layer: Layer, queries: Tensor, keys: Tensor, group: int, dtype: torch.dtype) -> Tensor:
        positions, queries = self.positions[0], queries[:, None].repeat(group, 1)
        lasts = queries if self.lasts is None or layer.one_way else self.lasts[queries]
        visible = (keys <= lasts) & (queries < self.ends[keys])
        if layer.window is not None:
            visible &= positions[queries] < positions[keys] + layer.window
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def _keeping_inputs(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call a function, and keep only its inputs for backward, which calls it again."""
    if not torch.is_grad_enabled():
        return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)


def _block_end(depths: list[int], start: int) -> int:
    """Find a block's end. A branch that begins in its second half ends it, as that sees none of the last one's keys."""
    # Deep in the tree blocks grow, which keeps the copies of ancestors' keys within four times the row.
    size = max(BLOCK_TOKENS, depths[start] // 2)
    stop = min(len(depths), start + size)
    return next((place for place in range(start + 1 + size // 2, stop) if depths[place] <= depths[place - 1]), stop)


def _attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    # Heads that share a key become extra queries of it: CUDA's fused kernels take grouped heads or a bias, not both.
    grouped = query.reshape(1, key.shape[1], -1, query.shape[3])

    def by_token(results: Tensor) -> Tensor:
        return results.reshape(*query.shape[:3], -1).transpose(1, 2)

    if layer.ordinary:
        return by_token(scaled_dot_product_attention(grouped, key, value, bias, scale=layer.scale))
    with torch.autocast(query.device.type, enabled=False):
        scores = layer.cap(grouped.float() @ key.float().mT * layer.scale) + bias
    outputs = by_token(scores.softmax(dim=-1).to(value.dtype) @ value)
    return outputs if layer.sinks is None else layer.drain(outputs, by_token(scores.logsumexp(dim=-1)))
