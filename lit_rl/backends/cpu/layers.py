"""Layers with a backward of their own, on `[tokens, features]`. It adds to gradients that exist already."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_rl.backends.cpu.arena import cast, empty
from lit_rl.backends.cpu.kernels import kernel, without_gaps
from lit_rl.backends.cpu.matmul import add_product_, product

TOKENS_A_SHARE = 64  # of a sum over tokens, which then does not depend on the number of threads


class Linear:
    """Linear layers that read the same inputs, as one product with their outputs side by side."""

    def __init__(self, *layers: Any) -> None:
        self._layers = layers

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = self.joined(inputs.dtype)
        outputs = product(inputs, weight.T)
        return outputs if bias is None else outputs.add_(bias)

    def backward(self, d_outputs: Tensor, inputs: Tensor) -> Tensor:
        self.add_gradients(d_outputs, inputs)
        return self.d_inputs(d_outputs)

    def d_inputs(self, d_outputs: Tensor) -> Tensor:
        return product(d_outputs, self.joined(d_outputs.dtype)[0])

    def add_gradients(self, d_outputs: Tensor, inputs: Tensor) -> None:
        shares = d_outputs.split([len(layer.weight) for layer in self._layers], dim=1)
        for layer, share in zip(self._layers, shares, strict=True):
            if layer.weight.requires_grad:
                add_product_(layer.weight.grad, share.T, inputs)
            if layer.bias is not None and layer.bias.requires_grad:
                layer.bias.grad += share.sum(dim=0)

    def joined(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Return the joined weight and bias. A single layer's are its own, and keep their type."""

        def join(parts: list[Tensor]) -> Tensor:
            if len(parts) == 1:
                return parts[0]
            return torch.cat(parts, out=empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0], dtype))

        weight = join([layer.weight for layer in self._layers])
        return weight, None if self._layers[0].bias is None else join([layer.bias for layer in self._layers])


class Norm:
    """One of transformers' RMS norms."""

    def __init__(self, module: Any) -> None:
        self.weight, self.epsilon = module.weight, float(module.variance_epsilon)

    def __call__(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        outputs = empty(inputs.shape, inputs, dtype)
        self._run("norm", dtype, outputs, inputs=inputs)
        return outputs

    def backward(self, d_outputs: Tensor, inputs: Tensor) -> Tensor:
        d_inputs = empty(inputs.shape, self.weight)
        d_weights = inputs.new_zeros(-(-len(inputs) // TOKENS_A_SHARE), inputs.shape[1], dtype=torch.float32)
        self._run("norm_backward", d_outputs.dtype, d_inputs, d_weights, d_outputs, inputs=inputs)
        if self.weight.requires_grad:
            self.weight.grad += d_weights.sum(dim=0)
        return d_inputs

    def _run(self, name: str, dtype: torch.dtype, *tensors: Tensor, inputs: Tensor) -> None:
        weight = self.weight
        assert weight.shape == inputs.shape[1:], "a norm does not fit its inputs"
        run = kernel("tokenwise", name, STREAM=weight.dtype, OPERAND=dtype)
        run(*tensors, without_gaps(cast(inputs, weight.dtype)), weight, self.epsilon)


@dataclass
class GatedMLP:
    """`down(silu(gate(x)) · up(x))`, where x is the norm of the inputs."""

    norm: Norm
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, inputs: Tensor, dtype: torch.dtype, keep: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs, and on request those of `gate` and `up`, which backward otherwise computes again."""
        normed = self.norm(inputs, dtype)
        gate, up = self.gate(normed), self.up(normed)
        assert gate.shape == up.shape, "an MLP's gate does not fit it"
        gated = empty(gate.shape, gate) if keep else gate
        kernel("tokenwise", "gated", STREAM=inputs.dtype, OPERAND=gate.dtype)(gated, gate, up)
        return self.down(gated), [gate, up] if keep else []

    def backward(self, d_outputs: Tensor, inputs: Tensor, wide: Sequence[Tensor]) -> Tensor:
        normed = self.norm(inputs, d_outputs.dtype)
        gate, up = wide or (self.gate(normed), self.up(normed))
        d_gate, d_up = [empty(kept.shape, kept) for kept in wide] or (gate, up)
        gated = self.down.d_inputs(d_outputs)  # until the kernel swaps the gradient for the values
        kernel("tokenwise", "gated_backward", STREAM=inputs.dtype, OPERAND=gate.dtype)(d_gate, d_up, gated, gate, up)
        self.down.add_gradients(d_outputs, gated)
        del gated
        return self.norm.backward(self.up.backward(d_up, normed).add_(self.gate.backward(d_gate, normed)), inputs)
