"""Attention over a prefix tree in one call of flex_attention."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from lit_rl.backends.cuda.card import Card
from lit_rl.backends.cuda.compiler import Compiler
from lit_rl.backends.portable.attention import TreeLayout
from lit_rl.backends.protocol import Layer
from lit_rl.backends.tree import PrefixTree

BLOCK = 128  # flex skips squares of this many queries and keys


class FlexTree(TreeLayout):
    def __init__(self, tree: PrefixTree, device: torch.device, compiler: Compiler, card: Card) -> None:
        super().__init__(tree, device)
        self._compiler = compiler
        self.card = card
        self.mask = _block_mask(self.ends, self.lasts)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._compiler(_attend, self, layer, query, key, value, fallback=TreeLayout.attend)


def _attend(layout: FlexTree, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    positions = layout.positions

    # The window is no part of the mask, so that all layers share one.
    def adjust(score: Tensor, row: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        score = layer.cap(score)
        if layer.one_way and layout.lasts is not None:
            score = torch.where(k <= q, score, -torch.inf)
        if layer.window is None:
            return score
        return torch.where(positions[row, q] - positions[row, k] < layer.window, score, -torch.inf)

    arguments = query, key, value, adjust, layout.mask, layer.scale
    options = {"enable_gqa": True, "kernel_options": layout.card.tiles(query)}
    if layer.sinks is None:
        return flex_attention(*arguments, **options).transpose(1, 2)
    outputs, more = flex_attention(*arguments, **options, return_aux=AuxRequest(lse=True))
    assert more.lse is not None
    return layer.drain(outputs.transpose(1, 2), more.lse.mT[..., None])


def _block_mask(ends: Tensor, lasts: Tensor | None) -> BlockMask:
    """Build the tree's mask from each block's least and greatest end, so that tokens × tokens never exists."""

    def listed(squares: Tensor) -> tuple[Tensor, Tensor]:
        order = squares.int().argsort(dim=1, descending=True, stable=True)
        return squares.sum(dim=1).int()[None, None], order.int()[None, None]

    def visible(row: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= (q if lasts is None else lasts[q])) & (q < ends[k])

    least, greatest = ends.view(-1, BLOCK).aminmax(dim=1)
    starts = torch.arange(0, len(ends), BLOCK, device=ends.device)
    furthest = starts if lasts is None else lasts[BLOCK - 1 :: BLOCK]
    some = (starts <= furthest[:, None]) & (starts[:, None] < greatest)
    whole = (starts < starts[:, None]) & (starts[:, None] + BLOCK <= least)
    return BlockMask.from_kv_blocks(*listed(some & ~whole), *listed(whole), BLOCK, visible)
