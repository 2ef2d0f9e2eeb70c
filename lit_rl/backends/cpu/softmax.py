"""The head and the draw, with their passes over the logits in the kernels."""

import torch
from torch import Tensor

from lit_rl.backends.cpu import matmul
from lit_rl.backends.cpu.kernels import kernel, without_gaps
from lit_rl.backends.portable.head import Head, Pull
from lit_rl.backends.protocol import Drawing, Draws


class SmallHead(Head):
    chunk_logits = 2**20  # to stay in a cache


class KernelHead(SmallHead):
    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return matmul.product(left, right, torch.float32)

    def add_product_(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return matmul.add_product_(total, left, right)

    def _spread(self, logits: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        masses, entropies = logits.new_empty(2, len(logits), 1)
        kernel("softmax", "summarise")(masses, entropies, logits)
        return masses, entropies

    def _pull(self, logits: Tensor, columns: Tensor, pull: Pull) -> Tensor:
        slope = torch.zeros_like(pull.intercept) if pull.slope is None else pull.slope
        kernel("softmax", "pull")(logits, pull.normaliser, pull.intercept, slope)
        nearest = columns.clamp(0, logits.shape[1] - 1)
        return logits.scatter_add_(1, nearest, pull.on_target.where(nearest == columns, 0))


def draw(logits: Tensor, uniforms: Tensor, drawing: Drawing) -> Draws:
    assert (logits.dtype, uniforms.dtype, len(uniforms)) == (torch.float32, torch.float32, len(logits))
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    logprobs, entropies = logits.new_empty(2, len(logits))
    settings = float(drawing.temperature), min(drawing.words, logits.shape[1])
    kernel("softmax", "draw")(tokens, logprobs, entropies, without_gaps(logits), uniforms[:, None], *settings)
    return tokens, logprobs, entropies
