"""Numbers that identify rows and prompts by their content, alike in every process and every release."""

import json
import pickle
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rl.chat.messages import as_messages
from lit_rl.data.table import Row
from lit_rl.types import Picture, Prompt

Numbers = NDArray[np.int64]
MOST_INSTRUCTIONS, FEWEST_PROBLEMS_EACH = 16, 4


class Fingerprints:
    """Two fingerprints for each row of a table. Rows that share either one pose the same problem.

    `rows` covers all of a row's columns. `prompts` covers its prompt, or the whole row if an environment makes that.
    """

    def __init__(self, count: int) -> None:
        self.rows: Numbers = np.zeros(count, dtype=np.int64)
        self.prompts: Numbers = np.zeros(count, dtype=np.int64)

    def add(self, index: int, row: Row, words: list[Any]) -> None:
        self.rows[index] = _of_row(row)
        self.prompts[index] = _fingerprint(words) if words else self.rows[index]

    def skip_shared_prompt(self) -> None:
        """Compare whole rows if they all have one prompt, which is then an instruction and not the problem."""
        if len(self.prompts) > 1 and (self.prompts == self.prompts[0]).all():
            self.prompts = self.rows

    def skip_instructions(self, rows: Iterable[Row]) -> None:
        """Compare whole rows if each of a few prompts heads many, from which an environment makes the problems.

        Rows that differ only in their `id` are copies, so a small set of repeated prompts is still split by those.
        """
        if (count := len(np.unique(self.prompts))) <= MOST_INSTRUCTIONS:
            problems = np.array([_of_row(row | {"id": None}) for row in rows], dtype=np.int64)
            if len(np.unique(problems)) >= FEWEST_PROBLEMS_EACH * count:
                self.prompts = problems

    def of(self, rows: Any) -> Numbers:
        """Return both fingerprints of each of these rows."""
        return np.concatenate([self.prompts[rows], self.rows[rows]])

    def among(self, rows: Numbers, others: Numbers) -> NDArray[np.bool_]:
        """Tell which of these rows have a fingerprint among the others."""
        return np.isin(self.prompts[rows], others) | np.isin(self.rows[rows], others)

    def distinct(self, rows: Numbers) -> Numbers:
        """Return the first of these rows with each prompt, ordered by fingerprint, which looks random."""
        return rows[np.unique(self.prompts[rows], return_index=True)[1]]

    @property
    def version(self) -> list[int]:
        """Return the number of rows, and a fingerprint of all of them in their order."""
        return [len(self.rows), _hash(self.rows.astype("<i8").tobytes())]


def words_of(prompt: Prompt) -> list[Any]:
    """Return what a prompt says, which is the same for text and for a user's message with that text."""
    said = (message.get("tool_calls") or message["content"] for message in as_messages(prompt))
    return [words for each in said if (words := each.strip() if isinstance(each, str) else each)]


def _of_row(row: Row) -> int:
    return _fingerprint({column: cell for column, cell in row.items() if cell is not None})


def _plain(value: Any) -> Any:
    if isinstance(value, Picture):
        return {"picture": value.digest}
    if isinstance(value, set | frozenset):  # A set's order differs between processes.
        return sorted(map(_fingerprint, value))
    return value.tolist() if hasattr(value, "tolist") else pickle.dumps(value, protocol=4).hex()


_as_json = json.JSONEncoder(sort_keys=True, default=_plain).encode


def _fingerprint(value: Any) -> int:
    try:
        return _hash(_as_json(value).encode())
    except TypeError:  # A dict has keys that JSON can't sort or write.
        return _hash(pickle.dumps(value, protocol=4))


def _hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little", signed=True)
