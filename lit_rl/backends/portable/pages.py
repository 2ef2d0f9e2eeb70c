"""The pool of a paged cache, and attention over it.

A token attends to two parts, its own branch and its prompt, and their results are merged by their log-sum-exps. In each
part, neighbouring tokens form a tile, which reads once every page that any of them needs and no other.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_rl.backends.protocol import AttentionCall, Layer
from lit_rl.backends.tensors import to_device

NOBODY, FREE = -1, -2  # the branch of an idle row, and the owner of a page that has none
Attended = tuple[Tensor, Tensor]  # the tiles' outputs, and the log-sum-exps of their scores


class Pool:
    """Every layer's keys and values, each `[1, heads, pages · page_tokens, dim]`, and what each page holds.

    `stores` go by the layer's index, and layers that share keys and values share one. For each page, `owners` has its
    branch's number, and `firsts` the position of its first token.
    """

    def __init__(self, calls: Sequence[AttentionCall], page_tokens: int, dtype: torch.dtype | None) -> None:
        self.page_tokens = page_tokens
        self.pages = 0
        # A store is a list, so that it can grow in place.
        self._by_owner = {call.owner: [x[:, :, :0].to(dtype=dtype) for x in (call.key, call.value)] for call in calls}
        self.stores = {call.layer.index: self._by_owner[call.owner] for call in calls}
        self.owners, self.firsts = (calls[0].key.new_empty(0, dtype=torch.long) for _ in range(2))

    def grow(self, pages: int) -> None:
        more, self.pages = pages - self.pages, pages
        spare = (0, 0, 0, more * self.page_tokens)  # zeros, since a weight of 0 would not hide a NaN
        for store in self._by_owner.values():
            store[:] = [pad(tensor, spare).contiguous() for tensor in store]
        self.owners, self.firsts = pad(self.owners, (0, more), value=FREE), pad(self.firsts, (0, more))

    def assign(self, records: dict[int, tuple[int, int]]) -> None:
        """Note the owner and the first position of some pages."""
        if records:
            pages, owners, firsts = self.columns([(page, *record) for page, record in records.items()])
            self.owners[pages], self.firsts[pages] = owners, firsts

    def columns(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return to_device(list(zip(*rows, strict=True)), self.owners.device)


class Tiling(NamedTuple):
    """One part of attention, in which each token reads one branch."""

    branches: Tensor  # `[tiles, tokens a tile]`, as are the next two: the number of that branch
    lasts: Tensor  # the last position there that the token sees
    positions: Tensor  # the token's own
    counts: Tensor  # `[tiles]`, how many pages each tile reads
    pages: Tensor  # `[tiles, the pool's pages]`, those pages first

    def trimmed(self) -> "Tiling":
        """Drop the columns of `pages` that no tile reads. The host waits for the device to find them."""
        return self._replace(pages=self.pages[:, : max(1, int(self.counts.max()))])


def plan(
    owners: Tensor, firsts: Tensor, page_tokens: int, positions: Tensor, index: Tensor, tiles: tuple[int, int]
) -> tuple[Tensor, Tiling, Tiling]:
    """Return each token's place in the pool, and the two parts. Shapes depend on no value, and the host reads none."""

    def part(branches: Tensor, lasts: Tensor, tile: int) -> Tiling:
        branches, lasts, own = (
            pad(column, (0, -len(column) % tile), value=NOBODY).view(-1, tile)
            for column in (branches, lasts, positions)
        )
        totals = ((owners == branches[..., None]) & (firsts <= lasts[..., None])).any(dim=1).cumsum(dim=1)
        ranks = torch.arange(1, len(owners) + 1, device=owners.device).expand_as(totals).contiguous()
        pages = torch.searchsorted(totals, ranks).clamp(max=len(owners) - 1)
        return Tiling(branches, lasts, own, totals[:, -1].int(), pages.int())

    branches, prompts, starts, lasts = (*index, positions)[:4]
    offsets = (positions - starts) % page_tokens
    holds = (owners == branches[:, None]) & (firsts == (positions - offsets)[:, None])
    pages = (holds * torch.arange(len(owners), device=owners.device)).sum(dim=1)  # 0 for a token that has none
    return pages * page_tokens + offsets, part(branches, lasts, tiles[0]), part(prompts, starts - 1, tiles[1])


