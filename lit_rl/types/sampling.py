"""The settings by which tokens are drawn."""

from __future__ import annotations

from argparse import SUPPRESS
from dataclasses import dataclass, fields
from typing import Any

from lit_rl.errors import require
from lit_rl.trl_names import answering_trl

UNSET: Any = SUPPRESS  # the default that the config parser leaves out, where it would fill in any other


@dataclass(frozen=True, init=False)
class Sampling:
    """How the tokens of a turn are drawn. It knows which fields were set, so that the others can be inherited.

    Otherwise an unset `temperature` is 1, and `top_p`, `top_k` and `stop` are off.

    Args:
        max_new_tokens: The most tokens in one turn, its stop token included. Unless it is set, a turn has 1,024, or
            what its prompt leaves of the model's positions.
        temperature: Divides the logits, for sampling and scoring alike. 0 is greedy, which only evaluation allows.
        top_p: Draw from the fewest likeliest tokens that reach this probability. 1 is off.
        top_k: Draw from this many likeliest tokens. 0 is off.
        stop: Strings that end a turn, besides the model's own stop tokens. The turn keeps the string.
    """

    max_new_tokens: int = 1024
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: str | list[str] | None = None

    @answering_trl
    def __init__(
        self,
        max_new_tokens: int = UNSET,
        temperature: float = UNSET,
        top_p: float = UNSET,
        top_k: int = UNSET,
        stop: str | list[str] | None = UNSET,
    ) -> None:
        given = zip(fields(Sampling), (max_new_tokens, temperature, top_p, top_k, stop), strict=True)
        # The instance holds only what was set, and the class supplies the defaults.
        vars(self).update({each.name: value for each, value in given if value is not UNSET})
        require(self.max_new_tokens >= 1, f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        require(self.temperature >= 0, f"temperature must be 0 (greedy) or more, not {self.temperature}.")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1 (off), not {self.top_p}.")
        require(self.top_k >= 0, f"top_k must be 0 (off) or more, not {self.top_k}.")
        require(all(self.stop_strings), "An empty stop string would end every turn at once. Remove it from stop.")

    def inheriting(self, other: Sampling) -> Sampling:
        """Return a copy in which the fields that were not set are the other's."""
        return Sampling(**vars(other) | vars(self))

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
