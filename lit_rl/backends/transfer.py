"""Giving the device numbers without waiting for it."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def to_device(integers: ArrayLike, device: torch.device) -> Tensor:
    """Queue a copy behind the device's work. `torch.tensor`, and indexing by a list, would wait for that work."""
    tensor = torch.from_numpy(np.ascontiguousarray(integers, dtype=np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
