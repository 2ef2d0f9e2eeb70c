"""A tokenizer's chat template as text: what it writes around a turn, and stand-ins for what it lacks.

Templates are arbitrary programs, so everything here is found by rendering a marked conversation and reading the result.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from lit_rl.chat.parts import OPENER, TAGS
from lit_rl.errors import LitRLError, require
from lit_rl.types import Message

MARK = "Zq7mark7qZ"  # letters and digits survive a template's trimming and escaping
QUESTION: Message = {"role": "user", "content": "Zq7question7qZ"}
ANSWER: Message = {"role": "assistant", "content": MARK}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # as templates variously call it
RESULT: Message = {"role": "tool", "name": "tool", "tool_call_id": "call00000", "content": "Zq7result7qZ"}

TOOLS_INSTRUCTION = """\
You can call these tools:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class Template:
    """The chat template of `tokenizer`, called with `arguments`."""

    tokenizer: Any
    arguments: Mapping[str, Any]

    @property
    def exists(self) -> bool:
        return bool(self.tokenizer.chat_template or self.arguments.get("chat_template"))

    def render(self, messages: list[Message], tools: list[dict] | None = None, *, prompt: bool = True) -> str:
        """The conversation's text, with the generation prompt if `prompt`. Nothing about tools is silently left out."""
        require(
            self.exists,
            "The prompt is a list of messages, but the tokenizer has no chat template. "
            "Use text prompts, an instruction-tuned model, or set tokenizer.chat_template.",
        )
        messages = [_plain(message) for message in messages]
        instructed = tools and not self._shows_tools
        if any("tool_calls" in message for message in messages) and (instructed or not self._shows_calls):
            messages = [_with_calls_as_text(message) for message in messages]
        if any(message["role"] == "tool" for message in messages) and not self._shows_results:
            messages = _with_calls(messages) if self._shows_called_results else _with_results_as_text(messages)
        if tools and instructed:
            messages, tools = self._with_instruction(messages, tools), None
        try:
            return self._apply(messages, tools, prompt)
        except Exception as error:  # a template can raise anything
            roles = ", ".join(message["role"] for message in messages)
            raise LitRLError(f"The chat template refused messages with the roles [{roles}]: {error}") from error

    def after_turn(self, history: list[Message], reply: list[Message], tools: list[dict] | None) -> str:
        """All that follows an assistant turn's own words: its closing marker, the reply and the generation prompt.

        A mark stands in for the turn, so it doesn't matter how the template rewrites that turn or earlier ones.
        """
        text = self.render([*history, ANSWER, *reply], tools)
        if reply and reply[0]["role"] == "tool" and not self._shows_results and self._shows_called_results:
            after_call = text.rpartition(MARK)[2]
            return after_call[max(after_call.find(self.call_end), 0) :]
        require(MARK in text, "The chat template leaves out assistant turns, so it can't hold an episode.")
        return text.rpartition(MARK)[2]

    @cached_property
    def header(self) -> str:
        """What an assistant turn follows in a prompt, before any tag that opens it. Empty if nothing tells."""
        try:
            prompt = self.render([QUESTION]).rpartition(QUESTION["content"])[2]
        except LitRLError:
            return ""
        header = re.split("|".join([OPENER, *map(re.escape, TAGS.values())]), prompt)[0]
        return (header.removeprefix(self.turn_end) if self.turn_end else header).strip()

    @cached_property
    def turn_start(self) -> str:
        """What the model itself must write between the generation prompt and its words. Mostly nothing."""
        prompt, turn = self.render([QUESTION]), self.render([QUESTION, ANSWER, QUESTION]).partition(MARK)[0]
        return turn.removeprefix(prompt) if turn.startswith(prompt) else ""

    @cached_property
    def turn_end(self) -> str:
        """What follows an assistant's words, through the token that ends its turn. Empty if no token does."""
        last = self.render([QUESTION, ANSWER], prompt=False).partition(MARK)[2]
        inner = self.after_turn([QUESTION], [QUESTION], None).partition(QUESTION["content"])[0]
        eos = self.tokenizer.eos_token
        if eos and eos in last and eos in inner:
            return last[: last.index(eos)] + eos
        for text in (last, inner):  # some templates close a turn only by opening the next
            if markers := self._markers_in(text):
                return text[: text.index(markers[0])] + markers[0]
        return ""

    @cached_property
    def call_end(self) -> str:
        """The token that ends a turn of tool calls, for templates that tell such turns apart. Else empty."""
        if self._shows_results:
            text = self.after_turn([QUESTION], [RESULT], None)
            if self.turn_end and text.startswith(self.turn_end):
                return ""
            return next((marker for marker in self._markers_in(text) if text.startswith(marker)), "")
        if not self._shows_called_results:
            return ""
        markers = self._markers_in(self._apply([QUESTION, _calling([RESULT])], None, False).rpartition(MARK)[2])
        return markers[-1] if markers else ""

    def _markers_in(self, text: str) -> list[str]:
        markers = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in text]
        return sorted(markers, key=lambda marker: (text.index(marker), -len(marker)))

    def _apply(self, messages: list[Message], tools: list[dict] | None, prompt: bool) -> str:
        arguments = {**self.arguments, "tokenize": False, "add_generation_prompt": prompt}
        if tools:
            arguments["tools"] = tools
        return self.tokenizer.apply_chat_template(messages, **arguments)

    def _shows(self, text: str, messages: list[Message], tools: list[dict] | None = None) -> bool:
        try:
            return text in self._apply(messages, tools, False)
        except Exception:  # refusing is one way of not showing
            return False

    @cached_property
    def _shows_system(self) -> bool:
        return self._shows(MARK, [{"role": "system", "content": MARK}, QUESTION])

    @cached_property
    def _shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
        function = {"name": MARK, "description": "x", "parameters": parameters}
        return self._shows(MARK, [QUESTION], [{"type": "function", "function": function}])

    @cached_property
    def _shows_calls(self) -> bool:
        return self._shows(MARK, [QUESTION, _calling([RESULT])])

    @cached_property
    def _shows_results(self) -> bool:
        return self._shows(RESULT["content"], [QUESTION, ANSWER, RESULT])

    @cached_property
    def _shows_called_results(self) -> bool:
        return self._shows_calls and self._shows(RESULT["content"], [QUESTION, _calling([RESULT]), RESULT])

    def _with_instruction(self, messages: list[Message], tools: list[dict]) -> list[Message]:
        text = TOOLS_INSTRUCTION.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
        if self._shows_system:
            return [{"role": "system", "content": text}, *messages]
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def text_of(message: Message) -> str:
    """A message's content, which OpenAI's format also allows to be null or a list of parts."""
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        return "".join(part["text"] for part in content)
    require(isinstance(content, str | None), f"A message's content must be text, not {content!r:.80}.")
    return content or ""


