"""Makes a `Sample` of each row: finds its prompt and references, and applies the template and the system prompt."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lit_rl.chat.messages import as_messages
from lit_rl.chat.schemas import without_nulls
from lit_rl.data.fingerprints import words_of
from lit_rl.data.formats.conversations import is_conversation, is_sharegpt, opening_length, read_messages
from lit_rl.data.formats.csv_files import parse_cell
from lit_rl.data.layouts import CHATS, QUESTIONS, OtherColumns
from lit_rl.data.pictures import RowPictures, has_picture_parts
from lit_rl.data.table import Row, Table, fold
from lit_rl.errors import LitRLError, require, warn
from lit_rl.types import Message, Prompt, Sample, pictures_in

# Only {name} is a field, so that most LaTeX and JSON need no escaping. {{name}} gives a literal {name}.
FIELD = re.compile(r"\{(\{(?:[^\W\d][\w .-]*)?\})\}|\{([^\W\d][\w .-]*)\}")
LATEX_ARGUMENT = re.compile(r"\\[A-Za-z]+\{[^\W\d][\w .-]*\}")  # \boxed{answer} would give the answer away.
LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
LIKELY_PROMPTS = ("question", "problem", "instruction", "query", "input", "text")
USUAL_REFERENCES = ("references", "reference", "answer", "solution", "ground_truth", "reward_model.ground_truth")
NO_OPENING = "the conversation has no message before the assistant's. Add a user or system message."

COMPLETION = "completion"
UNPLACED = "pictures of a text prompt"  # This is a row's key for them, until the prompt is made.

ColumnPath = tuple[str, ...]


@dataclass(frozen=True)
class PromptOptions:
    """The arguments of `RLDataModule` that say how a row becomes a sample."""

    prompt_column: str = "prompt"
    prompt_template: str | None = None
    system_prompt: str | None = None
    as_chat: bool = False
    reference_column: str | list[str] | None = None
    continue_final_message: bool = False
    image_column: str | list[str] | None = None
    fetch_images: bool = False

    @property
    def fields(self) -> list[str]:
        """Return what the prompt is made of."""
        if self.prompt_template is None:
            return [self.prompt_column]
        return list(dict.fromkeys(field for _, field in FIELD.findall(self.prompt_template) if field))


class Samples:
    """A table's rows as samples, made when they are asked for."""

    imitated = False  # whether the rows are demonstrations

    def __init__(self, table: Table, options: PromptOptions, has_environment: bool = False) -> None:
        self.table = table
        self._options = options
        self.has_environment = has_environment
        self.recorded = is_recorded(table)  # They are scored conversations, whose openings are the prompts.
        templated = options.prompt_template is not None
        require(
            not self.recorded or not (templated or options.system_prompt),
            f"{table.name} holds recorded episodes, whose prompts are fixed. Remove prompt_template and system_prompt.",
        )
        if latex := LATEX_ARGUMENT.search(options.prompt_template or ""):
            raise LitRLError(
                f"prompt_template would fill {latex[0]} from a column. To keep it as it is, double its braces. To fill "
                "it, put a space before them."
            )
        self._fields = {field: self._path(field, "prompt_template") for field in options.fields if templated}
        self._prompt_path = () if templated else self._find_prompt()
        self.pictures = RowPictures(table, options.image_column, options.fetch_images)
        shown = self.pictures.columns if self._prompt_path or templated else []  # Else they are the environment's.
        if shown:  # Only a chat can hold a picture, and the rows without one should look alike.
            self._options = replace(self._options, as_chat=True)
        self._reference_paths = self._find_references()
        self.reference_columns = [path[0] for path in self._reference_paths]
        # Beside a `prompt`, as in TRL's and verl's layouts, or a template, all other columns are only metadata.
        self._is_laid_out = fold(".".join(self._prompt_path)) in (*CHATS, *QUESTIONS) and not self.recorded
        # A column that has the prompt inside it may have more that rewards need.
        hidden = {"evaluation_result", *shown, *(self._prompt_path if len(self._prompt_path) == 1 else ())}
        self.columns = tuple(column for column in table.columns if column not in hidden)  # the metadata's keys

    def __getitem__(self, index: int) -> Sample:
        row = self.row(index)
        return Sample(
            id=row["id"] if isinstance(row.get("id"), int | str) else index,
            prompt=self.prompt(index, row),
            references=self._references(row),
            metadata={column: row.get(column) for column in self.columns},
        )

    def row(self, index: int) -> Row:
        """Return the table's row with its pictures read, and in their places if it has messages."""
        row = self._parsed(index)
        try:
            pictures = self.pictures.read(index, row)
            chat = cell_at(row, self._prompt_path)
            rest = row[COMPLETION] if self.imitated and is_conversation(row.get(COMPLETION)) else []
            if not (pictures or has_picture_parts(chat) or has_picture_parts(rest)):
                return row
            if not is_conversation(chat):
                return row | {UNPLACED: pictures} if pictures else row
            placed = self.pictures.place(index, chat + rest, pictures)
        except LitRLError as error:
            raise self.table.error(index, error) from None
        row = _with_cell(row, self._prompt_path, placed[: len(chat)])
        return row | {COMPLETION: placed[len(chat) :]} if rest else row

    def _parsed(self, index: int) -> Row:
        """Return the table's row, with the messages and tools that a CSV can hold only as text made lists again."""
        row = self._cells(index)
        if isinstance(tools := row.get("tools"), str) and "{'" in tools[:20] and self.table.has_text_cells(index):
            row["tools"] = parse_cell(tools) or tools  # pandas writes a list in Python's spelling.
        if "tools" in row:
            row["tools"] = without_nulls(row["tools"])
        column = self._prompt_path[0] if len(self._prompt_path) == 1 else ""
        if not (column and isinstance(text := row.get(column), str) and text.lstrip()[:1] == "["):
            return row
        if self.table.has_text_cells(index) and is_conversation(messages := parse_cell(text)):
            row[column] = messages
            if isinstance(tools := row.get("tools"), str) and isinstance(schemas := parse_cell(tools), list):
                row["tools"] = schemas
        elif LIKE_MESSAGES.match(text):
            warn(
                f"{self.table.where(index)}: the prompt starts like a list of messages, but is used as plain text. "
                "If it is a chat, give it as a whole list, not as text.",
                topic=f"messages as text in {self.table.name}",
            )
        return row

    def prompt(self, index: int, row: Row) -> Prompt:
        system = self._options.system_prompt
        as_chat = bool(system or self._options.as_chat)
        try:
            prompt = self._own_prompt(index, row)
            if prompt and self._is_laid_out and not self.imitated:
                prompt = self._layout.prompt_to_play(row, prompt, as_chat)
            if prompt and UNPLACED in row:
                prompt = read_messages(self.pictures.place(index, as_messages(prompt), row[UNPLACED]))
        except LitRLError as error:
            raise self.table.error(index, error) from None
        if prompt and as_chat:
            prompt = as_messages(prompt)
        if system and isinstance(prompt, list) and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        return prompt

    def reader_of(self, column: str) -> Callable[[int], Any] | None:
        """Return a function from a row's number to its cell, if the column exists. Dots reach inside one."""
        path = self._find_path(column)
        return (lambda index: cell_at(self.table[index], path)) if path else None

    def words(self, row: Row, prompt: Prompt) -> list[Any]:
        """Return the row's own part in its prompt, without what `prompt_template` and `system_prompt` add."""
        if self._fields:
            return [*(str(cell_at(row, path)).strip() for path in self._fields.values()), *pictures_in(prompt)]
        added = {"role": "system", "content": self._options.system_prompt}
        return words_of(prompt[1:] if prompt[:1] == [added] else prompt)

    @cached_property
    def _layout(self) -> OtherColumns:
        prompt_columns = [path[0] for path in (self._prompt_path, *self._fields.values()) if path]
        named_references = self.reference_columns if self._options.reference_column else []
        return OtherColumns(self.table, prompt_columns + self.pictures.columns, named_references)

    def _cells(self, index: int) -> Row:
        return self.table[index]

    def _references(self, row: Row) -> tuple[str, ...]:
        return tuple(text for path in self._reference_paths for text in texts_of(cell_at(row, path)))

    def _own_prompt(self, index: int, row: Row) -> Prompt:
        if self._options.prompt_template is not None:
            return FIELD.sub(lambda match: match[1] or self._fill(match[2], row), self._options.prompt_template)
        value = cell_at(row, self._prompt_path) if self._prompt_path else None
        if self.recorded:
            require(value and isinstance(value, list), "a recorded episode needs a list of messages in 'messages'.")
        if isinstance(value, str) and value.strip():
            return value
        if value is None or isinstance(value, str) or value == []:
            name = ".".join(self._prompt_path)
            require(self.has_environment, f"{name!r} is empty or absent. Fill it, or remove the row.")
            return ""
        messages = read_messages(value)
        if self.recorded:
            messages = messages[: opening_length(value)]
        elif self._is_answered(messages, is_sharegpt(value[-1])):
            messages.pop()  # The policy is to write that itself.
        require(messages, NO_OPENING)
        return messages

    def _is_answered(self, chat: list[Message], sharegpt: bool) -> bool:
        """Tell whether the chat ends with its answer, and not with the first words of a turn to continue."""
        name = self._prompt_path[-1]
        whole = name == "messages" or (self._options.prompt_column == "prompt" and fold(name) == "conversations")
        return chat[-1]["role"] == "assistant" and (whole or sharegpt) and not self._options.continue_final_message

    def _fill(self, field: str, row: Row) -> str:
        value = cell_at(row, self._fields[field])
        if value is None or (len(self._fields) == 1 and not str(value).strip()):
            raise LitRLError(f"prompt_template needs {field!r}, which this row lacks. Fill it, or remove the row.")
        if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
            raise LitRLError(f"{field!r} holds messages, and prompt_template needs text. Use system_prompt instead.")
        return str(value)

    def _find_prompt(self) -> ColumnPath:
        name = self._options.prompt_column
        table = self.table
        if self.recorded:
            return ("messages",)
        if path := self._find_path(name) or (name == "prompt" and self._find_path("messages")):
            return path
        if name == "prompt" and self.has_environment:
            require(
                not self._options.system_prompt,
                f"{table.name} has no prompts to put system_prompt before. Have the environment's reset give it.",
            )
            return ()
        if name == "prompt" and (path := self._find_path("conversations")):
            return path
        likely = filter(None, map(table.find_column, ("prompt", *LIKELY_PROMPTS)))
        raise table.missing_column(name, "prompt_column", likely)

    def _find_references(self) -> list[ColumnPath]:
        names = self._options.reference_column
        if names is None:
            return [path for name in USUAL_REFERENCES if (path := self._find_path(name))][:1]
        paths = [self._path(name, "reference_column") for name in ([names] if isinstance(names, str) else names)]
        require(
            "references" not in self.table.columns or paths == [("references",)],
            f"{self.table.name} has a column 'references', which rewards would get instead of reference_column. "
            "Rename it.",
        )
        return paths

    def _path(self, name: str, setting: str) -> ColumnPath:
        if path := self._find_path(name):
            return path
        raise self.table.missing_column(name, setting)

    def _find_path(self, name: str) -> ColumnPath | None:
        """Find a column, or a key inside one if the name has dots."""
        if column := self.table.find_column(name):
            return (column,)
        first, *keys = name.split(".")
        column = self.table.find_column(first)
        if column and any(cell_at(self.table[index], (column, *keys)) is not None for index in range(len(self.table))):
            return (column, *keys)
        return None


def is_recorded(table: Table) -> bool:
    return {"messages", "evaluation_result"} <= set(table.columns) and any(
        table[index].get("evaluation_result") is not None for index in range(len(table))
    )


def cell_at(value: Any, path: ColumnPath) -> Any:
    for key in path:
        value = parse_cell(value) if isinstance(value, str) else value
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _with_cell(value: Any, path: ColumnPath, cell: Any) -> Any:
    if not path:
        return cell
    value = parse_cell(value) if isinstance(value, str) else value
    return value | {path[0]: _with_cell(value[path[0]], path[1:], cell)}


def texts_of(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value]) if item not in (None, "")]
