"""The learning rate and the length of a turn, where the user sets none."""

from dataclasses import dataclass
from typing import Self

from lit_rl.types import Sampling

FULL_LR, LORA_LR = 1e-6, 1e-5
RESERVED_TOKENS = 256


@dataclass(frozen=True)
class Defaults:
    """A new run's follow from its models. A resumed run's are the values that it had.

    Attributes:
        lr: The policy's learning rate.
        max_new_tokens: The most tokens in a turn.
        reserved_tokens: The positions that every prompt must leave for its turn.
    """

    lr: float
    max_new_tokens: int
    reserved_tokens: int

    @classmethod
    def of_models(cls, adapters: bool, positions: int | None = None) -> Self:
        lr, longest = LORA_LR if adapters else FULL_LR, Sampling.max_new_tokens
        if positions is None:
            return cls(lr, longest, RESERVED_TOKENS)
        return cls(lr, min(longest, positions - 1), min(RESERVED_TOKENS, positions // 2))
