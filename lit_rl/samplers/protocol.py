"""What the episode loop asks of a sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from lit_rl.chat import ChatFormat
from lit_rl.keys import Key
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.types import Sampling, StopReason


@dataclass(frozen=True)
class Request:
    """A turn to sample. An episode has one request open at a time.

    Attributes:
        episode: Names the episode in all its turns. With the context's length, it keys the turn's random numbers.
        prompt: The episode's opening tokens, which its group shares.
        context: All tokens since.
        sampling: How to draw. Its `max_new_tokens` is this turn's.
        chat: Has the tokens that end a turn, and the text in which to look for stop strings.
    """

    episode: Key
    prompt: tuple[int, ...]
    context: tuple[int, ...]
    sampling: Sampling
    chat: ChatFormat


@dataclass(frozen=True)
class Completion:
    """A sampled turn, with the `version` of the weights that drew it. Its numbers come before top-p and top-k."""

    episode: Key
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    entropies: tuple[float, ...] | None
    stop_reason: StopReason
    version: int


@dataclass(frozen=True)
class Progress:
    """The turns that have finished since the last `poll`, the tokens drawn meanwhile, and the turns under way."""

    completions: Sequence[Completion]
    tokens: int
    running: int


class Sampler(Protocol):
    """Draws turns. One object serves a whole run, in each of its processes.

    Attributes:
        lockstep: Whether environments must answer together, so that no clock decides what shares a batch. Otherwise
            each episode advances at its own pace.
    """

    lockstep: bool = False

    def update_weights(self, policy: PolicyCopy, version: int) -> None:
        """Draw from the policy as it is now. All ranks call this together, as `policy.refresh` may gather shards."""

    def submit(self, request: Request) -> None:
        """Take a request, at any time."""

    def poll(self) -> Progress:
        """Work, or wait, for a moment."""

    def forget(self, episode: Key) -> None:
        """The episode has had its last turn."""

    def release(self) -> None:
        """Drop all requests, and free the device's memory until the next `update_weights`."""
