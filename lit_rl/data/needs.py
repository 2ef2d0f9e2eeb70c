"""What a module decides about its data."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from transformers import PreTrainedTokenizerBase

from lit_rl.chat import Processor
from lit_rl.data.demonstrations import Imitation


@dataclass(frozen=True)
class DataNeeds:
    """How rows must be read for a module. None of it takes weights."""

    tokenizer: PreTrainedTokenizerBase
    max_prompt_tokens: int | None = None  # the longest prompt that leaves room for a turn
    limit_cause: str | None = None  # what sets that limit and how to raise it, if the user did not set it
    decoder_start_token_id: int | None = None  # an encoder-decoder model's first token
    has_environment: bool = False  # whether a row may lack a prompt, since an environment can supply one
    imitation: Imitation | None = None  # how to read demonstrations, if the module imitates
    processor: Processor | None = None  # which gives a picture's tokens, if the policy can see


@runtime_checkable
class DataReader(Protocol):
    """A module that takes one step for each batch."""

    seed: int  # keys the order of the rows
    data_state: dict[str, Any] | None  # the DataModule's in its checkpoint, which says what was trained on

    def data_needs(self) -> DataNeeds: ...