class PagedLayout:
    """A `Layout` for any tokens of any branches, in one row. All are written before any is read.

    Args:
        index: `[3, tokens]`: the number of each token's branch, that of its prompt, and the prompt's length. A
            prefill adds a fourth row: the last position that the token sees.
        tiles: The tokens in a tile, for their own branches and for their prompts.
    """

    def __init__(self, pool: Pool, ids: Tensor, positions: Tensor, index: Tensor, tiles: tuple[int, int]) -> None:
        self.ids, self.positions = ids[None], positions[None]
        self.store: list[Tensor] | None = None
        self.stores = pool.stores
        self.owners, self.firsts = pool.owners, pool.firsts
        self.page_tokens = pool.page_tokens
        self.places, *self.parts = self._plan(pool.owners, pool.firsts, pool.page_tokens, positions, index, tiles)

    def of_layer(self, index: int) -> Self:
        """Return the layout for one block, whose compiled code is shared and so doesn't know its index."""
        layout = copy(self)
        layout.store = self.stores.get(index)
        return layout

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.store or self.stores[layer.index]
        keys[:, :, self.places], values[:, :, self.places] = _rounded(key, keys.dtype), _rounded(value, values.dtype)
        tokens, heads = query.shape[2], key.shape[1]
        found = []
        for part in self.parts:
            # Heads that share a key become extra queries of it: `[tiles, key heads, tokens a tile · group, dim]`.
            tiled = pad(query[0], (0, 0, 0, part.branches.numel() - tokens)).unflatten(1, part.branches.shape)
            tiled = tiled.unflatten(0, (heads, -1)).permute(2, 0, 3, 1, 4)
            outputs, masses = self.read(layer, tiled.flatten(2, 3).contiguous(), keys, values, part)
            for result in (outputs, masses[..., None]):
                found.append(result.unflatten(2, tiled.shape[2:4]).transpose(1, 2).flatten(2, 3).flatten(0, 1)[:tokens])
        own, own_mass, prompt, prompt_mass = found
        share = (prompt_mass - own_mass).sigmoid().nan_to_num(0.0)  # an idle row reads nothing at all
        outputs = torch.lerp(own.float(), prompt.float(), share)
        return layer.drain(outputs, torch.logaddexp(own_mass, prompt_mass)).to(value.dtype)[None]

    def visible(self, layer: Layer, part: Tiling, tile: Tensor, token: Tensor, place: Tensor) -> Tensor:
        """Return whether a token of a tile sees a place in the pool."""
        page = place // self.page_tokens
        position = self.firsts[page] + place % self.page_tokens
        seen = (self.owners[page] == part.branches[tile, token]) & (position <= part.lasts[tile, token])
        if layer.one_way:
            seen = seen & (position <= part.positions[tile, token])
        return seen if layer.window is None else seen & (part.positions[tile, token] - position < layer.window)

    def _plan(self, *arguments: Any) -> tuple[Tensor, Tiling, Tiling]:
        places, own, prompt = plan(*arguments)
        return places, own.trimmed(), prompt.trimmed()

    def read(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor, part: Tiling) -> Attended:
        """Attend to one part, with scores in fp32."""

        def steps(count: int) -> Tensor:
            return torch.arange(count, device=query.device)

        def gathered(store: Tensor) -> Tensor:
            return store[0].unflatten(1, (-1, self.page_tokens))[:, pages].flatten(2, 3)

        listed = steps(part.pages.shape[1]) < part.counts[:, None]
        pages = part.pages.long().where(listed, 0)
        tiles, tile = part.branches.shape
        places = (pages[..., None] * self.page_tokens + steps(self.page_tokens)).flatten(1)
        token = steps(query.shape[2]) // (query.shape[2] // tile)
        visible = self.visible(layer, part, steps(tiles)[:, None, None], token[:, None], places[:, None])
        scores = layer.cap(query.transpose(0, 1).float() @ gathered(keys).float().mT * layer.scale)
        scores = scores.masked_fill_(~visible, -torch.inf)
        masses = scores.logsumexp(dim=-1, keepdim=True)
        weights = scores.sub_(masses.nan_to_num(torch.nan, neginf=0.0)).exp_().to(query.dtype)
        return (weights @ gathered(values).to(query.dtype)).transpose(0, 1), masses[..., 0].transpose(0, 1)


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to a store's type. Float8 has no infinity, and would turn what overflows into NaN."""
    return tensor if tensor.dtype == dtype else tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
