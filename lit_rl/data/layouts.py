"""The columns that give a row meaning in OpenAI's, LlamaFactory's and ms-swift's layouts.

Each is honoured or refused by name, unless the user's own settings name it, and so say what it is for.
"""

from collections.abc import Collection
from typing import Any

from lit_rl.chat.messages import NO_VIDEO, as_messages, content_of
from lit_rl.chat.schemas import read_schemas
from lit_rl.data.formats.conversations import read_messages
from lit_rl.data.formats.csv_files import parse_cell
from lit_rl.data.table import Row, Table
from lit_rl.errors import LitRLError, require
from lit_rl.types import Message, Prompt

QUESTIONS = ("instruction", "query")
CHATS = ("messages", "conversations")
REPLIES = ("response", "output")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
PREFERENCES = (
    "chosen",
    "rejected",
    "rejected_response",
    "rejected_messages",
    "preferred_output",
    "non_preferred_output",
)
VERDICTS = ("kto_tag", "label")
REFUSED = {
    **dict.fromkeys(("video", "videos", "audio", "audios"), f"holds media, and {NO_VIDEO}"),
    "images": "holds no pictures that can be found. Give each as a path, a file's bytes or a data URL.",
    "loss_scale": "weighs parts of the chat. To leave a turn out, give it `loss: false`.",
    "chat_template_kwargs": "sets the template's arguments for one row. Set the DataModule's, for all rows.",
    "response_format": "holds a schema that the policy would not see. Put it in the system message.",
}
TEXTS = (*REPLIES, *SYSTEMS, "input")
KNOWN = (*TEXTS, *TOOLS, *PREFERENCES, *VERDICTS, *REFUSED, "history")
OR_RENAME = "Remove the column, or rename it if it means something else."


def find_question(table: Table) -> str | None:
    """Return the column of the prompt in Alpaca's layout, or in ms-swift's of a query and a response."""
    has_reply = any(map(table.find_column, REPLIES))
    return next(filter(None, map(table.find_column, QUESTIONS)), None) if has_reply else None


class OtherColumns:
    """Adds to a table's prompts and demonstrations from the columns that are neither its prompt nor its references."""

    def __init__(self, table: Table, prompt_columns: Collection[str], reference_columns: Collection[str]) -> None:
        found = {name: column for name in KNOWN if (column := table.find_column(name))}
        unused = set() if table.find_column("instruction") in prompt_columns else {"input"}
        if reference_columns:
            unused |= set(REPLIES)
        named = {*prompt_columns, *reference_columns}
        if named & {found.get(name) for name in PREFERENCES}:  # The user has picked a side.
            unused |= set(PREFERENCES)
        self._columns = {name: column for name, column in found.items() if name not in unused and column not in named}
        of_chats = [name for name in (*SYSTEMS, *TOOLS, "history") if name in self._columns]
        # If some row has what only a chat can hold, all are chats, so that they look alike.
        self._needs_chat = bool(of_chats) and any(self._filled(table[index], of_chats) for index in range(len(table)))

    def check(self, row: Row) -> None:
        for name in self._filled(row, REFUSED):
            raise LitRLError(f"the column {self._columns[name]!r} {REFUSED[name]} {OR_RENAME}")
        for name in self._filled(row, PREFERENCES):
            raise LitRLError(
                f"the column {self._columns[name]!r} is one side of a preference, and Supervised learns from no "
                f"comparison. To imitate the better side, name it as reference_column or prompt_column. {OR_RENAME}"
            )
        for name, verdict in self._filled(row, VERDICTS).items():
            require(
                str(verdict).strip().lower() not in ("false", *["0"] * (name == "kto_tag")),
                f"{self._columns[name]!r} marks the row as a bad example, which Supervised would imitate. Remove such "
                "rows, or rename the column if it means something else.",
            )
        require(
            self._only(row, TOOLS) is None or read_schemas(row["tools"]),
            f"'tools' or 'functions' holds no JSON schemas, so the policy would not see it. {OR_RENAME}",
        )

    def reply(self, row: Row) -> Any:
        return self._only(row, REPLIES)

    def input(self, row: Row) -> list[str]:
        """Return what Alpaca's layout puts on the line after the instruction, if there is any."""
        return [str(cell) for cell in self._filled(row, ["input"]).values()]

    def prompt_to_play(self, row: Row, prompt: Prompt, as_chat: bool) -> Prompt:
        """Return the prompt with the row's input, system message and earlier turns."""
        if isinstance(prompt, str):
            prompt = "\n".join([prompt, *self.input(row)])
        if not (context := self._filled(row, [*SYSTEMS, "history"])):
            return prompt
        require(
            as_chat or isinstance(prompt, list),
            f"the column {self._columns[next(iter(context))]!r} belongs in a chat, and the prompt is text. Set "
            "as_chat, or rename the column if it means something else.",
        )
        opening, rest = self.complete(row, prompt, [])
        return read_messages([*opening, *rest])

    def complete(self, row: Row, prompt: Prompt, rest: list[Message]) -> tuple[Prompt, list[Message]]:
        """Return a demonstration's prompt and what follows it, with the row's system message and earlier turns."""
        if not (prompt and self._needs_chat):
            return prompt, rest
        messages = as_messages(prompt)
        opening, messages = (messages[:1], messages[1:]) if messages[0]["role"] == "system" else ([], messages)
        if (system := self._only(row, SYSTEMS)) is not None:
            require(isinstance(system, str), f"the column 'system' must hold text, not {system!r:.80}. {OR_RENAME}")
            require(
                not opening or content_of(opening[0]) == system,
                "the column 'system' differs from the chat's own system message. Keep one of the two.",
            )
            opening = [{"role": "system", "content": system}]
        if history := self._history(row):  # Its replies are imitated too.
            context = [{**message, "weight": 0} for message in messages]
            return [*opening, *read_messages(history[:1])], [*history[1:], *context, *rest]
        return [*opening, *messages], rest

    def _history(self, row: Row) -> list[Message]:
        given = self._filled(row, ["history"]).get("history", [])
        history: Any = parse_cell(given) if isinstance(given, str) else given
        require(
            isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history),
            f"the column 'history' must list [question, reply] pairs, not {given!r:.80}. {OR_RENAME}",
        )
        roles = "user", "assistant"
        return [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]

    def _only(self, row: Row, names: Collection[str]) -> Any:
        """Return the cell of whichever of these columns is filled. They are names for one thing."""
        filled = self._filled(row, names)
        first, *others = filled.values() or [None]
        require(all(other == first for other in others), f"the columns {list(filled)} differ. Keep one of them.")
        return first

    def _filled(self, row: Row, names: Collection[str]) -> dict[str, Any]:
        cells = {name: row.get(self._columns[name]) for name in names if name in self._columns}
        return {name: cell for name, cell in cells.items() if not _is_empty(cell, name in TEXTS)}


def _is_empty(cell: Any, is_text: bool) -> bool:
    if isinstance(cell, str):
        return not cell.strip() or (cell.strip() == "[]" and not is_text)  # Lists are often stored as text.
    return cell is None or (hasattr(cell, "__len__") and not len(cell))
