"""Large matrix products on the tuned path. In bf16 they go to a kernel, where that is faster than torch.

Their type is that of the left operand, to which the right one is rounded.
"""

import struct
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lit_rl.backends.cpu.arena import cast, empty
from lit_rl.backends.cpu.kernels import as_struct, builds, has_kernels, kernel, multiplies_bf16

MOST_COLUMNS = 4096  # in a call, since a kernel needs a buffer for them
MOST_TERMS = 4096  # for pairs.cpp. With more, its panels outgrow a core's cache and torch is faster
PANEL = 48  # `SIDE` in pairs.cpp


def product(left: Tensor, right: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return _multiply_(empty((len(left), right.shape[1]), left, dtype), left, right, add=False)


def add_product_(total: Any, left: Tensor, right: Tensor) -> Tensor:
    return _multiply_(total, left, right, add=True)


def _multiply_(outputs: Tensor, left: Tensor, right: Tensor, add: bool) -> Tensor:
    assert (*outputs.shape, left.shape[1]) == (len(left), right.shape[1], len(right)), "matrices don't fit each other"
    fits = outputs.stride(1) == 1 and 1 in left.stride() and 1 in right.stride() and 0 < len(right) <= MOST_TERMS
    if left.dtype == torch.bfloat16 and fits and outputs.numel() and _has_pairs(outputs, left, right):
        return pairs_(outputs, left, right, add)
    right = cast(right, left.dtype) if right.stride(1) == 1 else cast(right.T, left.dtype).T
    if outputs.dtype == left.dtype:
        return outputs.addmm_(left, right) if add else torch.mm(left, right, out=outputs)
    rounded = product(left, right)
    return outputs.add_(cast(rounded, outputs.dtype)) if add else outputs.copy_(rounded)


def _has_pairs(*tensors: Tensor) -> bool:
    return has_kernels(*tensors) and multiplies_bf16() and builds("pairs")


def pairs_(outputs: Tensor, left: Tensor, right: Tensor, add: bool) -> Tensor:
    def operand(matrix: Tensor) -> bytes:
        transposed = matrix.stride(1) != 1
        return as_struct([matrix.T if transposed else matrix]) + struct.pack("2q", transposed, matrix.itemsize)

    for share, columns in _in_calls(outputs, right):
        panels, pairs = -(-columns.shape[1] // PANEL) + torch.get_num_threads(), -(-len(right) // 2)
        room = empty((panels, pairs * PANEL), left, torch.float32)
        kernel("pairs", "product")(operand(share), operand(left), operand(columns.T), room, add)
    return outputs


def _in_calls(outputs: Tensor, right: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    if right.shape[1] <= MOST_COLUMNS:
        return [(outputs, right)]
    return zip(outputs.split(MOST_COLUMNS, dim=1), right.split(MOST_COLUMNS, dim=1), strict=True)
