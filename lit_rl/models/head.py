"""The language-model head, applied in chunks so that tokens × vocabulary never exists, in backward either."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_rl.models.gradients import adds_in_place, start_gradients
from lit_rl.models.matmul import add_product_, product
from lit_rl.models.softmax import pull_, summarise_

CHUNK_LOGITS = {"cpu": 2**20, "accelerator": 2**26}  # to stay in a cache, and to launch few kernels


@dataclass(frozen=True)
class LogitShape:
    """What a model does to its head's output: `softcap · tanh(scale · x / softcap)`, or just the scaling."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> "LogitShape":
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def apply_(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        factor = self.scale
        if self.softcap is not None:
            logits, factor = logits.mul_(self.scale / self.softcap).tanh_(), self.softcap
        return logits if factor == temperature else logits.mul_(factor / temperature)


def score_tokens(
    model: Any, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """The log-probability of each of `targets` after its row of `hidden`, and on request the entropy there."""
    head, device = model.get_output_embeddings(), hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    with torch.autocast(device, enabled=False):
        return _ChunkedHead.apply(
            hidden.to(dtype), head.weight, head.bias, targets, LogitShape.of(model), temperature, with_entropy
        )


def head_centre(weight: Tensor, shape: LogitShape, dtype: torch.dtype) -> Tensor | None:
    """A row to subtract from all the head's rows before a 16-bit product, which changes no probability.

    GPT-2's logits lie near −100, where bf16 has steps of 0.5. Centred, they lie near 0.
    """
    if dtype == torch.float32 or shape.softcap is not None:
        return None
    return weight[:: max(1, len(weight) // 1024)].mean(dim=0, dtype=torch.float32)


def _chunk_size(hidden: Tensor) -> int:
    size = max(1, CHUNK_LOGITS["cpu" if hidden.is_cpu else "accelerator"] // max(1, len(hidden)))
    return size - size % (1 << max(0, size.bit_length() - 2))  # matrix products like a multiple of a large power of two


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, shape: LogitShape, temperature: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Slices of the vocabulary, with their cast weights and logits. Each weight is so cast, and updated, only once."""
    size, centre = _chunk_size(hidden), head_centre(weight, shape, hidden.dtype)
    for start in range(0, len(weight), size):
        words = slice(start, min(start + size, len(weight)))
        cast = (weight[words] if centre is None else weight[words] - centre).to(hidden.dtype)
        logits = product(hidden, cast.T, torch.float32)
        yield words, cast, shape.apply_(logits if bias is None else logits.add_(bias[words]), temperature)


def _locate(targets: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in a chunk, and whether it lies there at all."""
    nearest = targets.clamp(words.start, words.stop - 1)
    return (nearest - words.start)[:, None], (nearest == targets)[:, None]


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shape: LogitShape,
        temperature: float,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        chosen = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        # Each chunk's log-sum-exp, and the entropy within it. Made as they come, they would splinter a CPU's heap.
        masses, entropies = chosen.new_zeros(2, -(-len(weight) // _chunk_size(hidden)), len(hidden), 1)
        for place, (words, _, logits) in enumerate(_chunks(hidden, weight, bias, shape, temperature)):
            columns, inside = _locate(targets, words)
            chosen += logits.gather(1, columns).where(inside, 0)
            summarise_(logits, masses[place], entropies[place], with_entropy)
        normaliser, entropy = masses.logsumexp(dim=0), None
        if with_entropy:
            log_shares = masses - normaliser
            entropy = (log_shares.exp() * (entropies - log_shares)).sum(dim=0)[:, 0]
        ctx.save_for_backward(hidden, bias, targets, normaliser, entropy)
        ctx.weight, ctx.shape, ctx.temperature = weight, shape, temperature
        ctx.set_materialize_grads(False)
        return (chosen - normaliser)[:, 0], entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, bias, targets, normaliser, entropy = ctx.saved_tensors
        weight, shape, temperature = ctx.weight, ctx.shape, ctx.temperature
        d_logprobs, d_entropy = (None if grad is None else grad[:, None] * shape.scale / temperature for grad in grads)
        d_logprobs = torch.zeros_like(normaliser) if d_logprobs is None else d_logprobs
        # d logprob / d logit = one-hot − p, and d entropy / d logit = −p · (log p + entropy)
        intercept = d_logprobs if d_entropy is None else d_logprobs + d_entropy * entropy[:, None]
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        if apart := weight.requires_grad and not adds_in_place(weight):
            d_weight = torch.zeros_like(weight)
        else:
            start_gradients([weight])
            d_weight = weight.grad
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, cast, logits in _chunks(hidden, weight, bias, shape, temperature):
            slope = None if shape.softcap is None else 1 - (logits * (temperature / shape.softcap)) ** 2
            columns, inside = _locate(targets, words)
            d_logits = pull_(logits, normaliser, intercept, d_entropy)
            d_logits.scatter_add_(1, columns, d_logprobs.where(inside, 0))
            d_logits = (d_logits if slope is None else d_logits.mul_(slope)).to(hidden.dtype)
            add_product_(d_hidden, d_logits, cast)
            if weight.requires_grad:
                add_product_(d_weight[words], d_logits.T, hidden)
            if d_bias is not None:
                d_bias[words] = d_logits.sum(dim=0)
        return d_hidden.to(hidden.dtype), d_weight if apart else None, d_bias, None, None, None, None
