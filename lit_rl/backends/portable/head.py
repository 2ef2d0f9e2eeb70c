"""The language-model head, applied in chunks so that tokens × vocabulary never exists, in backward either."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lit_rl.backends.portable.gradients import gradient_of
from lit_rl.backends.protocol import Backend, LogitShape
from lit_rl.backends.tensors import product_dtype


def head_centre(weight: Tensor, shape: LogitShape, dtype: torch.dtype) -> Tensor | None:
    """Return a row to subtract from all the head's rows before a 16-bit product, which changes no probability.

    GPT-2's logits lie near −100, where bf16 has steps of 0.5. Centred, they lie near 0.
    """
    if dtype.itemsize > 2 or shape.softcap is not None:
        return None
    return weight[:: max(1, len(weight) // 1024)].mean(dim=0, dtype=torch.float32)


class Pull(NamedTuple):
    """A logit's gradient is `on_target · one-hot − p · (intercept + slope · log p)`. All are `[tokens, 1]`."""

    normaliser: Tensor
    on_target: Tensor
    intercept: Tensor
    slope: Tensor | None


@dataclass(frozen=True)
class Head:
    """Scores tokens, a slice of the vocabulary at a time. `columns`, `[tokens, 1]`, is each target's place in it."""

    backend: Backend
    shape: LogitShape
    temperature: float

    chunk_logits: ClassVar[int] = 2**26  # to launch few kernels

    def score(self, head: nn.Linear, hidden: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor | None]:
        hidden = hidden.to(product_dtype(head.weight))
        with torch.autocast(hidden.device.type, enabled=False):
            return _Chunked.apply(self, hidden, head.weight, head.bias, targets[:, None], entropy)

    def chunk_words(self, tokens: int) -> int:
        size = max(1, self.chunk_logits // max(1, tokens))
        return size - size % (1 << max(0, size.bit_length() - 2))  # products like a multiple of a large power of two

    def chunks(self, hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each slice of the vocabulary, its cast weights and their product. So each weight is cast only once."""
        size = self.chunk_words(len(hidden))
        centre = head_centre(weight, self.shape, hidden.dtype)
        for start in range(0, len(weight), size):
            words = slice(start, start + size)
            part = weight[words]
            cast = part.to(hidden) if centre is None else torch.sub(part, centre, out=hidden.new_empty(part.shape))
            yield words, cast, self.product(hidden, cast.T)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def add_product_(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)

    def summarise(self, product: Tensor, bias: Tensor | None, columns: Tensor, entropy: bool) -> Tensor:
        """Stack the target's logit if it lies in the slice, the slice's log-sum-exp, and the entropy within it."""
        logits = self._logits(product, bias)
        nearest = columns.clamp(0, logits.shape[1] - 1)
        chosen = logits.gather(1, nearest).where(nearest == columns, 0)
        return torch.stack([chosen, *self._spread(logits, entropy)])

    def gradient(self, product: Tensor, bias: Tensor | None, columns: Tensor, pull: Pull, dtype: torch.dtype) -> Tensor:
        logits, softcap = self._logits(product, bias), self.shape.softcap
        flattening = None if softcap is None else 1 - (logits * (self.temperature / softcap)) ** 2
        d_logits = self._pull(logits, columns, pull)
        return (d_logits if flattening is None else d_logits.mul_(flattening)).to(dtype)

    def _logits(self, product: Tensor, bias: Tensor | None) -> Tensor:
        return self.shape.apply(product.float() if bias is None else product.float() + bias, self.temperature)

    def _spread(self, logits: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        peak = logits.amax(dim=1, keepdim=True)
        logits = logits - peak
        odds = logits.exp()
        total = odds.sum(dim=1, keepdim=True)
        mean = odds.mul_(logits).sum(dim=1, keepdim=True) / total if entropy else 0
        return peak + total.log(), total.log() - mean

    def _pull(self, logits: Tensor, columns: Tensor, pull: Pull) -> Tensor:
        log_p = logits - pull.normaliser
        factor = pull.intercept if pull.slope is None else torch.addcmul(pull.intercept, log_p, pull.slope)
        targeted = torch.arange(logits.shape[1], device=logits.device) == columns
        return pull.on_target.where(targeted, 0).sub_(log_p.exp_().mul_(factor))


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        # The summaries take one piece of memory. Kept as they come, they would splinter a CPU's heap.
        count = -(-len(weight) // head.chunk_words(len(hidden)))
        chosen, masses, entropies = summaries = hidden.new_empty(3, count, len(hidden), 1, dtype=torch.float32)
        for place, (words, _, product) in enumerate(head.chunks(hidden, weight)):
            summaries[:, place] = head.summarise(product, _of(bias, words), targets - words.start, with_entropy)
        normaliser, entropy = masses.logsumexp(dim=0), None
        if with_entropy:
            log_shares = masses - normaliser
            entropy = (log_shares.exp() * (entropies - log_shares)).sum(dim=0)[:, 0]
        ctx.save_for_backward(hidden, bias, targets, normaliser, entropy)
        ctx.head, ctx.weight = head, weight
        ctx.set_materialize_grads(False)
        return (chosen.sum(dim=0) - normaliser)[:, 0], entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        hidden, bias, targets, normaliser, entropy = ctx.saved_tensors
        head = ctx.head
        factor = head.shape.scale / head.temperature
        d_logprobs, d_entropy = (None if grad is None else grad[:, None] * factor for grad in grads)
        d_logprobs = torch.zeros_like(normaliser) if d_logprobs is None else d_logprobs
        # d logprob / d logit = one-hot − p, and d entropy / d logit = −p · (log p + entropy)
        intercept = d_logprobs + (0 if d_entropy is None else d_entropy * entropy[:, None])
        pull = Pull(normaliser, d_logprobs, intercept, d_entropy)
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[3] else None
        with gradient_of(ctx.weight, head.backend) as (total, d_weight):
            for words, cast, product in head.chunks(hidden, ctx.weight):
                d_logits = head.gradient(product, _of(bias, words), targets - words.start, pull, hidden.dtype)
                head.add_product_(d_hidden, d_logits, cast)
                if total is not None:
                    head.add_product_(total[words], d_logits.T, hidden)
                if d_bias is not None:
                    d_bias[words] = d_logits.sum(dim=0)
        return None, d_hidden.to(hidden.dtype), d_weight, d_bias, None, None


def _of(bias: Tensor | None, words: slice) -> Tensor | None:
    return None if bias is None else bias.detach()[words]
