"""Keeping a tensor's layout in compiled code."""

from torch import Tensor


def contiguous(tensor: Tensor) -> Tensor:
    """Make a tensor contiguous, also under Inductor, which drops a plain `contiguous` and orders memory as it likes.

    Flex's decoding kernel then silently reads the wrong numbers, and `grouped_mm` raises.
    """
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())