def _plain(message: Message) -> Message:
    """The message as templates expect it: text content, no null fields, and call arguments as a dict."""
    require(isinstance(message, Mapping) and "role" in message, f"A message needs a role: {message!r:.80}")
    plain: Message = {key: value for key, value in message.items() if value is not None}
    plain["content"] = text_of(message)
    for call in plain.pop("tool_calls", ()):
        function = dict(call.get("function", call))
        with suppress(KeyError, TypeError, ValueError):
            function["arguments"] = json.loads(function["arguments"])
        plain.setdefault("tool_calls", []).append({"type": "function", **call, "function": function})
    return plain


def _calling(results: list[Message]) -> Message:
    """A marked assistant turn with a call for each result."""
    calls = [
        {
            "type": "function",
            "id": result.get("tool_call_id", RESULT["tool_call_id"]),
            "function": {"name": result.get("name", "tool"), "arguments": {"x": MARK}},
        }
        for result in results
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _runs(messages: list[Message]) -> list[list[Message]]:
    return [list(run) for _, run in groupby(messages, key=lambda message: message["role"] == "tool")]


def _with_calls(messages: list[Message]) -> list[Message]:
    """For templates that show a result only after its call, since a sampled turn is text with no `tool_calls`."""
    adapted: list[Message] = []
    for run in _runs(messages):
        if run[0]["role"] == "tool" and adapted and "tool_calls" not in adapted[-1]:
            adapted[-1] = _calling(run)
        adapted += run
    return adapted


def _with_calls_as_text(message: Message) -> Message:
    rest = dict(message)
    calls = [
        json.dumps({key: call["function"].get(key) for key in ("name", "arguments")}, ensure_ascii=False)
        for call in rest.pop("tool_calls", ())
    ]
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return rest | {"content": "\n".join(filter(None, parts))}


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    """Each run of tool results as one user message, so that roles still alternate."""
    adapted: list[Message] = []
    for run in _runs(messages):
        if run[0]["role"] == "tool":
            text = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            run = [{"role": "user", "content": text}]
        adapted += run
    return adapted
