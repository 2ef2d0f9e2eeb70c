"""What the scheduler asks of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lit_rl.chat import ChatFormat
from lit_rl.keys import Key
from lit_rl.models.origin import ModelOrigin
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.ranks import Ranks
from lit_rl.types import Episode, Media, ModelInput, Sampling, StopReason


@dataclass(frozen=True)
class RunInfo:
    """What a sampler may need to know of the run that it serves.

    Attributes:
        origin: Where the policy came from.
        model: The policy that trains, which may have adapters and be sharded.
        device: Where it will run.
        dtype: The type that it computes in.
        tokenizer: Its tokenizer.
        max_tokens: The most tokens in an episode, if the settings bound them.
        folder: The Trainer's `default_root_dir`.
        ranks: This process's place among all.
        poll: To call while waiting. It may raise, to abandon the rollout.
        score: The trainer's log-probabilities of some episodes' actions at a temperature. All ranks call it together.
        picture_size: The width and height of the largest picture in the data, if it has any.
    """

    origin: ModelOrigin
    model: Any
    device: torch.device
    dtype: torch.dtype
    tokenizer: PreTrainedTokenizerBase
    max_tokens: int | None
    folder: Path
    ranks: Ranks
    poll: Callable[[], None]
    score: Callable[[Sequence[Episode], float], Tensor]
    picture_size: tuple[int, int] | None = None


@dataclass(frozen=True)
class Request:
    """A turn to sample. An episode has one request open at a time.

    Attributes:
        episode: Names the episode in all its turns. With the context's length, it keys the turn's random numbers.
        prompt: The episode's opening tokens, which its group shares.
        context: All tokens since.
        sampling: How to draw. Its `max_new_tokens` is this turn's.
        chat: Has the ids that may be drawn, those that end a turn, and the text in which to look for stop strings.
        group: Its prompt's place in the batch. A group's requests share a prefix, and so gain from sharing a cache.
        priority: Requests with a lower one are needed sooner, as the present rollout's are before the next one's.
        media: The pictures in the prompt and the context, with their places counted from the prompt's start.
    """

    episode: Key
    prompt: tuple[int, ...]
    context: tuple[int, ...]
    sampling: Sampling
    chat: ChatFormat
    group: int = 0
    priority: Key = ()
    media: tuple[Media, ...] = ()

    @property
    def prompt_input(self) -> ModelInput:
        return ModelInput(self.prompt, tuple(item for item in self.media if item.start < len(self.prompt)))

    @property
    def input(self) -> ModelInput:
        return ModelInput(self.prompt + self.context, self.media)


@dataclass(frozen=True)
class Completion:
    """A sampled turn, with the version of the weights that drew each token.

    Its numbers come before top-p and top-k, and are `None` where they are not known.
    """

    episode: Key
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...] | None
    entropies: tuple[float, ...] | None
    stop_reason: StopReason
    versions: tuple[int, ...]


@dataclass(frozen=True)
class Progress:
    """What a sampler has done since the last `poll`.

    Attributes:
        completions: The turns that have finished.
        tokens: How many tokens were drawn.
        running: How many turns are under way.
        passes: The forward passes that drew those tokens, summed over rows, or 0 if the sampler doesn't know. Without
            drafts it equals `tokens`.
    """

    completions: Sequence[Completion]
    tokens: int
    running: int
    passes: int = 0


class Sampler(ABC):
    """Draws turns. One object serves a whole run, in each of its processes.

    Attributes:
        lockstep: Whether environments must answer together, so that no clock decides what shares a batch. Otherwise
            each episode advances at its own pace.
    """

    lockstep = False

    def setup(self, run: RunInfo) -> None:  # noqa: B027
        """A `fit`, `validate`, `test` or `predict` begins."""

    @abstractmethod
    def update_weights(self, policy: PolicyCopy, version: int) -> None:
        """Draw from the policy as it is now. All ranks call this together, as `policy.refresh` may gather shards."""

    @abstractmethod
    def submit(self, request: Request) -> None:
        """Take a request, at any time."""

    @abstractmethod
    def poll(self) -> Progress:
        """Work, or wait, for a moment."""

    def forget(self, episode: Key) -> None:  # noqa: B027
        """The episode has had its last turn."""

    def release(self) -> None:  # noqa: B027
        """Drop all requests, and free the device's memory until the next `update_weights`."""

    def teardown(self) -> None:  # noqa: B027
        """The run has ended, perhaps by an error, and perhaps on this rank alone."""


class RemoteSampler(Sampler):
    """Samples on other devices than the trainer's. It keeps its weights, and may get new ones in mid-turn."""

    @abstractmethod
    def session(self) -> Self:
        """Return a view for another thread. It has its own requests, and draws from this sampler's latest weights."""
