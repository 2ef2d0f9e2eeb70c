"""Small tools for tensors and weights, which the back ends and the models share."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn


def to_device(integers: ArrayLike, device: torch.device) -> Tensor:
    """Queue a copy behind the device's work. `torch.tensor`, and indexing by a list, would wait for that work."""
    tensor = torch.from_numpy(np.ascontiguousarray(integers, dtype=np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def contiguous(tensor: Tensor) -> Tensor:
    """Make a tensor contiguous, also under Inductor, which drops a plain `contiguous` and orders memory as it likes.

    Flex's decoding kernel then silently reads the wrong numbers, and `grouped_mm` raises.
    """
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


def product_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type in which products with the tensor run: autocast's if that is on, and otherwise its own."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def expert_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the stacked matrices of a mixture's experts, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name}
