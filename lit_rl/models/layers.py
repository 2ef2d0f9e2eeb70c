"""Layers with a backward of their own, on `[tokens, features]`. It adds to gradients that exist already."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, rms_norm, silu

from lit_rl.models.gradients import add_product_


class Linear:
    """Linear layers that read the same inputs, as one product with their outputs side by side."""

    def __init__(self, *layers: Any) -> None:
        self._layers = layers

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(inputs, *self.joined(inputs.dtype))

    def backward(self, d_outputs: Tensor, inputs: Tensor) -> Tensor:
        shares = d_outputs.split([len(layer.weight) for layer in self._layers], dim=1)
        for layer, share in zip(self._layers, shares, strict=True):
            if layer.weight.requires_grad:
                add_product_(layer.weight.grad, share.T, inputs)
            if layer.bias is not None and layer.bias.requires_grad:
                layer.bias.grad += share.sum(dim=0)
        return d_outputs @ self.joined(inputs.dtype)[0]

    def joined(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        def join(parts: list[Tensor]) -> Tensor:
            return torch.cat([part.to(dtype) for part in parts]) if len(parts) > 1 else parts[0].to(dtype)

        weight = join([layer.weight for layer in self._layers])
        return weight, None if self._layers[0].bias is None else join([layer.bias for layer in self._layers])


@dataclass
class Norm:
    """One of transformers' RMS norms."""

    module: Any

    def __call__(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        weight = self.module.weight
        return rms_norm(inputs.to(weight.dtype), weight.shape, weight, self.module.variance_epsilon).to(dtype)

    def again(self, inputs: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, and for backward the inputs at unit scale and the factor that brought them there."""
        inputs = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
        mean_square = torch.linalg.vector_norm(inputs, dim=1, keepdim=True).square_().div_(inputs.shape[1])
        factor = mean_square.add_(self.module.variance_epsilon).rsqrt_()
        unit = inputs * factor
        return (unit * self.module.weight).to(dtype), unit, factor

    def backward(self, d_outputs: Tensor, unit: Tensor, factor: Tensor) -> Tensor:
        """It overwrites `d_outputs`."""
        d_outputs, weight = d_outputs.to(unit.dtype), self.module.weight
        products = d_outputs * unit
        if weight.requires_grad:
            weight.grad += products.sum(dim=0)
        along_unit = products @ weight.to(unit.dtype) / len(weight)  # this part only rescales, which the norm undoes
        return d_outputs.mul_(weight).addcmul_(unit, along_unit[:, None], value=-1).mul_(factor)


@dataclass
class GatedMLP:
    """`down(silu(gate(x)) · up(x))`, where x is the norm of the inputs."""

    norm: Norm
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, inputs: Tensor, dtype: torch.dtype, keep: bool) -> tuple[Tensor, list[Tensor]]:
        """The outputs, and on request those of `gate` and `up`, which backward otherwise computes again."""
        normed = self.norm(inputs, dtype)
        gate, up = self.gate(normed), self.up(normed)
        return self.down(silu(gate, inplace=not keep).mul_(up)), [gate, up] if keep else []

    def backward(self, d_outputs: Tensor, inputs: Tensor, wide: Sequence[Tensor]) -> Tensor:
        normed, unit, factor = self.norm.again(inputs, d_outputs.dtype)
        gate, up = wide or (self.gate(normed), self.up(normed))
        opened = silu(gate)
        d_product = self.down.backward(d_outputs, opened * up)
        d_normed = self.up.backward(opened.mul_(d_product), normed)
        d_gate = torch.ops.aten.silu_backward(d_product.mul_(up), gate, grad_input=d_product)
        return self.norm.backward(d_normed.add_(self.gate.backward(d_gate, normed)), unit, factor)


@dataclass
class Lookup:
    """An embedding, as a `Differentiable` that touches only the rows that were read."""

    module: Any

    def weights(self) -> list[Tensor]:
        return [self.module.weight]

    def forward(self, inputs: Tensor, keep: bool) -> tuple[Tensor, list[Tensor]]:
        return embedding(inputs, self.module.weight), [inputs]

    def backward(self, d_outputs: Tensor, kept: Sequence[Tensor]) -> None:
        (ids,) = kept
        learning = ids != (-1 if self.module.padding_idx is None else self.module.padding_idx)
        self.module.weight.grad.index_add_(0, ids[learning], d_outputs[learning])
