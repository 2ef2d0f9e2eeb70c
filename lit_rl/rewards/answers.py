"""Rewards for the right answer: 1 if the final answer agrees with any of the sample's references, else 0."""

import atexit
import os
import re
import threading
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from lit_rl.errors import LitRLError, import_extra, require
from lit_rl.rewards.call import RewardCall, RewardFailure
from lit_rl.rewards.expressions import has_maths, last_expression
from lit_rl.rewards.final_answer import final_answer
from lit_rl.rewards.numbers import Value, are_equal, last_values
from lit_rl.rewards.texts import with_references
from lit_rl.rewards.worker import Worker
from lit_rl.types import Prompt


def exact_match(
    completions: Sequence[Prompt], references: Sequence[Any] | None = None, answer: Sequence[Any] | None = None
) -> list[float]:
    """Whether the completion, or the part that it marks as its final answer, is a reference.

    Examples:
        >>> exact_match([" Paris", "I know: <answer>Paris</answer>", "paris"], answer=["Paris"] * 3)
        [1.0, 1.0, 0.0]
    """
    return [
        float(any(_wordings(text) & _wordings(reference) for reference in expected))
        for text, expected in with_references(completions, references, answer)
    ]


def _wordings(text: str) -> set[str]:
    text = unicodedata.normalize("NFC", text)  # é is one character or two
    answer = final_answer(text)
    return {text.strip(), answer, re.sub(r"^\\text(?:bf)?\{([^{}]*)\}$", r"\1", answer).strip()} - {""}


def last_number(
    completions: Sequence[Prompt], references: Sequence[Any] | None = None, answer: Sequence[Any] | None = None
) -> list[float]:
    """Whether the last number of the completion's final answer equals that of a reference's.

    Values are compared exactly, so 7/2 equals 3.5 and 1/3 doesn't equal 0.33. It reads the digits of any script, signs,
    thousands separators, fractions and powers, but not numbers in words. With a single comma, "3,5" is 3.5 and "1,234"
    is 1234. Units are dropped, so "25%" is 25, and "1.5 million" equals both 1500000 and 1.5. Roots, multiples of π,
    times and dates are compared as they are written.

    Examples:
        >>> last_number(["That makes $1234.00.", "1, 234"], answer=["617 * 2\\n#### 1,234"] * 2)
        [1.0, 0.0]
    """
    scores = []
    for text, expected in with_references(completions, references, answer):
        right = [value for reference in expected for value in _final_values(reference)]
        require(right, f"The answer {expected[0][-80:]!r} holds no number. Mend the row, or use exact_match.")
        scores.append(float(any(are_equal(value, given) for given in _final_values(text) for value in right)))
    return scores


def _final_values(text: str) -> set[Value]:
    return last_values(final_answer(text, last_values))


class MathEquivalence:
    """Whether the completion's final answer is mathematically a reference, by math-verify (the `math` extra).

    A sample none of whose references can be parsed gets `None`.

    It takes the last stretch of mathematics between words, of at most 1,000 characters. A comma, "and" or "or" makes a
    set, so 27 doesn't match "8 and 27". An expression that takes over five seconds to check scores 0.
    """

    def __init__(self) -> None:
        # Held here, so that a worker imports the library as it loads, and not against its first call's time.
        library = import_extra("math_verify", "math")
        self._parse, self._verify = library.parse, library.verify
        usual = library.LatexExtractionConfig()
        # Its list of units would take "2ab" for 2.
        self._latex = replace(usual, normalization_config=replace(usual.normalization_config, units=False))

    def __call__(
        self,
        completions: Sequence[Prompt],
        references: Sequence[Any] | None = None,
        answer: Sequence[Any] | None = None,
    ) -> list[float | None]:
        if threading.current_thread() is not threading.main_thread():
            arguments = {"completions": completions, "references": references, "answer": answer}
            return _score_in_worker(RewardCall(arguments, len(completions)))
        return [self._score(text, expected) for text, expected in with_references(completions, references, answer)]

    def _score(self, text: str, expected: list[str]) -> float | None:
        answers = [parsed for parsed in map(self._read, expected) if parsed]
        if not answers:
            return None
        attempt = self._read(text)
        return float(any(self._verify(answer, attempt) for answer in answers))

    def _read(self, text: str) -> list[Any]:
        answer = final_answer(text, has_maths)
        is_name = re.fullmatch(r"\w{1,20}( \w{1,20})?", answer)  # such as "Evelyn" or "no solution"
        latex = last_expression(answer) or (answer if is_name else "")
        return self._parse(f"$${latex}$$", [self._latex]) if latex else []


_ONE_CALL_AT_A_TIME = threading.Lock()


def _score_in_worker(call: RewardCall) -> list[float | None]:
    """Score in a worker, since math-verify ends an endless expression by a signal, which only a main thread gets."""
    with _ONE_CALL_AT_A_TIME:
        outcome = _worker(os.getpid()).run(call, timeout=None)
    if isinstance(outcome, RewardFailure):
        raise LitRLError(f"MathEquivalence {outcome.problem}") from outcome.cause
    return [getattr(result, "score", None) for result in outcome.results]


@cache
def _worker(process: int) -> Worker:
    """Return the worker of a process. A forked one must not share its parent's."""
    worker = Worker("math_equivalence", MathEquivalence)
    atexit.register(worker.kill)
    return worker
