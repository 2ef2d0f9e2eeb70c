"""A completion in the making."""

from collections.abc import Sequence, Set
from functools import cached_property
from math import isnan

import numpy as np

from lit_rl.backends.protocol import Drawing
from lit_rl.errors import require
from lit_rl.keys import generator
from lit_rl.samplers.protocol import Completion, Request
from lit_rl.types import ModelInput, StopReason


def drawing_of(request: Request) -> Drawing:
    sampling = request.sampling
    return Drawing(request.chat.vocabulary_size, sampling.temperature, sampling.top_p, sampling.top_k)


class Turn:
    """The tokens that have been drawn for a request so far."""

    def __init__(self, request: Request, stop_tokens: Set[int]) -> None:
        self.request = request
        self.drawing = drawing_of(request)
        self.tokens: list[int] = []
        self.stop_reason: StopReason | None = None
        self.stop_tokens = stop_tokens
        self._logprobs: list[float] = []
        self._entropies: list[float] = []
        self._versions: list[int] = []

    @property
    def room(self) -> int:
        return self.request.sampling.max_new_tokens - len(self.tokens)

    @property
    def text(self) -> tuple[int, ...]:
        """The episode's tokens so far."""
        return (*self.request.prompt, *self.request.context, *self.tokens)

    @property
    def input(self) -> ModelInput:
        return ModelInput(self.text, self.request.media)

    def last(self, count: int) -> list[int]:
        """Return the last few tokens of `text`, after zeros if it is shorter."""
        request = self.request
        return [*[0] * count, *request.prompt[-count:], *request.context[-count:], *self.tokens[-count:]][-count:]

    def uniforms(self, count: int) -> np.ndarray:
        """Return the random numbers of the next tokens, or of as many as the turn has room for."""
        return self._uniforms[len(self.tokens) :][:count]

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float], entropies: Sequence[float]) -> int:
        """Take draws until one ends the turn, and say how many that were."""
        count = min(len(tokens), self.room)
        for place in range(count):
            self.tokens.append(tokens[place])
            if reason := self._stop():
                self.stop_reason, count = reason, place + 1
                break
        require(
            not isnan(sum(logprobs[:count])),
            "The policy's logits are not finite, so it can't be sampled. If training caused this, lower lr; "
            "under 16-mixed precision, use bf16-mixed or 32-true.",
        )
        self._logprobs += logprobs[:count]
        self._entropies += entropies[:count]
        if self.stop_reason is None and not self.room:
            self.stop_reason = StopReason.LENGTH
        return count

    def note_version(self, version: int) -> None:
        """Record the weights that have drawn the tokens since the last such call."""
        self._versions += [version] * (len(self.tokens) - len(self._versions))

    def completion(self, version: int) -> Completion:
        assert self.stop_reason is not None
        self.note_version(version)
        numbers = tuple(self._logprobs), tuple(self._entropies) or None
        return Completion(self.request.episode, tuple(self.tokens), *numbers, self.stop_reason, tuple(self._versions))

    @cached_property
    def _uniforms(self) -> np.ndarray:
        key = (*self.request.episode, len(self.request.context))
        return generator(key).random(self.request.sampling.max_new_tokens, np.float32)

    def _stop(self) -> StopReason | None:
        if self.tokens[-1] in self.stop_tokens:
            return StopReason.STOP_TOKEN
        if self.request.sampling.stop:
            stops = self.request.sampling.stop_strings
            # A token is at least a byte. The spare one takes the leading space that some tokenizers strip.
            reach = max(len(stop.encode()) for stop in stops) + 1
            tail = self.request.chat.decode(self.tokens[-reach:], keep_special=True)
            if any(stop in tail for stop in stops):
                return StopReason.STOP_STRING
        return None
