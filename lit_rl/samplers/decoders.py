"""A decoder draws the next tokens of a batch of turns. This is what the tuned one and the plain one share."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lit_rl.backends.protocol import Draws
from lit_rl.keys import Key
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.samplers.protocol import Request
from lit_rl.samplers.turn import Turn

MOST_ROWS = 512
LOGIT_COPIES = 4  # how many fp32 tensors of the vocabulary's size a row needs while drawing
LOGIT_SHARE = 1 / 4  # of the cache's memory, at most


class Decoder(Protocol):
    most_rows: int

    @property
    def episodes(self) -> Collection[Key]:
        """Those whose keys and values it keeps from turn to turn."""

    def admit(self, request: Request) -> bool:
        """Make room for a whole turn, if there is any. There always is for an episode that is alone."""

    def decode(self, turns: Sequence[Turn], steps: int) -> int:
        """Extend each of the admitted, unfinished turns by up to so many tokens, and say how many that were in all."""

    def forget(self, episode: Key) -> None: ...


def divide_memory(policy: PolicyCopy) -> tuple[int, float]:
    """The most rows, and the bytes that their logits leave for keys and values."""
    row_bytes = LOGIT_COPIES * 4 * len(policy.model.get_output_embeddings().weight)
    rows = int(min(MOST_ROWS, max(1, LOGIT_SHARE * policy.cache_bytes // row_bytes)))
    return rows, max(0, policy.cache_bytes - rows * row_bytes)


def last_position(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", 2**31) - 1


def uniforms_for(turns: Sequence[Turn], steps: int, rows: int, device: torch.device) -> Tensor:
    table = np.zeros((steps, rows), np.float32)
    for row, turn in enumerate(turns):
        table[: turn.room, row] = turn.uniforms(steps)
    return torch.as_tensor(table, device=device)


def read_draws(turns: Sequence[Turn], draws: Sequence[Draws]) -> list[int]:
    """Bring draws to the host, and say how many each turn took."""
    columns = (torch.stack(column, dim=1)[: len(turns)].tolist() for column in zip(*draws, strict=True))
    return [turn.extend(*row) for turn, *row in zip(turns, *columns, strict=True)]
