"""Exact drafts: a row's next few tokens are guessed from n-grams, and one pass checks them all.

A draw depends only on the text before it and on its position's random number. So where a guess equals the draw before
it, the draw after it is the one that plain decoding would make. All of this runs on the device, and waits for nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lit_rl.backends.protocol import Draws
from lit_rl.backends.tensors import expert_weights, to_device
from lit_rl.keys import generator
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.routers import experts_per_token
from lit_rl.models.scorer import blocks_of
from lit_rl.samplers.decoders import uniforms_for
from lit_rl.samplers.turn import Turn

USUAL_DRAFT_TOKENS = 3
MOST_SLOWDOWN = 1.25  # of a pass, since on reasoning three drafts give about 1.4 tokens a pass
LOGIT_TRAFFIC = 12  # bytes that the head and the draw move for each logit
FP32_SLOWDOWN = 8  # of a GPU's products against 16 bits, for each byte of weights

LONGEST = 4  # n-gram
MOST_ENTRIES = 2**23
TOKEN_BITS, CHECK_BITS = 20, 16

Step = Callable[[Tensor, Tensor, Tensor], Draws]  # takes tokens, their positions and their random numbers


@dataclass(frozen=True)
class PassCost:
    """A decoding pass's time, as the bytes that the device could read in it."""

    dense_bytes: int  # the weights that every token goes through
    token_bytes: int  # one token's keys and values
    words: int  # the size of the vocabulary
    ridge_tokens: float  # how many tokens' products take as long as reading their weights
    expert_bytes: int = 0  # a mixture's experts
    expert_share: float = 0  # the share of those that one token goes through

    @classmethod
    def of(cls, policy: PolicyCopy, token_bytes: int) -> Self:
        model, head = policy.model, policy.model.get_output_embeddings().weight
        weight_bytes = head.nbytes + sum(weight.nbytes for block in blocks_of(model) for weight in block.parameters())
        experts = list(expert_weights(model).values())
        expert_bytes = sum(weight.nbytes for weight in experts)
        share = (experts_per_token(model.config) or 1) / len(experts[0]) if experts else 0
        ridge_tokens = policy.backend.ridge_tokens / (1 if head.itemsize == 2 else FP32_SLOWDOWN)
        return cls(weight_bytes - expert_bytes, token_bytes, len(head), ridge_tokens, expert_bytes, share)

    def drafts_pay(self, rows: int, width: int, turns: int, cached_tokens: int) -> bool:
        """Say whether drafts pay in a batch of so many `rows`, of which the `turns` are not idle."""

        def cost(width: int) -> float:
            reading = self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** (turns * width))
            products = (self.dense_bytes + self.expert_bytes * self.expert_share) * rows * width / self.ridge_tokens
            return max(reading, products) + rows * width * self.words * LOGIT_TRAFFIC + cached_tokens * self.token_bytes

        return cost(width) <= MOST_SLOWDOWN * cost(1)


