"""What a reward function or a recorded file says of an episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import fabs
from typing import Any, Self

from lit_rl.errors import require
from lit_rl.types.episode import TurnIndex

LARGEST_REWARD = 1e30  # leaves room for weights and sums in fp32, which ends at 3e38
A_REWARD = f"a finite number within ±{LARGEST_REWARD:g}"


def is_reward(value: Any) -> bool:
    try:
        return fabs(value) <= LARGEST_REWARD
    except (TypeError, ValueError, OverflowError):
        return False


@dataclass(frozen=True)
class StepOutput:
    """A reward for one assistant turn.

    Args:
        step_index: The turn's index, which it must equal: `0` is not `"0"`.
        base_reward: The reward.
        reason: Why, for whoever reads the episode.
    """

    step_index: TurnIndex
    base_reward: float
    reason: str | None = None


@dataclass(frozen=True)
class EvaluateResult:
    """A verdict on an episode.

    Args:
        score: The reward for the whole.
        step_outputs: Rewards for single turns.
        reason: Why. A reward function's is kept in the episode's `extras` as `<name>/reason`, and the report shows it.
    """

    score: float
    step_outputs: Sequence[StepOutput] | None = None
    reason: str | None = None

    @classmethod
    def from_record(cls, record: Any) -> Self | None:
        """Read a mapping or an object with these fields, such as eval-protocol's. An invalid score gives `None`."""
        valid = _field(record, "is_score_valid")
        require(not isinstance(valid, str), f"is_score_valid must be true or false, not the text {valid!r:.80}.")
        if valid is not None and not valid:
            return None
        outputs = [
            StepOutput(_field(output, "step_index"), _field(output, "base_reward"), _field(output, "reason"))
            for output in _field(record, "step_outputs") or ()
        ]
        return cls(_field(record, "score"), outputs or None, _field(record, "reason"))


def _field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)
