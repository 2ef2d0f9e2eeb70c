"""One call of a reward function, and the reading of what it returns."""

import asyncio
import concurrent.futures
import reprlib
import traceback
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from lit_rl.credentials import redact
from lit_rl.errors import require
from lit_rl.rewards.reward import RewardFunction
from lit_rl.runtime import background
from lit_rl.types import A_REWARD, EvaluateResult, Picture, is_reward

_PLUMBING = Path(__file__).parent, Path(background.__file__), Path(concurrent.futures.__file__).parent


@dataclass(frozen=True)
class RewardFailure:
    """What went wrong, worded to follow the function's name: "returned nan"."""

    problem: str
    cause: BaseException | None = None

    @classmethod
    def raised(cls, error: BaseException) -> "RewardFailure":
        # The CLI prints no traceback, so name the deepest line in the function's own file.
        stack = traceback.extract_tb(error.__traceback__)
        frames = [frame for frame in stack if not any(map(Path(frame.filename).is_relative_to, _PLUMBING))]
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        place = f" in {own[-1].name}, line {own[-1].lineno}" if own else ""
        return cls(f"raised {type(error).__name__}{place}: {error}", error)

    @classmethod
    def timed_out(cls, seconds: float | None) -> "RewardFailure":
        return cls(f"ran past its timeout of {seconds} s")


@dataclass
class Reply:
    """A result for each completion of a call, and what the function logged."""

    results: list[EvaluateResult | RewardFailure | None] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        require(not isinstance(values, Set), "log_extra takes a list with one value a completion. A set has no order.")
        self.extras.setdefault(column, []).extend(map(_plain, values))


Outcome = Reply | RewardFailure  # the failure here is of the call as a whole


@dataclass(frozen=True)
class RewardCall:
    """A call for `size` completions. Running it gives an `Outcome`, whatever the function returns or raises."""

    arguments: dict[str, Any]
    size: int

    def run(self, function: RewardFunction) -> Outcome:
        reply = Reply()
        try:
            with background.ending_forks():
                return self._read(background.resolve(function(**self._arguments_logging_to(reply))), reply)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # code under evaluation may well call exit(), which must not end the run
            return RewardFailure.raised(error)

    async def run_async(self, function: RewardFunction, timeout: float | None) -> Outcome:
        reply = Reply()
        deadline = asyncio.timeout(timeout)
        try:
            with background.ending_forks():
                async with deadline:
                    returned = await function(**self._arguments_logging_to(reply))
                return self._read(returned, reply)
        except BaseException as error:  # CancelledError too: after a runner's own cancel, no one reads the outcome
            return RewardFailure.timed_out(timeout) if deadline.expired() else RewardFailure.raised(error)

    def _arguments_logging_to(self, reply: Reply) -> dict[str, Any]:
        decode = cache(Picture.open)

        def opened(value: Any) -> Any:
            if isinstance(value, Picture):
                return decode(value).copy()  # so that drawing on one episode's leaves the others' alone
            return list(map(opened, value)) if type(value) is list else value

        made = {"log_metric": reply.log_metric, "log_extra": reply.log_extra}
        made |= {keyword: opened(self.arguments[keyword]) for keyword in self.arguments.keys() & {"image", "images"}}
        return {keyword: made.get(keyword, value) for keyword, value in self.arguments.items()}

    def _read(self, returned: Any, reply: Reply) -> Outcome:
        """Complete the reply with what the function returned, if that has one result for each completion."""
        returned = _plain(returned)
        if not _is_in_order(returned) or hasattr(returned, "score"):
            return RewardFailure(f"returned {_brief(returned)} in place of a list with one result a completion")
        reply.results = [_read_result(result) for result in returned]
        if len(reply.results) != self.size:
            return RewardFailure(f"returned a list of {len(reply.results)} for a batch of {self.size}")
        for column, values in reply.extras.items():
            if len(values) != self.size:
                return RewardFailure(f"gave log_extra({column!r}) a list of {len(values)} for a batch of {self.size}")
        return reply


def _is_in_order(values: Any) -> bool:
    """Return whether the values come in an order, so that they can be paired with completions."""
    return isinstance(values, Iterable) and not isinstance(values, str | bytes | bytearray | Mapping | Set)


def _read_result(result: Any) -> EvaluateResult | RewardFailure | None:
    """Read one completion's result, which may be a number, a record with a score, or `None`."""
    result = _plain(result)
    if isinstance(result, list) and len(result) == 1:  # a row of an [n, 1] array
        result = result[0]
    if result is None:
        return None
    is_record = "score" in result if isinstance(result, Mapping) else hasattr(result, "score")
    verdict = EvaluateResult.from_record(result) if is_record else EvaluateResult(result)
    if verdict is None:
        return None
    if not is_reward(verdict.score):
        return RewardFailure(f"returned {_brief(verdict.score)} in place of {A_REWARD}, or None")

    outputs = [replace(output, step_index=_plain(output.step_index)) for output in verdict.step_outputs or ()]
    for output in outputs:
        if not is_reward(output.base_reward):
            return RewardFailure(f"gave step {output.step_index!r} {output.base_reward!r} in place of {A_REWARD}")
    if len({output.step_index for output in outputs}) < len(outputs):
        return RewardFailure("gave two step outputs the same step_index, though a turn takes at most one")
    outputs = [replace(output, base_reward=float(output.base_reward)) for output in outputs]
    return EvaluateResult(float(verdict.score), outputs or None, str(verdict.reason) if verdict.reason else None)


def _brief(value: Any) -> str:
    """Quote a value in short. Keys are hidden first, since the parts that a cut leaves of one would go unnoticed."""
    return reprlib.repr(redact(value, by_looks=True))


def _plain(value: Any) -> Any:
    """Turn numpy's and torch's values into Python's own numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value
