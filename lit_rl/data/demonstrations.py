"""Reads rows as demonstrations for a `Supervised` loss: where each one's prompt ends, and what is imitated after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from lit_rl.chat.messages import as_messages, content_of, needs_template
from lit_rl.data.formats.conversations import (
    is_action,
    is_conversation,
    is_sharegpt,
    opening_length,
    read_demonstration,
    read_messages,
)
from lit_rl.data.formats.csv_files import parse_cell
from lit_rl.data.layouts import find_question
from lit_rl.data.prompts import Prompts
from lit_rl.data.recorded import Transcripts
from lit_rl.data.samples import COMPLETION, NO_OPENING, ColumnPath, PromptOptions, Samples, cell_at, texts_of
from lit_rl.data.table import Row, Table
from lit_rl.errors import require
from lit_rl.types import Message, Prompt, Step


@dataclass(frozen=True)
class Imitation:
    """What the data needs to know of a module that learns from demonstrations."""

    tools: list[dict] | None  # its environment's schemas, which the policy is then shown just as when it plays
    plays: bool  # whether it can score episodes, so that held-out rows are prompts to play


class ImitatedSamples(Samples):
    """Samples of demonstrations, whose prompt is all that comes before the first turn that is imitated."""

    imitated = True

    def __init__(self, table: Table, options: PromptOptions, has_environment: bool, tools: list[dict] | None) -> None:
        super().__init__(table, options, has_environment)
        self._tools = tools
        if tools:
            self._options = replace(self._options, as_chat=True)
        if "tools" not in self.columns and (tools or "functions" in self.columns):
            self.columns += ("tools",)

    def demonstrated(self, index: int, row: Row) -> list[Message]:
        """Return what follows the prompt: the rest of the row's chat, or else its reply or its first reference."""
        return self._demonstration(index, row)[1]

    def _cells(self, index: int) -> Row:
        row = self.table[index]
        if self._tools:
            return row | {"tools": self._tools, "functions": None}
        if row.get("tools") is None and "functions" in row:  # That is OpenAI's older name for them.
            return row | {"tools": row["functions"]}
        return row

    def _own_prompt(self, index: int, row: Row) -> Prompt:
        return self._demonstration(index, row)[0]

    def _demonstration(self, index: int, row: Row) -> tuple[Prompt, list[Message]]:
        self._layout.check(row)
        reply = self._reply(index, row)
        rest = reply or _as_reply(self._references(row))
        given: Any = cell_at(row, self._prompt_path) if self._prompt_path else None
        if not is_conversation(given):
            return self._layout.complete(row, self._text_prompt(index, row), rest)
        chat = read_demonstration(given)
        answered = self._is_answered(chat, is_sharegpt(given[-1]))
        if answered and reply:
            require(
                content_of(reply[-1]).strip() in chat[-1]["content"],
                "the chat ends with an assistant's message, and the row's 'completion', 'response' or 'output' differs "
                "from it. Remove the one that is not to be imitated.",
            )
        start = opening_length(chat)
        if start < len(chat) and not texts_of(row.get(COMPLETION)) and self._is_whole(chat, answered, reply, rest):
            opening, rest = chat[:start], chat[start:]
        else:
            opening = chat[:-1] if answered else chat
        require(opening, NO_OPENING)
        return self._layout.complete(row, read_messages(opening), rest)

    def _is_whole(self, chat: list[Message], answered: bool, reply: list[Message], rest: list[Message]) -> bool:
        """Tell whether a chat with turns is itself the demonstration, and no few-shot prompt for another column."""
        if answered or not rest:
            return True
        require(
            chat[-1]["role"] != "assistant" or self._options.continue_final_message,
            "the prompt ends with an assistant's message, and the row has a reference too. To imitate the message, "
            "name its column 'messages'. To have the reference continue it, name the reference's 'completion'.",
        )
        return chat[-1]["role"] == "tool" and not reply

    def _reply(self, index: int, row: Row) -> list[Message]:
        reply = row[COMPLETION] if texts_of(row.get(COMPLETION)) else self._layout.reply(row)
        parsed: Any = parse_cell(reply) if isinstance(reply, str) and self.table.has_text_cells(index) else reply
        if is_conversation(messages := [parsed] if isinstance(parsed, dict) else parsed):
            return read_demonstration(messages)
        return _as_reply(texts_of(reply))

    def _text_prompt(self, index: int, row: Row) -> Prompt:
        if not (more := self._layout.input(row)):
            return super()._own_prompt(index, row)
        require(not self._fields, "prompt_template leaves out the column 'input'. Add {input}, or remove the column.")
        return "\n".join([*texts_of(cell_at(row, self._prompt_path)), *more])

    def _find_prompt(self) -> ColumnPath:
        if self._options.prompt_column != "prompt":
            return super()._find_prompt()
        chat = self._find_path("messages") or self._find_path("conversations")
        if chat and COMPLETION not in self.table.columns:  # A `prompt` beside it often repeats its first message.
            return chat
        if not (chat or self._find_path("prompt")) and (question := find_question(self.table)):
            self._options = replace(self._options, as_chat=True)  # The trainers with this layout do so too.
            return (question,)
        return super()._find_prompt()


