"""The paged cache with fixed shapes and addresses, read where it lies by flex_attention."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Self

from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from lit_rl.backends.cuda.attention import BLOCK
from lit_rl.backends.cuda.compiler import Compiler
from lit_rl.backends.portable.cache import PagedCache
from lit_rl.backends.portable.pages import NOBODY, PagedLayout, Part, Pool, plan
from lit_rl.backends.protocol import AttentionCall, Layer, Layout

ROWS_A_TILE = 16  # that read their prompts together while decoding
DECODING_QUERIES = 64  # in a tile, beyond which flex's decoding kernel spills registers, or is not chosen
# The decoding kernel's defaults, 2 warps for all of a tile's queries, spill registers and prefetch nothing.
DECODING_KERNEL: Any = {"num_warps": 4, "num_stages": 2}


class FlexCache(PagedCache):
    page_tokens = BLOCK

    def __init__(self, calls: Sequence[AttentionCall], tokens: int, prefill_tokens: int, compiler: Compiler) -> None:
        super().__init__(calls, tokens, prefill_tokens)
        self._compiler = compiler
        self._grow(self._most_pages)
        group = max(call.query.shape[1] // call.key.shape[1] for call in calls)
        self._tile_rows = max(1, min(ROWS_A_TILE, DECODING_QUERIES // group))

    def step(self, ids: Tensor, positions: Tensor, index: Tensor) -> Layout:
        return FlexPages(self._compiler, self._pool, ids, positions, index, (1, self._tile_rows))

    def _prefill_pass(self, tokens: list[tuple[int, ...]]) -> Layout:
        columns = self._pool.columns(tokens + [(0, 0, NOBODY, NOBODY, 0)] * (self.prefill_tokens - len(tokens)))
        return FlexPages(self._compiler, self._pool, columns[0], columns[1], columns[2:], (BLOCK, BLOCK))


class FlexPages(PagedLayout):
    def __init__(
        self, compiler: Compiler, pool: Pool, ids: Tensor, positions: Tensor, index: Tensor, tiles: tuple[int, int]
    ) -> None:
        self._compiler = compiler
        super().__init__(pool, ids, positions, index, tiles)

    def of_layer(self, index: int) -> Self:
        """For a compiled block, which doesn't know its index."""
        layout = copy(self)
        layout.stores = self.stores | {None: self.stores[index]}
        return layout

    def _plan(self, *arguments: Any) -> tuple[Tensor, Part, Part]:
        return self._compiler(plan, *arguments)

    def _read(self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor, part: Part) -> tuple[Tensor, Tensor]:
        return self._compiler(_read, self, layer, query, keys, values, part, fallback=_gather)


def _read(layout: FlexPages, layer: Layer, query: Tensor, keys: Tensor, values: Tensor, part: Part) -> tuple[Any, Any]:
    """Tiles are flex's batch, and all read the one pool. Below 128 queries, flex takes its decoding kernel."""
    queries, group = query.shape[2], query.shape[2] // part.branches.shape[1]
    mask = BlockMask.from_kv_blocks(
        part.counts[:, None, None],
        part.pages[:, None, None],
        BLOCK_SIZE=(queries + -queries % BLOCK, BLOCK),
        mask_mod=lambda tile, head, q, k: layout.visible(layer, part, tile, q // group, k),
        seq_lengths=(queries, keys.shape[2]),
        compute_q_blocks=False,
    )
    outputs, more = flex_attention(
        query,
        keys,
        values,
        lambda score, *_: layer.cap(score),
        mask,
        layer.scale,
        kernel_options=DECODING_KERNEL if queries < BLOCK else None,
        return_aux=AuxRequest(lse=True),
    )
    return outputs, more.lse


def _gather(
    layout: FlexPages, layer: Layer, query: Tensor, keys: Tensor, values: Tensor, part: Part
) -> tuple[Tensor, Tensor]:
    return PagedLayout._read(layout, layer, query, keys, values, part.trimmed())
