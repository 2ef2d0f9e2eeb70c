"""A tokenizer's chat template as text: what it writes around a turn, and stand-ins for what it lacks.

Templates are arbitrary programs, so everything here is found by rendering a marked conversation and reading the result.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

from lit_rl.chat.calls import Call
from lit_rl.chat.messages import is_result, plain, with_arguments_as_json, with_calls_as_text, with_results_as_text
from lit_rl.chat.parts import OPENER, split
from lit_rl.errors import LitRLError, require
from lit_rl.types import Message

MARK = "Zq7mark7qZ"  # letters and digits survive a template's trimming and escaping
QUESTION: Message = {"role": "user", "content": "Zq7question7qZ"}
ANSWER: Message = {"role": "assistant", "content": MARK}
RESULT: Message = {"role": "tool", "name": "tool", "tool_call_id": "call00000", "content": "Zq7result7qZ"}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
FUNCTION = {"name": "Zq7tool7qZ", "description": "x", "parameters": PARAMETERS}

TOOLS_INSTRUCTION = "You can call these tools:\n<tools>\n{}\n</tools>\nTo call one, write:\n{}"
HERMES_CALL = """\
<tool_call>
{"name": "the tool's name", "arguments": {"an argument's name": "its value"}}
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
        """The conversation's text. Nothing about tools is silently left out.

        With `prompt`, the assistant writes next: in a new turn, or after the words with which the messages end.
        """
        return self._render(messages, tools, prompt, prompt and self._continues)

    def after_turn(self, history: list[Message], reply: list[Message], tools: list[dict] | None) -> str:
        """All that follows an assistant turn's own words: its closing marker, the reply and the generation prompt.

        Marks stand in for the assistant's turns, so it doesn't matter how the template rewrites them. Most of the
        history is left out, unless the template has been seen to need it.
        """
        return self._after_turn(history if self._needs_history else _abridged(history), reply, tools)

    @cached_property
    def generation_prompt(self) -> str:
        """All that comes between a question and the assistant's first token."""
        return self._try([QUESTION], prompt=True).rpartition(QUESTION["content"])[2]

    def without_opening_tag(self, words: str) -> str:
        """An assistant's words, less the tag at their start if the generation prompt writes that already."""
        tag = re.match(rf"\s*({OPENER})\s*", words)
        return words[tag.end() :] if tag and self.generation_prompt.rstrip().endswith(tag[1]) else words

    @cached_property
    def turn_start(self) -> str:
        """What the model itself must write between the generation prompt and its words. Mostly nothing."""
        prompt, turn = self.render([QUESTION]), self.render([QUESTION, ANSWER, QUESTION]).partition(MARK)[0]
        return turn.removeprefix(prompt) if turn.startswith(prompt) else ""

    @cached_property
    def turn_end(self) -> str:
        """What follows an assistant's words, through the token that ends its turn. Empty if no token does."""
        last = self.render([QUESTION, ANSWER], prompt=False).partition(MARK)[2]
        inner = self._after_turn([QUESTION], [QUESTION], None).partition(QUESTION["content"])[0]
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
            text = self.render([QUESTION, ANSWER, RESULT]).rpartition(MARK)[2]
            if self.turn_end and text.startswith(self.turn_end):
                return ""
            return next((marker for marker in self._markers_in(text) if text.startswith(marker)), "")
        if not self._shows_called_results:
            return ""
        turn = [QUESTION, _calling([RESULT])]
        last, inner = (self._markers_in(self._try(each).rpartition(MARK)[2]) for each in (turn, [*turn, RESULT]))
        return next(iter(inner[len(last) - 1 :]), "") if last else ""

    @property
    def _continues(self) -> bool | str:
        return self.arguments.get("continue_final_message", True)

    def _render(self, messages: list[Message], tools: list[dict] | None, prompt: bool, continues: bool | str) -> str:
        require(
            self.exists,
            "The prompt is a list of messages, but the tokenizer has no chat template. "
            "Use text prompts, an instruction-tuned model, or set tokenizer.chat_template.",
        )
        messages = [plain(message) for message in messages]
        instructed = tools and not self._shows_tools
        if any("tool_calls" in m for m in messages) and not (self._own_call if instructed else self._shows_calls):
            messages = [with_calls_as_text(message) for message in messages]
        if any(map(is_result, messages)) and not self._shows_results:
            messages = with_results_as_text(messages, unless_called=self._shows_called_results)
        if tools and instructed:
            messages, tools = self._with_instruction(messages, tools), None
        elif tools and any("function" not in tool for tool in tools) and not self._shows_flat_tools:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        try:
            if continues and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
                return self._continued(messages, tools, continues)
            return self._apply(messages, tools, add_generation_prompt=prompt)
        except Exception as error:  # a template can raise anything
            roles = ", ".join(message["role"] for message in messages)
            raise LitRLError(f"The chat template refused messages with the roles [{roles}]: {error}") from error

    def _continued(self, messages: list[Message], tools: list[dict] | None, field: bool | str) -> str:
        *earlier, last = messages
        words = last["content"]
        if not words and last.get("reasoning_content"):
            field = "reasoning_content"
        elif not words or re.match(rf"\s*(?:{OPENER})", words):  # templates drop, close or repeat a thought's tags
            return self._apply(earlier, tools, add_generation_prompt=True) + self.without_opening_tag(words)
        return self._apply(messages, tools, continue_final_message=field)

    def _after_turn(self, history: list[Message], reply: list[Message], tools: list[dict] | None) -> str:
        opening, replies = _exchanges(history)
        messages = list(opening)
        for earlier in replies:
            if earlier or not self._continues:  # else those were the next turn's first words
                messages += [self._turn_before(earlier), *earlier]
        turn = self._turn_before(reply) if reply and is_result(reply[0]) and self._end_of_calls else ANSWER
        messages += [turn, *reply]
        text = self._render(messages, tools, True, bool(reply) and self._continues)
        require(MARK in text, "The chat template leaves out assistant turns, so it can't hold an episode.")
        after = text.rpartition(MARK)[2]
        return after if turn is ANSWER else after[after.index(self._end_of_calls) :]

    def _turn_before(self, reply: list[Message]) -> Message:
        """A stand-in that the reply may follow. Mistral's roles alternate only if results follow calls."""
        results = list(takewhile(is_result, reply))
        if not results or (len(results) < len(reply) and self._shows_results):
            return ANSWER
        return _calling(results if self._shows_several_calls else results[:1])

    def _markers_in(self, text: str) -> list[str]:
        markers = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in text]
        return sorted(markers, key=lambda marker: (text.index(marker), -len(marker)))

    def _apply(self, messages: list[Message], tools: list[dict] | None, **ending: bool | str) -> str:
        if any("tool_calls" in message for message in messages) and self._wants_json:
            messages = list(map(with_arguments_as_json, messages))
        return self._call_template(messages, tools, **ending)

    def _call_template(self, messages: list[Message], tools: list[dict] | None = None, **ending: bool | str) -> str:
        arguments = {**self.arguments, "add_generation_prompt": False, "continue_final_message": False, **ending}
        if tools:
            arguments["tools"] = tools
        return self.tokenizer.apply_chat_template(messages, **arguments | {"tokenize": False})

    def _try(self, messages: list[Message], tools: list[dict] | None = None, prompt: bool = False) -> str:
        try:
            return self._apply(messages, tools, add_generation_prompt=prompt)
        except Exception:  # refusing is one way of not showing
            return ""

    @cached_property
    def _end_of_calls(self) -> str:
        """The marker between a turn's calls and their results. Empty if there is none to find that place by."""
        between, shown, _ = self._try([QUESTION, _calling([RESULT]), RESULT]).partition(RESULT["content"])
        end = self.call_end or self.turn_end
        return end if shown and MARK in between and end in between.rpartition(MARK)[2] else ""

    @cached_property
    def _needs_history(self) -> bool:
        """Whether what follows a turn depends on the turns long before it, as when they are numbered."""

        def after(history: list[Message], reply: Message) -> str | None:
            try:
                return self._after_turn(history, [reply], None)
            except LitRLError:
                return None

        history = [QUESTION]
        for earlier in (QUESTION, RESULT, RESULT, QUESTION, QUESTION, RESULT):
            history = [*history, ANSWER, earlier]
            short = _abridged(history)
            if short != history and any(after(history, each) != after(short, each) for each in (QUESTION, RESULT)):
                return True
        return False

    @cached_property
    def _wants_json(self) -> bool:
        """Whether it takes a call's arguments only as JSON text, as DeepSeek's do."""
        try:
            self._call_template([QUESTION, _calling([RESULT])])
        except Exception:
            return True
        return False

    @cached_property
    def _shows_system(self) -> bool:
        return MARK in self._try([{"role": "system", "content": MARK}, QUESTION])

    @cached_property
    def _shows_tools(self) -> bool:
        return "Zq7tool7qZ" in self._try([QUESTION], [{"type": "function", "function": FUNCTION}])

    @cached_property
    def _shows_flat_tools(self) -> bool:
        return "Zq7tool7qZ" in self._try([QUESTION], [FUNCTION])

    @cached_property
    def _shows_calls(self) -> bool:
        return MARK in self._try([QUESTION, _calling([RESULT])])

    @cached_property
    def _shows_several_calls(self) -> bool:
        return MARK in self._try([QUESTION, _calling([RESULT, RESULT])])

    @cached_property
    def _shows_results(self) -> bool:
        return RESULT["content"] in self._try([QUESTION, ANSWER, RESULT])

    @cached_property
    def _shows_called_results(self) -> bool:
        return self._shows_calls and RESULT["content"] in self._try([QUESTION, _calling([RESULT]), RESULT])

    @cached_property
    def _own_call(self) -> str:
        """An example of a call as the template writes it. Empty if it writes none that can be read."""
        call = Call("tool_name", {"argument_name": "its value"})
        turn = {**_calling([]), "tool_calls": [{"type": "function", "id": "call00000", "function": vars(call)}]}
        parts = split(self._try([QUESTION, turn]).rpartition(QUESTION["content"])[2])
        return next((part.text for part in parts if part.calls == [call]), "")

    def _with_instruction(self, messages: list[Message], tools: list[dict]) -> list[Message]:
        schemas = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        text = TOOLS_INSTRUCTION.format(schemas, self._own_call or HERMES_CALL)
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
        if self._shows_system:
            return [{"role": "system", "content": text}, *messages]
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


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


def _exchanges(history: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    """What comes before the assistant's first turn, and the reply to each of its turns."""
    turns = [*(place for place, message in enumerate(history) if message["role"] == "assistant"), len(history)]
    return history[: turns[0]], [history[turn + 1 : end] for turn, end in pairwise(turns)]


def _abridged(history: list[Message]) -> list[Message]:
    """The opening, the last turn that tools answered and the last that anyone else did."""
    opening, replies = _exchanges(history)
    last = {is_result(reply[0]): place for place, reply in enumerate(replies) if reply}
    return [*opening, *(message for place in sorted(last.values()) for message in (ANSWER, *replies[place]))]
