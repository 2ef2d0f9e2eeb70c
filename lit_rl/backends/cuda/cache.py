"""The paged cache with fixed shapes and addresses, read where it lies by flex_attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from lit_rl.backends.cuda.attention import BLOCK
from lit_rl.backends.cuda.card import Card
from lit_rl.backends.cuda.compiler import Compiler
from lit_rl.backends.portable.cache import PagedCache
from lit_rl.backends.portable.pages import NOBODY, Attended, PagedLayout, Pool, Tiling, plan
from lit_rl.backends.protocol import AttentionCall, Layer, Layout
from lit_rl.backends.tensors import contiguous

ROWS_A_TILE = 16  # that read their prompts together while decoding


class FlexCache(PagedCache):
    page_tokens = BLOCK

    def __init__(
        self,
        calls: Sequence[AttentionCall],
        tokens: int,
        prefill_tokens: int,
        dtype: torch.dtype | None,
        compiler: Compiler,
        card: Card,
    ) -> None:
        super().__init__(calls, tokens, prefill_tokens, dtype)
        self._compiler = compiler
        self._card = card
        self._grow(self._most_pages)
        tokens_a_tile = (card.decoding_queries(x.query) // (x.query.shape[1] // x.key.shape[1]) for x in calls)
        self._tile_tokens = max(1, min(tokens_a_tile))

    def _step_pass(self, ids: Tensor, positions: Tensor, index: Tensor, width: int) -> Layout:
        tiles = min(width, self._tile_tokens), min(width * ROWS_A_TILE, self._tile_tokens)
        return FlexPages(self._compiler, self._card, self._pool, ids, positions, index, tiles)

    def _prefill_pass(self, tokens: list[tuple[int, ...]]) -> Layout:
        columns = self._pool.columns(tokens + [(0, 0, NOBODY, NOBODY, 0, 0)] * (-len(tokens) % self.prefill_tokens))
        return FlexPages(self._compiler, self._card, self._pool, columns[0], columns[1], columns[2:], (BLOCK, BLOCK))


class FlexPages(PagedLayout):
    def __init__(self, compiler: Compiler, card: Card, pool: Pool, *arguments: Any) -> None:
        self._compiler = compiler
        self.card = card
        super().__init__(pool, *arguments)

    def _plan(self, *arguments: Any) -> tuple[Tensor, Tiling, Tiling]:
        return self._compiler(plan, *arguments)

    def read(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor, part: Tiling) -> Attended:
        return self._compiler(_read, self, layer, query, keys, values, part, fallback=_gather)


def _read(layout: FlexPages, layer: Layer, query: Tensor, keys: Tensor, values: Tensor, part: Tiling) -> Attended:
    """Read the pool with flex, whose batch is the tiles. Below 128 queries, it takes its decoding kernel."""
    queries = query.shape[2]
    group = queries // part.branches.shape[1]
    mask = BlockMask.from_kv_blocks(
        part.counts[:, None, None],
        part.pages[:, None, None],
        BLOCK_SIZE=(queries + -queries % BLOCK, BLOCK),
        mask_mod=lambda tile, head, q, k: layout.visible(layer, part, tile, q // group, k),
        seq_lengths=(queries, keys.shape[2]),
        compute_q_blocks=False,
    )
    options = layout.card.tiles(query) if queries >= BLOCK else layout.card.decoding_tiles(query)
    if queries < BLOCK and part is layout.parts[0]:  # a prompt's tiles are few, and torch splits those itself
        options["SPLIT_KV"] = layout.card.splits(*query.shape[:2])
    outputs, more = flex_attention(
        contiguous(query),
        keys,
        values,
        lambda score, *_: layer.cap(score),
        mask,
        layer.scale,
        kernel_options=options,
        return_aux=AuxRequest(lse=True),
    )
    assert more.lse is not None
    return outputs, more.lse


def _gather(layout: FlexPages, layer: Layer, query: Tensor, keys: Tensor, values: Tensor, part: Tiling) -> Attended:
    return PagedLayout.read(layout, layer, query, keys, values, part.trimmed())