class Demonstrations(Transcripts):
    """Episodes without rewards, each in a group of its own."""

    def __init__(self, prompts: Prompts) -> None:
        self._shown: set[tuple[str, str, bool]] = set()  # Each is a role, its field, and whether it comes first.
        self._reasons = False
        super().__init__(prompts)

    def _row(self, index: int) -> Row:
        samples = cast(ImitatedSamples, self.prompts.samples)
        row = samples.row(index)
        prompt = samples.prompt(index, row)
        require(prompt, "a demonstration needs a prompt of its own, since no environment opens it. Add one.")
        return self._conversation(prompt, samples.demonstrated(index, row))

    def _conversation(self, prompt: Prompt, rest: list[Message]) -> Row:
        require(
            isinstance(prompt, list) or not (rest[1:] or any(map(needs_template, rest))),
            "the prompt is text, but its completion has several messages, tool calls or reasoning. Set as_chat.",
        )
        # A weight of 0 marks the assistant's turns in a few-shot prompt as context.
        return {"messages": [*({**message, "weight": 0} for message in as_messages(prompt)), *rest]}

    def _check(self, row: Row, steps: list[Step]) -> None:
        messages = read_messages(row["messages"])
        if not self._reasons and any(is_action(each) and each.get("reasoning_content") for each in row["messages"]):
            self._encode_turn.require_room_for_reasoning()
            self._reasons = True
        for place, message in enumerate(messages):
            if message["role"] not in ("user", "assistant", "tool"):
                self._check_shown(messages[: place + 1], "content")
            if message["role"] != "tool" and message.get("name"):
                self._check_shown(messages[: place + 1], "name")
        require(
            steps,
            "Supervised has nothing to imitate here. Give the row `messages` with an assistant's turn, or a "
            "`completion`, or a reference answer (see reference_column).",
        )

    def _check_shown(self, messages: list[Message], field: str) -> None:
        """Raise unless the template shows this field of the last message. Templates skip what they don't know."""
        *earlier, last = messages
        if (kind := (last["role"], field, not earlier)) in self._shown:
            return
        question = [{"role": "user", "content": "a"}] * (last["role"] != "user")
        one, other = (self.prompts.chat.chat_input([*earlier, last | {field: x}, *question], None, None) for x in "ab")
        require(
            one != other,
            f"the chat template leaves out the {field!r} of a message with the role {last['role']!r}, so the policy "
            "would not see it. Remove it, or move its text into the content of a user's or an assistant's message.",
        )
        self._shown.add(kind)


def _as_reply(texts: Sequence[str]) -> list[Message]:
    return as_messages(texts[0], "assistant") if texts else []
