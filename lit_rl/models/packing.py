"""Sequences packed into one row with no padding, as a prefix tree: what they open with in common is run once.

The sequences `a b c d`, `a b c e` and `a b f` become

    ids        a b c d e f
    positions  0 1 2 3 3 2

and a token sees only its ancestors: `e` sees `a b c`, and `f` sees `a b`. So a group's prompt runs once, and so do a
system prompt that all groups share and the words that completions have in common.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, takewhile
from operator import eq

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lit_rl.models.attention import Layer, as_bias, in_reach
from lit_rl.models.tree import Tree
from lit_rl.types import Episode

BLOCK_TOKENS = 128


class PackedRow:
    """A `Layout` for a prefix tree, in depth-first order.

    Attention runs block by block. In that order a block needs only its own keys and those of its first token's
    ancestors, so the cost of a wide tree grows with its size and not with the square of it.

    Attributes:
        ids: `[1, tokens]`.
        positions: `[1, tokens]`.
        paths: For each sequence, the places of its tokens in the row.
        tree: Who may see whom.
        read: If set, the distinct places whose last hidden state is wanted. The others may come out wrong.
    """

    def __init__(self, sequences: Sequence[tuple[int, ...]], device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        paths: dict[tuple[int, ...], list[int]] = {(): []}
        previous: tuple[int, ...] = ()
        for sequence in sorted(set(sequences)):
            shared = sum(takewhile(bool, map(eq, previous, sequence)))
            paths[sequence] = [*paths[previous][:shared], *range(len(ids), len(ids) + len(sequence) - shared)]
            ids += sequence[shared:]
            positions += range(shared, len(sequence))
            previous = sequence
        self.paths = [paths[sequence] for sequence in sequences]
        ends = _subtree_ends(positions)
        self.ids, self.positions, subtree_ends = torch.tensor([[ids], [positions], [ends]], device=device)

        self._query_counts: list[int] = []
        keys: list[list[int]] = []
        start, seen = 0, list[int]()
        while start < len(ids):
            stop = _block_end(positions, start)
            seen = [*(place for place in seen if ends[place] > start), *range(start, stop)]
            keys.append(seen)
            self._query_counts.append(stop - start)
            start = stop
        self._key_counts = [len(block) for block in keys]
        blocks = zip(accumulate(self._key_counts, initial=0), self._key_counts, self._query_counts, strict=False)
        places = torch.tensor([place for block in keys for place in block], device=device)
        self.tree = Tree(torch.tensor(list(blocks), device=device), places, self.positions[0], subtree_ends[0])
        self.read: Tensor | None = None
        self._biases: dict[int | None, list[Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # their order in memory
        if layer.suits_kernels(query, key, value):
            return self.tree.attend(layer, query, key, value)[None]
        if layer.window not in self._biases:
            self._biases[layer.window] = self._block_biases(layer.window, query.dtype)
        attention = _fused_attention if layer.suits_sdpa(query) else _attention
        keys, values = (tensor.index_select(0, self.tree.keys).split(self._key_counts) for tensor in (key, value))
        blocks = zip(query.split(self._query_counts), keys, values, self._biases[layer.window], strict=True)
        return torch.cat([attention(layer, *block) for block in blocks])[None]

    def _block_biases(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        positions, ends, biases = self.tree.positions, self.tree.ends, []
        for keys, count in zip(self.tree.keys.split(self._key_counts), self._query_counts, strict=True):
            queries = keys[-count:]
            ancestor = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
            biases.append(as_bias(ancestor & in_reach(positions[queries], positions[keys], window), dtype))
        return biases


def _block_end(depths: list[int], start: int) -> int:
    """Where a new branch begins if one does in the block's second half, since it sees none of the last one's keys."""
    # Deep in the tree blocks grow, which keeps the copies of ancestors' keys within four times the row.
    size = max(BLOCK_TOKENS, depths[start] // 2)
    stop = min(len(depths), start + size)
    return next((place for place in range(start + 1 + size // 2, stop) if depths[place] <= depths[place - 1]), stop)


def _subtree_ends(depths: list[int]) -> list[int]:
    """For each token of a tree in depth-first order, the place after its last descendant."""
    ends, path = [len(depths)] * len(depths), list[int]()
    for place, depth in enumerate(depths):
        while len(path) > depth:
            ends[path.pop()] = place
        path.append(place)
    return ends


def _attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Take and give `[tokens, heads, dim]`. Query heads that share a key head become extra queries of it."""
    tokens, heads, dim = query.shape
    grouped = (query * layer.scale).transpose(0, 1).reshape(key.shape[1], -1, dim)
    scores = layer.cap(grouped @ key.transpose(0, 1).contiguous().mT)
    weights = scores.view(heads, tokens, -1).add_(bias).softmax(dim=-1).view_as(scores)
    return (weights @ value.transpose(0, 1).contiguous()).view(heads, tokens, -1).transpose(0, 1)


def _fused_attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    if not query.is_cpu:  # CUDA's fused kernels take grouped heads or a bias, but not both
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    attended = scaled_dot_product_attention(query, key, value, bias, scale=layer.scale, enable_gqa=query.is_cpu)
    return attended[0].transpose(0, 1)


def fill_micro_batches(episodes: Sequence[Episode], rows: Sequence[int], budget: int, packed: bool) -> list[list[int]]:
    """Split `rows`, in order, into micro-batches of at most `budget` tokens. A longer episode runs alone."""
    batches: list[list[int]] = []
    used = widest = 0
    for prompt, members in groupby(rows, key=lambda row: episodes[row].prompt_ids):
        lengths = {row: len(episodes[row].context_ids) for row in members}
        whole = len(prompt) + sum(lengths.values())
        if packed and budget - used < whole <= budget:
            used = budget  # start afresh rather than run this prompt twice
        for place, (row, length) in enumerate(lengths.items()):
            alone = len(prompt) + length
            widest = max(widest, alone)
            if batches:
                used = used + (length if place else alone) if packed else widest * (len(batches[-1]) + 1)
            if not batches or used > budget:
                batches.append([])
                used = widest = alone
            batches[-1].append(row)
    return batches
