"""Finds what a chat template can show. Templates are arbitrary programs, so each is tried on marked conversations."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, cast

from lit_rl.chat.calls import ToolCall
from lit_rl.chat.messages import REASONING_KEYS, with_arguments_as_json
from lit_rl.chat.segments import split
from lit_rl.types import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MARK = "Zq7mark7qZ"  # Letters and digits survive a template's trimming and escaping.
SYSTEM: Message = {"role": "system", "content": MARK}
QUESTION: Message = {"role": "user", "content": "Zq7question7qZ"}
ANSWER: Message = {"role": "assistant", "content": MARK}
RESULT: Message = {"role": "tool", "name": "tool", "tool_call_id": "call00000", "content": "Zq7result7qZ"}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
FUNCTION = {"name": "Zq7tool7qZ", "description": "x", "parameters": PARAMETERS}
REPLIES = (QUESTION, RESULT, RESULT, QUESTION, QUESTION, RESULT)  # Each kind of reply follows each kind.
HISTORIES = list(accumulate(([ANSWER, reply] for reply in REPLIES), initial=[QUESTION]))
PICTURE = "\ufdd1"  # It marks a picture's place in a message's text, until the template is called.
TOOLS = [{"type": "function", "function": FUNCTION}]


def calling(results: list[Message]) -> Message:
    """Return a marked assistant turn with a call for each result."""
    calls = [
        {"type": "function", "id": each["tool_call_id"], "function": {"name": each["name"], "arguments": {"x": MARK}}}
        for each in (RESULT | result for result in results)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


CALLED = [QUESTION, calling([RESULT]), RESULT]


def _with_parts(message: Message) -> Message:
    texts = filter(None, re.split(f"({PICTURE})", message["content"]))
    parts = [{"type": "image"} if text == PICTURE else {"type": "text", "text": text} for text in texts]
    return message | {"content": parts or [{"type": "text", "text": ""}]}


class Probes:
    """Calls the chat template of `tokenizer` with `arguments`, and with no stand-ins for what it lacks.

    Attributes:
        sees: Whether the model can see pictures.
        generation_prompt: All that comes between a question and the assistant's first token.
        result_prompt: The same after a tool's result, where it often names no role.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any], sees: bool = False) -> None:
        self.tokenizer = tokenizer
        self.arguments = arguments
        self.sees = sees
        # DeepSeek's templates refuse a call unless its arguments are JSON text.
        self._wants_json = self._wants_parts = False
        if QUESTION["content"] not in self.attempt([QUESTION]):  # SmolVLM2's shows only content that is a list.
            self._wants_parts = QUESTION["content"] in self.attempt([_with_parts(QUESTION)])
        self._wants_json = not self.attempt(CALLED[:2])
        self.shows_system = MARK in self.attempt([SYSTEM, QUESTION])
        self.shows_tools = "Zq7tool7qZ" in self.attempt([QUESTION], TOOLS)
        self.shows_flat_tools = "Zq7tool7qZ" in self.attempt([QUESTION], [FUNCTION])
        self.shows_calls = MARK in self.attempt(CALLED[:2])
        self.shows_several_calls = MARK in self.attempt([QUESTION, calling([RESULT, RESULT])])
        self.shows_results = RESULT["content"] in self.attempt([QUESTION, ANSWER, RESULT])
        self.shows_called_results = self.shows_calls and RESULT["content"] in self.attempt(CALLED)
        self.generation_prompt = self.attempt([QUESTION], prompt=True).rpartition(QUESTION["content"])[2]
        self.result_prompt = self.attempt(CALLED, prompt=True).partition(RESULT["content"])[2]

    def markers_in(self, text: str) -> list[str]:
        markers = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in text]
        return sorted(markers, key=lambda marker: (text.index(marker), -len(marker)))

    def apply(self, messages: list[Message], tools: list[dict] | None, **ending: bool | str) -> str:
        if any("tool_calls" in message for message in messages) and self._wants_json:
            messages = list(map(with_arguments_as_json, messages))
        if self._wants_parts or self.sees:
            messages = [_with_parts(m) if self._wants_parts or PICTURE in m["content"] else m for m in messages]
        arguments: dict[str, Any] = {**self.arguments, "add_generation_prompt": False, "continue_final_message": False}
        arguments |= {**ending, "tokenize": False}
        if tools:
            arguments["tools"] = tools
        return cast(str, self.tokenizer.apply_chat_template(messages, **arguments))

    def attempt(self, messages: list[Message], tools: list[dict] | None = None, prompt: bool = False) -> str:
        try:
            return self.apply(messages, tools, add_generation_prompt=prompt)
        except Exception:  # Refusing is one way of not showing.
            return ""

    @cached_property
    def own_call(self) -> str:
        """Return an example of a call as the template writes it, or an empty string if none can be read."""
        call = ToolCall("tool_name", {"argument_name": "its value"})
        turn = {**calling([]), "tool_calls": [{"type": "function", "id": "call00000", "function": vars(call)}]}
        segments = split(self.attempt([QUESTION, turn]).rpartition(QUESTION["content"])[2])
        return next((segment.text for segment in segments if segment.calls == [call]), "")

    @cached_property
    def reasoning_tags(self) -> tuple[str, str] | None:
        """Return the added tokens that the template writes around reasoning, if it writes any."""
        thought = "Zq7thought7qZ"
        thinking, plain = (
            self.attempt([QUESTION, turn]).rpartition(QUESTION["content"])[2].partition(MARK)[0]
            for turn in (ANSWER | dict.fromkeys(REASONING_KEYS, thought), ANSWER)
        )
        before, _, after = thinking.partition(thought)
        openers = [marker for marker in self.markers_in(before) if before.rstrip().endswith(marker)]
        closers = [marker for marker in self.markers_in(after) if after.lstrip().startswith(marker)]
        # A tag that a plain turn has without its closer is one that opens every turn.
        if not (openers and closers) or (openers[0] in plain and closers[0] not in plain):
            return None
        return openers[0], closers[0]
