"""Calls the C++ files beside this one. Where they can't be built, callers use torch's operators."""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.backends.cpu.kernels.build import load
from lit_rl.errors import warn

TYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16"}
NO_WINDOW = 2**30

_pack_view = struct.Struct("P8q").pack  # `View` in common.h


def has_kernels(*tensors: Tensor) -> bool:
    """Return whether the kernels can take these tensors here."""
    # A subclass, such as a sharded or quantised weight, has no plain memory.
    return all(type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype in TYPES for x in tensors) and can_build()


def can_stream(weight: Tensor) -> bool:
    """Return whether product.cpp suits this weight."""
    if not (has_kernels(weight) and weight.is_contiguous()):
        return False
    in_pairs = weight.shape[1] % 2 == weight.data_ptr() % 4 == 0
    suits = weight.dtype == torch.float32 or (multiplies_bf16() and in_pairs)
    return suits and builds("product", OPERAND=weight.dtype)


@cache
def kernel(stem: str, name: str, **macros: torch.dtype | int) -> Callable[..., None]:
    """Return a function of the C++ file `stem`, built with the macros. It checks no tensor's type or shape."""
    function = getattr(_build(stem, **macros), name)
    function.restype = None
    return lambda *arguments: function(*map(_convert, arguments))


def without_gaps(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def as_struct(tensors: Iterable[Tensor]) -> bytes:
    """Pack tensors into one argument, which saves converting them for every call. It does not keep them alive."""
    return b"".join(map(_convert, tensors))


def _convert(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        if isinstance(argument, bytes):
            return argument
        return ctypes.c_float(argument) if isinstance(argument, float) else ctypes.c_int64(argument)
    shape, strides = argument.shape, argument.stride()
    assert strides[-1] == 1 or shape[-1] <= 1, "a kernel's tensor has gaps in its last dimension"
    spare = (0,) * (4 - len(shape))
    return _pack_view(argument.data_ptr(), *shape, *spare, *strides, *spare)


def can_build() -> bool:
    # Elsewhere, a second OpenMP runtime would compete with torch's.
    return sys.platform == "linux" and builds("product", OPERAND=torch.float32)


@cache
def builds(stem: str, **macros: torch.dtype | int) -> bool:
    """Return whether a file's kernels can be built. Ask before relying on them."""
    try:
        _build(stem, **macros)
    except (OSError, RuntimeError) as error:
        warn(
            f"Steps will take more time and memory, since a CPU kernel could not be built: {error}. Install g++, or "
            "name it in CXX, and let XDG_CACHE_HOME or TMPDIR be a folder that programs may run from.",
            topic="CPU kernels",
        )
        return False
    return True


@cache
def multiplies_bf16() -> bool:
    """Return whether the kernels' products in bf16 use the best instruction that this processor has for them."""
    if not can_build() or torch.cpu.get_capabilities().get("amx_bf16"):
        return False
    return ctypes.c_bool.in_dll(_build("product", OPERAND=torch.float32), "native_pairs").value


@cache
def _build(stem: str, **macros: torch.dtype | int) -> ctypes.CDLL:
    return load(stem, [f"-D{name}={TYPES.get(value, value)}" for name, value in macros.items()])  # type: ignore[arg-type]
