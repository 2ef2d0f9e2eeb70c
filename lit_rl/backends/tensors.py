"""Small tools for tensors and weights, which the back ends and the models share."""

import torch
from torch import Tensor, nn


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
