"""A decoder draws the next tokens of a batch of turns. This is what the tuned one and the plain one share."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lit_rl.backends.protocol import Draws
from lit_rl.keys import Key
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.samplers.turn import Turn

MOST_ROWS = 512
LOGIT_COPIES = 4  # how many fp32 tensors of the vocabulary's size a row needs while drawing
LOGIT_SHARE = 1 / 4  # of the cache's memory, at most


class Decoder(Protocol):
    """Holds episodes' keys and values, and draws their tokens.

    Attributes:
        most_rows: How many turns may share a batch.
        width: The most tokens that a pass can draw for a row.
    """

    most_rows: int
    width: int

    @property
    def fits(self) -> bool:
        """Whether its memory holds all that is reserved."""

    def admit(self, turn: Turn, ahead: int) -> bool:
        """Reserve room for a turn and its next few tokens, if there is any. There is for an episode that is alone."""

    def reserve(self, turns: Sequence[Turn], ahead: int) -> None:
        """Change how many tokens of these admitted turns are provided for."""

    def decode(self, turns: Sequence[Turn], passes: int) -> tuple[int, int]:
        """Extend each turn by up to so many passes. Give the tokens that the turns gained, and the passes they took."""

    def forget(self, episode: Key) -> None:
        """Give up whatever it holds of an episode."""


def divide_memory(policy: PolicyCopy) -> tuple[int, float]:
    """Return the most rows, and the bytes that their logits leave for keys and values."""
    row_bytes = LOGIT_COPIES * 4 * len(policy.model.get_output_embeddings().weight)
    rows = int(min(MOST_ROWS, max(1, LOGIT_SHARE * policy.cache_bytes // row_bytes)))
    return rows, max(0, policy.cache_bytes - rows * row_bytes)


def last_position(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", 2**31) - 1


def uniforms_for(turns: Sequence[Turn], tokens: int, rows: int, device: torch.device) -> Tensor:
    """Return the `[tokens, rows]` random numbers of the turns' next tokens."""
    table = np.zeros((tokens, rows), np.float32)
    for row, turn in enumerate(turns):
        table[: turn.room, row] = turn.uniforms(tokens)
    return torch.as_tensor(table, device=device)


def read_draws(turns: Sequence[Turn], draws: Sequence[Draws]) -> list[int]:
    """Bring draws to the host, and say how many each turn took."""
    columns = (torch.stack(column, dim=1)[: len(turns)].tolist() for column in zip(*draws, strict=True))
    return [turn.extend(*row) for turn, *row in zip(turns, *columns, strict=True)]
