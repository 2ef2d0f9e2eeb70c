"""Reads rows of `chosen` and `rejected`, in TRL's layouts, as a prompt with two replies."""

import re
from math import isfinite, isnan, nan
from os.path import commonprefix
from typing import Any, NamedTuple

from lit_rl.chat.messages import as_messages
from lit_rl.data.demonstrations import ImitatedSamples
from lit_rl.data.formats.conversations import is_conversation, read_demonstration, read_messages
from lit_rl.data.formats.csv_files import parse_cell
from lit_rl.data.layouts import CHATS
from lit_rl.data.samples import LIKELY_PROMPTS, ColumnPath, PromptOptions, Samples, cell_at
from lit_rl.data.table import Row, Table
from lit_rl.errors import LitRLError, require
from lit_rl.types import Message, Prompt

SIDES = "chosen", "rejected"
LAST_WORD = re.compile(r"\s*[^\s\u2e80-\u9fff\uff00-\uffef]*\Z")  # Chinese and Japanese may part at any character.
LONGEST_WORD = 100  # This many characters are searched for it, which keeps the search linear.


class Preference(NamedTuple):
    prompt: Prompt
    replies: list[list[Message]]  # the chosen one, and then the rejected one


class PairedSamples(ImitatedSamples):
    """Samples of preference pairs. Where a row gives no prompt, it is what its two sides begin with."""

    def __init__(self, table: Table, options: PromptOptions, has_environment: bool, tools: list[dict] | None) -> None:
        for side in SIDES:
            if not table.find_column(side):
                raise table.missing_column(side, "that each row is a pair, with 'chosen' and 'rejected'")
        self._sides = [str(table.find_column(side)) for side in SIDES]
        self._margin = table.find_column("margin")
        super().__init__(table, options, has_environment, tools)

    def preference(self, index: int, row: Row) -> Preference:
        self._layout.check(row | dict.fromkeys(self._sides))
        sides = [self._side(index, row, column) for column in self._sides]
        if all(isinstance(side, str) for side in sides) and not (self._prompt_path or self._fields):
            return self._whole_texts(row, sides)
        replies = [as_messages(side, "assistant") for side in sides]
        if any(reply[0]["role"] != "assistant" for reply in replies):
            prompt, replies = _shared_turns(*self._whole_chats(index, row, replies))
        else:
            require(self._prompt_path or self._fields, "the pair has only the assistant's replies. Add its 'prompt'.")
            prompt = self._text_prompt(index, row)
        opening, history = self._layout.complete(row, prompt, [])
        if history or any(isinstance(side, list) for side in sides):
            opening = read_messages([*as_messages(opening), *history])
        return Preference(opening, replies)

    def margin(self, row: Row) -> float:
        given = row.get(self._margin or "")
        try:
            margin = 0.0 if given in (None, "") else float(given)
        except (TypeError, ValueError):
            margin = nan
        require(isfinite(margin), f"'margin' must be a finite number, not {given!r:.80}. Mend it, or leave it empty.")
        return margin

    def _own_prompt(self, index: int, row: Row) -> Prompt:
        self.margin(row)  # Every row passes here at the start, so a bad one is found then.
        return self.preference(index, row).prompt

    def _side(self, index: int, row: Row, column: str) -> Any:
        """Return text, or else messages that end with the assistant's."""
        given = row.get(column)
        parsed: Any = parse_cell(given) if isinstance(given, str) and self.table.has_text_cells(index) else given
        if is_conversation(chat := [parsed] if isinstance(parsed, dict) else parsed):
            messages = read_messages(read_demonstration(chat))
            require(messages[-1]["role"] == "assistant", f"{column!r} must end with an assistant's message. Add one.")
            return messages
        absent = given is None or (isinstance(given, float) and isnan(given))  # as pandas has it
        require(not absent, f"{column!r} is absent. Fill it, or remove the row.")
        require(isinstance(given, str | int | float), f"{column!r} must be text or messages, not {given!r:.80}.")
        return str(given)

    def _whole_texts(self, row: Row, sides: list[str]) -> Preference:
        require(
            not (self._options.as_chat or self._options.system_prompt),
            "the pair is two whole texts, so nothing says which part is the user's. Give the row a 'prompt', or remove "
            "as_chat and system_prompt.",
        )
        prompt = _shared_words(*sides)
        others = [name for name in row if isinstance(row[name], str) and name not in (*self._sides, self._margin, "id")]
        require(
            prompt or not others,
            f"the two sides begin differently, so they hold no prompt. Name its column as prompt_column. If there is "
            f"none, remove the columns {others!s:.80}.",
        )
        return Preference(prompt, [as_messages(side[len(prompt) :], "assistant") for side in sides])

    def _whole_chats(self, index: int, row: Row, sides: list[list[Message]]) -> list[list[Message]]:
        """Put a prompt of messages before sides that don't repeat it. One of text only repeats their first message."""
        require(not self._fields, "the pair's sides are whole chats, with their own prompt. Remove prompt_template.")
        if not is_conversation(self._prompt_path and cell_at(row, self._prompt_path)):
            return sides
        prompt = as_messages(self._text_prompt(index, row))
        return [side if side[: len(prompt)] == prompt else prompt + side for side in sides]

    def _find_prompt(self) -> ColumnPath:
        return () if has_implicit_prompts(self.table, self._options) else Samples._find_prompt(self)


def has_implicit_prompts(table: Table, options: PromptOptions) -> bool:
    """Return whether a table holds pairs whose prompts can only be inside their sides."""
    named = options.prompt_column != "prompt" or options.prompt_template is not None
    explicit = named or any(map(table.find_column, ("prompt", *CHATS, *LIKELY_PROMPTS)))
    return not explicit and all(map(table.find_column, SIDES))


def _shared_words(chosen: str, rejected: str) -> str:
    """Return the whole words that both texts begin with. Ending inside one would split it into unusual tokens."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071
    last = LAST_WORD.search(shared, max(0, len(shared) - LONGEST_WORD))
    assert last is not None
    whole = all(text[len(shared) :][:1].isspace() for text in (chosen, rejected)) and not shared[-1:].isspace()
    return shared if whole else shared[: last.start()]


def _shared_turns(chosen: list[Message], rejected: list[Message]) -> Preference:
    """Split two chats before the last turn of the assistant's that they reach in the same way."""
    start = 0
    for place, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one["role"] == other["role"] == "assistant":
            start = place
        if one != other:
            break
    if not start:
        raise LitRLError("the chats in 'chosen' and 'rejected' differ before the first reply. Give both one prompt.")
    return Preference(chosen[:start], [chosen[start:], rejected[start:]])
