"""A reward function with its settings."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from math import isfinite
from typing import Any, Literal

from lit_rl.errors import LitRLError, require
from lit_rl.rewards.judge import Judge
from lit_rl.types import A_REWARD, is_reward


class RewardObject(ABC):
    """Anything that can be called, except a class."""

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return issubclass(other, Callable) and not issubclass(other, type)  # type: ignore[arg-type]


RewardFunction = Callable[..., Any]
# jsonargparse tries these in order. Its Callable would dump a list or a dict as a string, so it comes last. Its dict
# would take a lone `class_path` for a reward's name, so RewardObject comes before that.
Rewards = RewardObject | list[RewardFunction] | dict[str, RewardFunction] | RewardFunction


class RewardError(LitRLError):
    """A reward function failed, and its `on_failure` is "stop"."""


class Reward:
    """A reward function with a weight, a time limit, and a meaning for its failures.

    Args:
        function: The reward function.
        weight: Multiplies the function's scores and step rewards.
        score_weight: Multiplies its scores alone. Use 0 for an evaluator whose score merely sums its step rewards.
        timeout: Seconds for one completion. The function is then called with one completion at a time, and in a
            worker process unless it is async.
        on_failure: What an exception, a time-out or an invalid result means for that completion. "stop" ends the run,
            "unscored" drops the term as `None` does, and a number is the score.
        concurrency: Call the function with one completion at a time, this many calls at once. A function that isn't
            async runs in that many worker processes.
        whole_batch: Never split the batch, for a function that compares completions. The time-out and any failure
            then apply to all of it.
        name: The name in the logs. A key in a dict of rewards comes first, and the function's own name last.
        per_group: Call the function once for each group, as for a judge that ranks it. The time-out and any failure
            then apply to that group, and `concurrency` counts groups.
    """

    def __init__(
        self,
        function: RewardFunction,
        weight: float = 1.0,
        score_weight: float = 1.0,
        timeout: float | None = None,
        on_failure: Literal["stop", "unscored"] | float = "stop",
        concurrency: int | None = None,
        whole_batch: bool = False,
        name: str | None = None,
        per_group: bool = False,
    ) -> None:
        _check_function(function)
        require(is_finite_number(weight), f"A reward's weight must be a finite number, not {weight!r}.")
        require(is_finite_number(score_weight), f"score_weight must be a finite number, not {score_weight!r}.")
        require(
            timeout is None or (is_finite_number(timeout) and timeout > 0),
            f"A reward's timeout must be a number of seconds above 0, or None for no limit, not {timeout!r}.",
        )
        require(
            on_failure in ("stop", "unscored") or is_reward(on_failure),
            f'on_failure must be "stop", "unscored" or {A_REWARD}, not {on_failure!r}.',
        )
        require(concurrency is None or concurrency >= 1, f"concurrency must be at least 1, not {concurrency}.")
        require(
            concurrency is None or not whole_batch,
            "concurrency splits the batch and whole_batch forbids that. Remove one of them, or use per_group in place "
            "of whole_batch.",
        )
        per_group = per_group or (isinstance(function, Judge) and function.rank)
        if per_group and whole_batch:
            raise LitRLError("per_group splits the batch and whole_batch forbids that. Remove one of them.")
        self.function = function
        self.weight = weight
        self.score_weight = score_weight
        self.timeout = timeout
        self.on_failure = on_failure
        self.concurrency = concurrency
        self.whole_batch = whole_batch
        self.per_group = per_group
        self.name = name or _name_of(function)

    @property
    def is_bounded(self) -> bool:
        """Whether its calls are small and limited in number, as with a time-out or a concurrency, and for a judge."""
        return self.timeout is not None or self.concurrency is not None or isinstance(self.function, Judge)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the bare function. The settings apply when a module calls it."""
        return self.function(*args, **kwargs)


def is_finite_number(value: Any) -> bool:
    try:
        return isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _check_function(function: Any) -> None:
    require(
        not isinstance(function, str) and not hasattr(function, "save_pretrained"),
        f"A reward must be a function, not a {type(function).__name__}. Pass the function itself, or put a reward "
        "model or its name in lit_rl.rewards.Classifier(...).",
    )
    require(callable(function), f"A reward must be a function, not {function!r}.")
    require(not isinstance(function, Reward), "A Reward can't hold another Reward. Put all the settings on one.")
    if inspect.isclass(function):
        raise LitRLError(f"The reward {function.__name__} is a class. Pass an instance: {function.__name__}(...).")


def _name_of(function: RewardFunction) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    class_name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", type(function).__name__).lower()
    name = getattr(function, "__name__", class_name)
    return "reward" if name == "<lambda>" else name
