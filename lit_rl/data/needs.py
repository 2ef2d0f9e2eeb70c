"""What a module decides about its data."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from transformers import PreTrainedTokenizerBase

from lit_rl.data.demonstrations import Imitation


@dataclass(frozen=True)
class DataNeeds:
    """How rows must be read for a module. None of it takes weights.

    Attributes:
        max_prompt_tokens: The longest prompt that leaves room for a turn.
        limit_cause: What sets that limit and how to raise it, if the user did not set it.
        decoder_start_token_id: An encoder-decoder model's first token.
        has_environment: Whether a row may lack a prompt, since an environment can supply one.
        imitation: How to read demonstrations, if the module imitates.
    """

    tokenizer: PreTrainedTokenizerBase
    max_prompt_tokens: int | None = None
    limit_cause: str | None = None
    decoder_start_token_id: int | None = None
    has_environment: bool = False
    imitation: Imitation | None = None


@runtime_checkable
class DataReader(Protocol):
    """A module that takes one step for each batch.

    Attributes:
        seed: Keys the order of the rows.
        data_state: The DataModule's state in the checkpoint that its weights came from. It says what was trained on.
    """

    seed: int
    data_state: dict[str, Any] | None

    def data_needs(self) -> DataNeeds: ...
