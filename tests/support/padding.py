"""Batches whose padding holds anything, for checking that it changes nothing."""

import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st


@dataclass
class Batch:
    """Three random `[rows, tokens]` tensors under a mask with holes, and the way to spoil their padding."""

    tensors: torch.Tensor
    mask: torch.Tensor
    filler: float
    extra_width: int

    def widen(self, tensor):
        return torch.nn.functional.pad(tensor, (0, self.extra_width))

    def spoil(self, tensor):
        return self.widen(tensor).where(self.widen(self.mask), self.filler)


@st.composite
def batches(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10_000)))
    shape = draw(st.integers(1, 5)), draw(st.integers(1, 7))
    return Batch(
        tensors=torch.randn(3, *shape, generator=generator),
        mask=torch.rand(shape, generator=generator) < draw(st.sampled_from([0.7, 0.3, 1.0, 0.0])),
        filler=draw(st.sampled_from([math.nan, math.inf, -math.inf, 1e30])),
        extra_width=draw(st.integers(0, 3)),
    )


def assert_ignores_padding(function, batch):
    """`function(x, y, z, mask)` has the same value and gradients on the batch as on its spoiled copy."""

    def run(tensors, mask):
        tensors = tensors.clone().requires_grad_()
        result = function(*tensors, mask)
        if result.requires_grad:
            result.square().sum().backward()
        return result.detach(), torch.zeros_like(tensors) if tensors.grad is None else tensors.grad

    expected, expected_gradient = run(batch.tensors, batch.mask)
    result, gradient = run(batch.spoil(batch.tensors), batch.widen(batch.mask))
    if expected.ndim == 2:
        assert not expected[~batch.mask].any()
        expected = batch.widen(expected)
    torch.testing.assert_close(result, expected, equal_nan=not batch.mask.any())
    torch.testing.assert_close(gradient, batch.widen(expected_gradient))
    assert not expected_gradient[:, ~batch.mask].any()
