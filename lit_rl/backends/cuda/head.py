"""The chunked head, with all that follows each product fused into one pass over its logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_rl.backends.cuda.compiler import Compiler
from lit_rl.backends.portable.head import Head, Pull


@dataclass(frozen=True)
class CompiledHead(Head):
    compiler: Compiler

    def summarise(self, product: Tensor, bias: Tensor | None, columns: Tensor, entropy: bool) -> Tensor:
        return self.compiler(Head.summarise, self, product, bias, columns, entropy)

    def gradient(self, product: Tensor, bias: Tensor | None, columns: Tensor, pull: Pull, dtype: torch.dtype) -> Tensor:
        return self.compiler(Head.gradient, self, product, bias, columns, pull, dtype)
