"""Attention over a prefix tree, a block of queries at a time."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from lit_rl.backends.protocol import Layer
from lit_rl.backends.tree import PrefixTree

BLOCK_TOKENS = 128


class Blocks(NamedTuple):
    """The places that each block may see, one block after another. A block's last keys are its queries."""

    keys: Tensor
    key_counts: list[int]
    query_counts: list[int]


class TreeLayout:
    """A `Layout` for a prefix tree.

    In depth-first order a block needs only its own keys and those of its first token's ancestors, so the cost of a wide
    tree grows with its size and not with the square of it.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self.tree = tree
        rows = [tree.ids], [tree.positions], tree.ends
        self.ids, self.positions, self.ends = (torch.tensor(row, device=device) for row in rows)
        self._biases: dict[tuple[int | None, int], list[Tensor]] = {}

    @cached_property
    def blocks(self) -> Blocks:
        keys, key_counts, query_counts = list[int](), [], []
        start, seen = 0, list[int]()
        while start < len(self.tree.ids):
            stop = _block_end(self.tree.positions, start)
            seen = [*(place for place in seen if self.tree.ends[place] > start), *range(start, stop)]
            keys += seen
            key_counts.append(len(seen))
            query_counts.append(stop - start)
            start = stop
        return Blocks(torch.tensor(keys, device=self.ids.device), key_counts, query_counts)

    @torch.compiler.disable  # for blocks that the user has compiled
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.ordinary or not torch.is_grad_enabled():
            return self._attend(layer, query, key, value)
        # Plain products would keep their weights for backward, and those grow quadratically.
        return checkpoint(self._attend, layer, query, key, value, use_reentrant=False, preserve_rng_state=False)

    def _attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kind, blocks = (layer.window, query.shape[1] // key.shape[1]), self.blocks
        if kind not in self._biases:
            self._biases[kind] = self._block_biases(*kind, query.dtype)
        keys, values = (tensor.index_select(2, blocks.keys).split(blocks.key_counts, dim=2) for tensor in (key, value))
        parts = zip(query.split(blocks.query_counts, dim=2), keys, values, self._biases[kind], strict=True)
        return torch.cat([_attention(layer, *part) for part in parts], dim=1)

    def _block_biases(self, window: int | None, group: int, dtype: torch.dtype) -> list[Tensor]:
        positions, biases = self.positions[0], []
        for keys, count in zip(self.blocks.keys.split(self.blocks.key_counts), self.blocks.query_counts, strict=True):
            queries = keys[-count:, None].repeat(group, 1)
            visible = (keys <= queries) & (queries < self.ends[keys])
            if window is not None:
                visible &= positions[queries] - positions[keys] < window
            biases.append(torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min))
        return biases


def _block_end(depths: list[int], start: int) -> int:
    """Where a new branch begins if one does in the block's second half, since it sees none of the last one's keys."""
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
