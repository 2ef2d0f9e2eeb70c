"""The 4-bit layer. Importing this needs bitsandbytes."""

from copy import copy
from typing import Any, Self

import bitsandbytes
import torch
from torch import Tensor

from lit_rl.backends.tensors import product_dtype


class Linear4bit(bitsandbytes.nn.Linear4bit):
    """Computes in the type of mixed precision, and never writes to its weights, which the policy's copies share.

    bitsandbytes' own layer casts its bias in place, and on some processors repacks its weight for a kernel that has no
    backward. A copy's weight is a plain tensor, so the scales are read from the layer.
    """

    weight: Any
    quant_state: Any

    @classmethod
    def adopt(cls, layer: Any) -> None:
        layer.state_dict()  # This undoes any repacking.
        layer.__class__ = cls
        weight = layer.weight
        layer.quant_state = weight.quant_state
        # Packed values may be stored under a floating type, in which a cast would destroy them.
        weight.data = weight.data.view(torch.uint8).view(-1, 1)
        layer.quant_storage = weight.quant_storage = torch.uint8

    def forward(self, x: Tensor) -> Tensor:
        dtype = product_dtype(x)
        bias = None if self.bias is None else self.bias.to(dtype)
        return bitsandbytes.matmul_4bit(x.to(dtype), self.weight, self.quant_state, bias=bias)

    def unpacked(self) -> Tensor:
        state = copy(self.quant_state)
        state.dtype = torch.float32  # The type that it was packed from would round it again.
        packed = self.weight.data.to(state.absmax.device)
        return bitsandbytes.functional.dequantize_4bit(packed, state).to(self.weight.device)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self.quant_state.to(self.weight.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Load all but the scales, which bitsandbytes saves under keys that it can't load."""
        scales = f"{prefix}weight."
        weights = {name: tensor for name, tensor in state_dict.items() if not name.startswith(scales)}
        super()._load_from_state_dict(weights, prefix, *args, **kwargs)
