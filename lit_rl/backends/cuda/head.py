"""The chunked head, with all that follows each product fused into one pass over its logits."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lit_rl.backends.cuda.compiler import Compiler
from lit_rl.backends.portable.head import Head, Pull


@dataclass(frozen=True)
class CompiledHead(Head):
    compiler: Compiler

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return _precise_product(left, right)

    def summarise(self, product: Tensor, bias: Tensor | None, columns: Tensor, entropy: bool) -> Tensor:
        return self.compiler(Head.summarise, self, product, bias, columns, entropy)

    def gradient(self, product: Tensor, bias: Tensor | None, columns: Tensor, pull: Pull, dtype: torch.dtype) -> Tensor:
        return self.compiler(Head.gradient, self, product, bias, columns, pull, dtype)


def precise_logits(head: nn.Linear, hidden: Tensor) -> Tensor:
    """Stand in for the head's forward, so that sampling draws from the logits that `CompiledHead` scores."""
    logits = _precise_product(hidden.flatten(0, -2), head.weight.T).unflatten(0, hidden.shape[:-1])
    return logits if head.bias is None else logits + head.bias


def _precise_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply into fp32, in which tensor cores sum anyway. In bf16, a logit of 20 would move by up to 0.06."""
    if left.is_cuda and left.itemsize == 2:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()
