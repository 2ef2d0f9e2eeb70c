"""What a back end provides, and the types that it shares with the models and the samplers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.backends.tree import PrefixTree
from lit_rl.types import Media, ModelInput

Tokens = tuple[int, ...]
Forwards = dict[nn.Module, Callable[..., Any]]  # what stands in for some modules' `forward`
Draws = tuple[Tensor, Tensor, Tensor]  # each row's token, its log-probability, and the entropy


@dataclass(frozen=True)
class Layer:
    """One attention layer's settings. Compiled blocks share their code, so there its `index` is `None`.

    `sinks` has a score for each query head, which joins the softmax as a key without a value would. A `one_way`
    layer lets no token look ahead, even where the layout lets a picture's tokens do so.
    """

    index: int | None
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    one_way: bool = False

    @property
    def ordinary(self) -> bool:
        """Whether the layer has the plain softmax, which fused kernels take."""
        return self.softcap is None and self.sinks is None

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap

    def drain(self, outputs: Tensor, masses: Tensor) -> Tensor:
        """Take the sinks' share from `[..., heads, dim]` outputs, given their scores' log-sum-exps as `masses`."""
        return outputs if self.sinks is None else (outputs * (masses - self.sinks[:, None]).sigmoid()).to(outputs.dtype)


class AttentionCall(NamedTuple):
    """What a layer hands to attention for one token, which shows the shapes and types that it needs.

    `owner` is the index of the layer that made the keys and values: its own, or an earlier one's.
    """

    layer: Layer
    query: Tensor
    key: Tensor
    value: Tensor
    owner: int | None

    @property
    def owns(self) -> bool:
        return self.owner == self.layer.index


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

    def apply(self, logits: Tensor, temperature: float = 1.0) -> Tensor:
        factor = self.scale
        if self.softcap is not None:
            logits, factor = torch.tanh(logits * (self.scale / self.softcap)), self.softcap
        return logits if factor == temperature else logits * (factor / temperature)


@dataclass(frozen=True)
class Drawing:
    """What all rows of a draw share. Only ids below `words` are drawn, and top-k and top-p choose among those."""

    words: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1


class Layout(Protocol):
    """The tokens of one forward pass, `[rows, tokens]`, and who may see whom."""

    ids: Tensor
    positions: Tensor

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Take `[rows, heads, tokens, dim]` each, and give `[rows, tokens, heads, dim]`."""


class Stretch(NamedTuple):
    """Some neighbouring tokens of an input, and where they lie in a pass."""

    input: ModelInput
    first: int  # the place of the first of them in the input
    places: np.ndarray  # the place of each among the pass's tokens, which are counted row after row


@dataclass(eq=False)
class Branch:
    """Tokens in a key-value cache: a prompt, which episodes share, or what follows it in one of them."""

    room: int  # the most tokens that it can hold
    prompt: "Branch | None" = None  # the branch that it continues, unless it is a prompt
    tokens: Tokens = ()  # what it holds, or will after a prefill
    known: int = 0  # how many of those have their keys and values in the cache
    media: tuple[Media, ...] = ()  # the pictures among its tokens
    runs: Sequence[range] = ()  # the places of those of its tokens that see each other both ways
    shift: int = 0  # how far M-RoPE moves the positions of the tokens that it decodes

    @property
    def input(self) -> ModelInput:
        return ModelInput(self.tokens, self.media)

    @property
    def start(self) -> int:
        """The position of the branch's first token."""
        return 0 if self.prompt is None else self.prompt.room

    def stretch(self, first: int, places: np.ndarray) -> Stretch:
        """Say that its tokens from the `first` on lie at these places of a pass."""
        return Stretch(self.prompt.input + self.input if self.prompt else self.input, self.start + first, places)


class Prefill(NamedTuple):
    """A pass that stores keys and values, and whose tokens it has."""

    layout: Layout
    stretches: list[Stretch]


