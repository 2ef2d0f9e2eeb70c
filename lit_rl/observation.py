"""What the policy sees: a batch of prompts, and the tokens that have followed them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import FrozenInstanceError
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from lit_rl.chat import ChatFormat
from lit_rl.chat.schemas import read_schemas
from lit_rl.errors import require
from lit_rl.types import ModelInput, Prompt, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Observation"]

Tokens = tuple[int, ...]


class Immutable:
    """Stands in for a frozen dataclass, which Lightning refuses as a batch under `bf16-true` and `64-true`."""

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise FrozenInstanceError(f"A {type(self).__name__} is immutable, so {name!r} can't be set.")

    def __delattr__(self, name: str) -> NoReturn:
        raise FrozenInstanceError(f"A {type(self).__name__} is immutable, so {name!r} can't be deleted.")


class Observation(Immutable):
    """An immutable batch of prompts, each followed by its context: the tokens that came after it.

    Every tensor is `[batch, width]`, left-padded, on the CPU, and made afresh when it is asked for. Masks are boolean
    and come from lengths, so the pad token may occur in the text.

    `prompt_ids`, `prompt_mask` and `prompt_text` are the prompts, and `context_ids`, `context_mask` and `context_text`
    are what followed, which for an encoder-decoder policy begins with the decoder's start token. `input_ids` and
    `attention_mask` join the two. `prompts`, `references` and `metadata` come from the rows.

    Attributes:
        samples: The rows of data.
        chat: Turns text into tokens and back.
        action_history: For each row, the tokens that each `update` appended.
        decoder_start_token_id: For an encoder-decoder policy, the token that every context starts with.
        hints: For each row, the tokens that its episodes' first turn is given to start with.
    """

    samples: tuple[Sample, ...]
    chat: ChatFormat
    action_history: tuple[tuple[Tokens, ...], ...]
    decoder_start_token_id: int | None
    hints: tuple[Tokens, ...]
    _prompts: tuple[ModelInput, ...]
    _contexts: tuple[Tokens, ...]

    def __init__(
        self,
        samples: Sequence[Sample],
        chat: ChatFormat,
        prompts: Sequence[ModelInput | Sequence[int]],
        decoder_start_token_id: int | None = None,
        contexts: Sequence[Sequence[int]] | None = None,
        action_history: Sequence[Sequence[Tokens]] | None = None,
        hints: Sequence[Tokens] | None = None,
    ) -> None:
        empty = [()] * len(samples)
        vars(self).update(
            samples=tuple(samples),
            chat=chat,
            action_history=tuple(map(tuple, action_history or empty)),
            decoder_start_token_id=decoder_start_token_id,
            hints=tuple(hints or empty),
            _prompts=tuple(each if isinstance(each, ModelInput) else ModelInput(tuple(each)) for each in prompts),
            _contexts=tuple(map(tuple, contexts or empty)),
        )

    @classmethod
    def from_samples(
        cls,
        samples: Sequence[Sample],
        tokenizer: PreTrainedTokenizerBase | ChatFormat,
        decoder_start_token_id: int | None = None,
    ) -> Observation:
        """Tokenise the samples' prompts. The tokenizer is left as it was.

        Args:
            samples: The rows of data.
            tokenizer: A tokenizer, or a `ChatFormat`, which adds template arguments and a limit on length.
            decoder_start_token_id: For an encoder-decoder policy, the token that every context starts with.
        """
        chat = tokenizer if isinstance(tokenizer, ChatFormat) else ChatFormat(tokenizer)
        return cls(samples, chat, [encode_sample(sample, chat) for sample in samples], decoder_start_token_id)

    def update(self, tokens: Tensor | Sequence[int] | Sequence[Sequence[int]]) -> Observation:
        """Return a new observation, with an action appended to each row's context.

        Args:
            tokens: One token a row, or several. Rows may get different numbers, and a finished row none.
        """
        rows: Sequence[Any] = tokens.tolist() if isinstance(tokens, Tensor) else tokens
        require(len(rows) == len(self), f"update needs tokens for each of {len(self)} rows, and got {len(rows)}.")
        actions = [tuple(torch.as_tensor(row, dtype=torch.long, device="cpu").view(-1).tolist()) for row in rows]
        contexts = [old + new for old, new in zip(self._contexts, actions, strict=True)]
        history = [(*old, new) if new else old for old, new in zip(self.action_history, actions, strict=True)]
        start = self.decoder_start_token_id
        return Observation(self.samples, self.chat, self._prompts, start, contexts, history, self.hints)

    def to_dict(self) -> dict[str, Tensor]:
        """Return the tensors by name."""
        names = ("prompt_ids", "prompt_mask", "context_ids", "context_mask", "input_ids", "attention_mask")
        return {name: getattr(self, name) for name in names}

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"Observation(samples={self.samples!r}, context_text={self.context_text!r})"

    def prompt_input(self, index: int) -> ModelInput:
        return self._prompts[index]

    def prompt_tokens(self, index: int) -> Tokens:
        """Return one row's prompt, without padding."""
        return self._prompts[index].ids

    def context_tokens(self, index: int) -> Tokens:
        """Return one row's context, without padding."""
        start = () if self.decoder_start_token_id is None else (self.decoder_start_token_id,)
        return start + self._contexts[index]

    @property
    def prompt_ids(self) -> Tensor:
        return left_pad([prompt.ids for prompt in self._prompts], self.chat.pad_id, torch.long)

    @property
    def prompt_mask(self) -> Tensor:
        return _mask(self._prompts)

    @property
    def prompt_text(self) -> tuple[str, ...]:
        """The prompts as the policy reads them, with the template's markers."""
        return tuple(self.chat.decode(prompt.ids, keep_special=True) for prompt in self._prompts)

    @property
    def context_ids(self) -> Tensor:
        return left_pad(self._started_contexts, self.chat.pad_id, torch.long)

    @property
    def context_mask(self) -> Tensor:
        return _mask(self._started_contexts)

    @property
    def context_text(self) -> tuple[str, ...]:
        return tuple(self.chat.decode(tokens) for tokens in self._contexts)

    @property
    def input_ids(self) -> Tensor:
        """Each prompt joined to its context, with all the padding on the left."""
        return left_pad(self._joined, self.chat.pad_id, torch.long)

    @property
    def attention_mask(self) -> Tensor:
        return _mask(self._joined)

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        return tuple(sample.prompt for sample in self.samples)

    @property
    def references(self) -> tuple[Sequence[str], ...]:
        return tuple(sample.references for sample in self.samples)

    @property
    def metadata(self) -> tuple[Mapping[str, Any], ...]:
        return tuple(sample.metadata for sample in self.samples)

    @property
    def _started_contexts(self) -> list[Tokens]:
        return [self.context_tokens(index) for index in range(len(self))]

    @property
    def _joined(self) -> list[Tokens]:
        return [self.prompt_tokens(index) + self.context_tokens(index) for index in range(len(self))]


def encode_sample(sample: Sample, chat: ChatFormat) -> ModelInput:
    """Return a sample's prompt as tokens. There are none if it leaves the opening to an environment."""
    return chat.prompt_input(sample.prompt, tools_of(sample)) if sample.prompt else ModelInput(())


def tools_of(sample: Sample) -> list[dict[str, Any]] | None:
    """Return the JSON schemas in a chat sample's `tools` column, which go to the chat template."""
    return None if isinstance(sample.prompt, str) else read_schemas(sample.metadata.get("tools"))


def left_pad(rows: Sequence[Sequence[float]], fill: float, dtype: torch.dtype) -> Tensor:
    width = max(map(len, rows), default=0)
    padded = [[fill] * (width - len(row)) + list(row) for row in rows]
    return torch.tensor(padded, dtype=dtype, device="cpu").view(len(rows), width)


def _mask(rows: Sequence[Sized]) -> Tensor:
    return left_pad([[True] * len(row) for row in rows], False, torch.bool)
