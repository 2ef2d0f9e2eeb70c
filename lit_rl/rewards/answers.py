"""Rewards for the right answer: 1 if what follows any reasoning agrees with any of the sample's references, else 0."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from lit_rl.errors import import_extra, require
from lit_rl.rewards.texts import with_references
from lit_rl.types import Prompt

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)\]%-]) - (?:\\?[$€£])? )?       # after an operand, a dash subtracts or spans: "3-5"
    (?P<digits>
        (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)?
        | (?<![\w.]) \.\d+                             # ".5", but not "so...5" or "done.5"
    )
    (?P<exponent> [eE][-+]?\d{1,3} (?!\d) )?
    """,
    re.VERBOSE,
)


def exact_match(
    completions: Sequence[Prompt], references: Sequence[Any] | None = None, answer: Sequence[Any] | None = None
) -> list[float]:
    """Whether the completion is a reference, apart from white space at its ends."""
    return [
        float(text.strip() in map(str.strip, expected))
        for text, expected in with_references(completions, references, answer)
    ]


def last_number(
    completions: Sequence[Prompt], references: Sequence[Any] | None = None, answer: Sequence[Any] | None = None
) -> list[float]:
    """Whether the completion's last number equals a reference's last number.

    >>> last_number(["That makes $1234.00.", "1, 234"], answer=["617 * 2\\n#### 1,234"] * 2)
    [1.0, 0.0]
    """
    scores = []
    for text, expected in with_references(completions, references, answer):
        numbers = {_last_number_in(reference) for reference in expected} - {None}
        require(numbers, f"The answer {expected[0][-80:]!r} holds no number. Mend the row, or use exact_match.")
        scores.append(float(_last_number_in(text) in numbers))
    return scores


def _last_number_in(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("−", "-").replace("{,}", ","))
    if not numbers:
        return None
    minus, digits, exponent = numbers[-1]
    return Decimal(minus[:1] + digits.replace(",", "") + exponent)


class MathEquivalence:
    """Whether the completion's final answer is mathematically a reference, by math-verify (the `math` extra).

    A sample none of whose references can be parsed gets `None`.
    """

    def __init__(self) -> None:
        # Held here, so that a worker imports the library as it loads, and not against its first call's time.
        library = import_extra("math_verify", "math")
        self._parse, self._verify = library.parse, library.verify

    def __call__(
        self,
        completions: Sequence[Prompt],
        references: Sequence[Any] | None = None,
        answer: Sequence[Any] | None = None,
    ) -> list[float | None]:
        return [self._score(text, expected) for text, expected in with_references(completions, references, answer)]

    def _score(self, text: str, expected: list[str]) -> float | None:
        answers = [parsed for parsed in map(self._parse_reference, expected) if parsed]
        if not answers:
            return None
        attempt = self._parse(text)
        return float(any(self._verify(answer, attempt) for answer in answers))

    def _parse_reference(self, reference: str) -> list[Any]:
        reference = reference.rpartition("####")[2].strip()
        # Outside delimiters, math-verify would read "2\sqrt{3}" as 2.
        is_bare = not re.search(r"(?<!\\)\$|\\boxed|\\\(|\\\[|(?<![\\a-zA-Z{])[a-zA-Z]{3,} ", reference)
        return self._parse(f"${reference}$" if is_bare else reference)
