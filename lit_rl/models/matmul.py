"""Large matrix products on the tuned path. On Zen 3 in fp32 they go to a kernel, which is faster than torch's there."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_rl.models.arena import cast, empty
from lit_rl.models.kernels import has_kernels, kernel

LEAST_SIDE = 96  # rows for each thread, columns and terms. With fewer, copying the operands outweighs the gain
MOST_COLUMNS = 4096  # in a call, since the kernel keeps a buffer for them


def product(left: Tensor, right: Tensor) -> Tensor:
    outputs = empty((len(left), right.shape[1]), left)
    if _suits_winograd(outputs, left, right):
        return winograd_(outputs, left, right, add=False)
    return torch.mm(left, right, out=outputs)


def add_product_(total: Any, left: Tensor, right: Tensor) -> Tensor:
    if total.dtype != left.dtype:
        return total.add_(cast(product(left, right), total.dtype))
    if _suits_winograd(total, left, right):
        return winograd_(total, left, right, add=True)
    return total.addmm_(left, right)


def winograd_(outputs: Tensor, left: Tensor, right: Tensor, add: bool) -> Tensor:
    assert (*outputs.shape, left.shape[1]) == (len(left), right.shape[1], len(right)), "matrices don't fit each other"
    for share, columns in zip(outputs.split(MOST_COLUMNS, dim=1), right.split(MOST_COLUMNS, dim=1), strict=True):
        operands = [(matrix, False) if matrix.stride(1) == 1 else (matrix.T, True) for matrix in (left, columns)]
        kernel("winograd", "product")(share, *operands[0], *operands[1], add)
    return outputs


def _suits_winograd(outputs: Tensor, left: Tensor, right: Tensor) -> bool:
    return (
        _is_zen_3()
        and outputs.dtype == left.dtype == right.dtype == torch.float32
        and min(len(left) // torch.get_num_threads(), *right.shape) >= LEAST_SIDE
        and outputs.stride(1) == 1
        and all(1 in matrix.stride() for matrix in (left, right))
        and has_kernels(outputs, left, right)
    )


@cache
def _is_zen_3() -> bool:
    """By name and not by a timed trial, which could choose otherwise, and so round otherwise, in a resumed run."""
    try:
        about = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return False
    family = re.search(r"AuthenticAMD\s+cpu family\s*: 25\n", about)  # Zen 4 is in it too, and has AVX-512
    return bool(family) and " avx2" in about and " fma " in about and "avx512f" not in about