class NGrams:
    """A hash table of the token that last followed each n-gram in a group's episodes. A collision only costs a guess.

    An entry's bits are a time, a check on its key, and the token. The greatest entry wins, so no race decides anything.
    """

    def __init__(self, tokens: int, device: torch.device) -> None:
        entries = min(MOST_ENTRIES, 4 * LONGEST * max(1024, tokens))
        self._table = torch.zeros(entries + 1, dtype=torch.long, device=device)  # an odd size mixes keys better
        self._factors = to_device(generator(()).integers(2**39, size=1 + LONGEST), device)
        self._lengths = torch.arange(1, 1 + LONGEST, device=device)
        self._time = 0

    def learn(self, groups: Tensor, text: Tensor, valid: Tensor | None = None) -> None:
        """Note each token of `[rows, tokens]` but the first `LONGEST`, or those of them that are `valid`."""
        self._time += 1
        slots, checks = self._keys(groups[:, None], text[:, :-1].unfold(1, LONGEST, 1))
        entries = ((checks + (self._time << CHECK_BITS)) << TOKEN_BITS) | text[:, LONGEST:, None]
        entries = entries if valid is None else entries * valid[..., None]
        self._table.scatter_reduce_(0, slots.flatten(), entries.flatten(), "amax")

    def extend(self, groups: Tensor, text: Tensor, count: int) -> Tensor:
        """Add so many guesses to each row, each from the longest n-gram that is known."""
        for _ in range(count):
            slots, checks = self._keys(groups, text[:, -LONGEST:])
            entries = self._table[slots]
            known = (entries >> TOKEN_BITS) % (1 << CHECK_BITS) == checks
            best = entries.gather(1, (known * self._lengths).argmax(dim=1, keepdim=True))
            text = torch.cat([text, best % (1 << TOKEN_BITS)], dim=1)
        return text

    def _keys(self, groups: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slot and the check of each n-gram that ends a window, from the shortest."""
        keys = ((1 + windows.flip(-1)) * self._factors[1:]).cumsum(dim=-1) + groups[..., None] * self._factors[0]
        return keys % len(self._table), keys // len(self._table) % (1 << CHECK_BITS)


class Drafter:
    """Decodes with guesses from the texts of a row's group, its own among them."""

    def __init__(self, width: int, tokens: int, device: torch.device) -> None:
        self._width = width
        self._device = device
        self._ngrams = NGrams(tokens, device)

    def read(self, turns: Sequence[Turn], texts: Sequence[Sequence[int]]) -> None:
        """Learn from tokens that it didn't draw itself. Each text's first `LONGEST` are only context."""
        longest = max(map(len, texts))
        text = to_device([[*each, *[-1] * (longest - len(each))] for each in texts], self._device)
        groups = to_device([turn.request.group for turn in turns], self._device)
        self._ngrams.learn(groups, text, text[:, LONGEST:] >= 0)

    def decode(self, turns: Sequence[Turn], starts: Tensor, passes: int, step: Step) -> tuple[list[int], int]:
        """`starts` has the position of each row's last token. Give each turn's new tokens, and the passes they took."""
        idle = len(starts) - len(turns)
        offsets = torch.arange(self._width, device=self._device)
        groups = to_device([turn.request.group for turn in turns] + [-1] * idle, self._device)
        recent = to_device([turn.last(LONGEST) for turn in turns] + [[0] * LONGEST] * idle, self._device)
        uniforms = uniforms_for(turns, passes * self._width, len(starts), self._device).T
        window = torch.arange(LONGEST, device=self._device)
        ahead = offsets.expand(len(starts), -1)
        results = []
        for _ in range(passes):
            fed = self._ngrams.extend(groups, recent, self._width - 1)[:, -self._width :]
            draws = step(fed.flatten(), (starts[:, None] + ahead).flatten(), uniforms.gather(1, ahead).flatten())
            drawn, logprobs, entropies = (each.view(fed.shape) for each in draws)
            count = 1 + (fed[:, 1:] == drawn[:, :-1]).cumprod(dim=1).sum(dim=1, keepdim=True)
            text, valid = torch.cat([recent, drawn], dim=1), offsets < count
            self._ngrams.learn(groups, text, valid)
            recent, ahead = text.gather(1, count + window), ahead + count
            results.append((valid, drawn, logprobs, entropies))
        return self._hand_out(turns, results)

    def _hand_out(self, turns: Sequence[Turn], results: list[Any]) -> tuple[list[int], int]:
        columns = (torch.cat(column, dim=1)[: len(turns)].tolist() for column in zip(*results, strict=True))
        counts, passes = [], 0
        for turn, valid, *draws in zip(turns, *columns, strict=True):
            counts.append(turn.extend(*(list(compress(each, valid)) for each in draws)))
            passes += 1 + int(np.flatnonzero(valid)[counts[-1] - 1]) // self._width
        return counts, passes