class Cache(Protocol):
    """Keys and values for decoding. Each prompt is stored once, however many rows continue it.

    Attributes:
        paged: Whether a branch can gain room as it grows. Otherwise it must reserve its whole turn at the start.
    """

    paged: bool

    @property
    def size(self) -> int:
        """How many tokens' worth of memory the reserved branches take together."""

    def reserve(self, branch: Branch) -> None:
        """Count a new or changed branch at its present `room`. Until `hold`, this can be undone at no loss."""

    def drop(self, branch: Branch) -> None:
        """Forget a branch."""

    def hold(self) -> None:
        """Give the branches the memory that they have reserved."""

    def prefill(self, branches: Sequence[Branch]) -> Iterator[Prefill]:
        """Yield the passes that store the branches' tokens beyond those `known`. Prompts come first."""

    def arrange(self, branches: Sequence[Branch], rows: int) -> tuple[list[Branch], Tensor]:
        """Put the branches in rows, with idle ones at the end. Give their order, and the `index` for `step`."""

    def step(self, ids: Tensor, positions: Tensor, index: Tensor) -> Layout:
        """Return the pass that feeds each row one token. `Pages` also take several a row, one row after another."""


class Pages(Cache, Protocol):
    """A `Cache` whose passes are one row, which holds the branches' tokens in order and then perhaps padding."""

    prefill_tokens: int

    def prefill(self, branches: Sequence[Branch], most: int | None = None) -> Iterator[Prefill]:
        """Yield passes of up to `prefill_tokens`, which store no more than `most` tokens of each branch.

        No pass splits one of a branch's `runs`, so a longer run has a longer pass. Only `Pages` heed them.
        """


class Backend(Protocol):
    """The operations that differ by hardware. `Portable` does each in plain torch, and the others build on it.

    A fast path is a named part that departs from `Portable`. It is compared with it at start-up, and can be turned off.

    Attributes:
        scoring_paths: The fast paths of scoring and training. One may need those before it.
        decoding_paths: The fast paths of sampling.
        off: The reason for each fast path that is off.
        micro_batch_tokens: The most tokens in a forward pass. It starts as the default where `memory` is unknown.
        steps_between_reads: How far decoding runs before the host looks for finished rows.
        row_counts: The only batch sizes of a decoding step, if shapes are fixed.
        ridge_tokens: How many tokens' products in 16 bits take as long as reading the weights does. It is 0 where
            products are so slow that drafts never pay.
    """

    name: str
    device: torch.device
    scoring_paths: tuple[str, ...]
    decoding_paths: tuple[str, ...]
    off: dict[str, str]
    micro_batch_tokens: int
    steps_between_reads: int
    row_counts: tuple[int, ...]
    ridge_tokens: int

    def turn_off(self, path: str, reason: str) -> None:
        """Give a fast path up, with a warning."""

    def running(self) -> AbstractContextManager:
        """Apply the process-wide settings that a step needs, for as long as the step lasts."""

    def synchronize(self) -> None:
        """Wait for the device."""

    def memory(self) -> int | None:
        """Return the bytes that this process can still take, if the device has memory of its own."""

    def peak_memory(self) -> int | None:
        """Return the most bytes that this process has held, if known."""

    def empty(self, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate a large tensor that lasts one phase of a step."""

    def end_phase(self) -> None:
        """Let the next phase of the step use the memory that this one has freed."""

    def close(self) -> None:
        """Give all spare memory back to the system."""

    @property
    def length_unit(self) -> int:
        """A packed row should be padded to a multiple of this."""

    def tree(self, tree: PrefixTree) -> Layout:
        """Return the layout for attention over a packed row."""

    def stand_ins(self, model: Any, blocks: Sequence[nn.Module], autocast: torch.dtype | None) -> Forwards:
        """Return faster forwards for a pass over a `tree`."""

    def score(
        self, head: nn.Linear, shape: LogitShape, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the log-probability of each target after its row of `hidden`, and on request the entropy there."""

    def cache(self, calls: Sequence[AttentionCall], tokens: int) -> Cache:
        """Make a cache for the layers in `calls`, whose `size` will be at most `tokens`."""

    def pages(self, calls: Sequence[AttentionCall], tokens: int, dtype: torch.dtype | None = None) -> Pages:
        """Make a cache as `cache` does, but always a paged one. It may round keys and values to another `dtype`."""

    def decoding_stand_ins(self, model: Any, blocks: Sequence[nn.Module], may_copy: bool) -> Forwards:
        """Return faster forwards for a frozen model, until its weights change. Only `blocks` get a cache's layouts."""

    def draw(self, logits: Tensor, shape: LogitShape, uniforms: Tensor, drawing: Drawing) -> Draws:
        """Draw a token for each row by inverse CDF. Log-probabilities and entropies come before top-k and top-p."""

    def replayed(self, step: Callable[..., Draws]) -> Callable[..., Draws]:
        """Make a decoding step cheaper to call. It must read nothing that changes but its arguments and the cache."""
