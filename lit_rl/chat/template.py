"""Renders a chat template, finds what it writes around a turn, and stands in for what it lacks."""

import json
import re
from contextlib import suppress
from functools import cached_property
from itertools import groupby, pairwise, takewhile

from lit_rl.chat.markers import Markers
from lit_rl.chat.messages import is_result, normalise, pieces_of, with_wrapped_calls
from lit_rl.chat.probes import (
    ANSWER,
    CALLED,
    FUNCTION,
    HISTORIES,
    MARK,
    PICTURE,
    QUESTION,
    RESULT,
    TOOLS,
    Probes,
    calling,
)
from lit_rl.chat.segments import OPENER, without_opener
from lit_rl.errors import LitRLError, require
from lit_rl.types import Message, pictures_in

TOOLS_INSTRUCTION = "You can call these tools:\n<tools>\n{}\n</tools>\nTo call one, write:\n{}"
HERMES_CALL = """\
<tool_call>
{"name": "the tool's name", "arguments": {"an argument's name": "its value"}}
</tool_call>"""
BLIND = (
    "A message has a picture, and the policy has no vision tower to see it with. Name a vision-language model, or "
    "remove the pictures."
)


class Template:
    """Renders conversations with the chat template that `probes` has tried out."""

    def __init__(self, probes: Probes) -> None:
        self.probes = probes
        self.markers = Markers(probes)
        self.exists = bool(probes.tokenizer.chat_template or probes.arguments.get("chat_template"))
        self._continues: bool | str = probes.arguments.get("continue_final_message", True)

    def render(self, messages: list[Message], tools: list[dict] | None = None, *, prompt: bool = True) -> str:
        """Return the conversation's text. Nothing about tools is left out, and no message can forge a marker.

        With `prompt`, the assistant writes next: in a new turn, or after the words with which the messages end.
        """
        return self._render(messages, tools, prompt, prompt and self._continues)

    def after_turn(self, history: list[Message], reply: list[Message], tools: list[dict] | None) -> str:
        """Return all that follows a turn's own words: its closing marker, the reply and the generation prompt.

        Marks stand in for the assistant's turns, so it doesn't matter how the template rewrites them. Most of the
        history is left out, and so are the tools' schemas, unless the template has been seen to need them.
        """
        history = history if self._needs_history or pictures_in(reply) else _abridged(history)  # Some number them.
        return self._after_turn(history, reply, tools if tools and self._needs_tools else None)

    @cached_property
    def turn_start(self) -> str:
        """Return what the model itself must write between the generation prompt and its words, mostly nothing."""
        prompt = self.render([QUESTION])
        turn = self.render([QUESTION, ANSWER, QUESTION]).partition(MARK)[0]
        return turn.removeprefix(prompt) if turn.startswith(prompt) else ""

    @cached_property
    def turn_end(self) -> str:
        """Return what follows the assistant's words, through the token that ends its turn, if there is one."""
        last = self.render([QUESTION, ANSWER], prompt=False).partition(MARK)[2]
        inner = self._after_turn([QUESTION], [QUESTION], None).partition(QUESTION["content"])[0]
        eos = self.probes.tokenizer.eos_token
        if eos and eos in last and eos in inner:
            return last[: last.index(eos)] + eos
        for text in (last, inner):  # Some templates close a turn only by opening the next.
            if markers := self.probes.markers_in(text):
                return text[: text.index(markers[0])] + markers[0]
        return ""

    @cached_property
    def call_end(self) -> str:
        """Return the token that ends a turn of tool calls, if the template tells such turns apart."""
        if self.probes.shows_results:
            text = self.render([QUESTION, ANSWER, RESULT]).rpartition(MARK)[2]
            if self.turn_end and text.startswith(self.turn_end):
                return ""
            return next((marker for marker in self.probes.markers_in(text) if text.startswith(marker)), "")
        if not self.probes.shows_called_results:
            return ""
        last = self.probes.markers_in(self.probes.attempt(CALLED[:2]).rpartition(MARK)[2])
        inner = self.probes.markers_in(self.probes.attempt(CALLED).rpartition(MARK)[2])
        return next(iter(inner[len(last) - 1 :]), "") if last else ""

    def _render(self, messages: list[Message], tools: list[dict] | None, prompt: bool, continues: bool | str) -> str:
        require(
            self.exists,
            "The prompt is a list of messages, but the tokenizer has no chat template. "
            "Use text prompts, an instruction-tuned model, or set tokenizer.chat_template.",
        )
        messages = [self.markers.escape_message(self._flat(with_wrapped_calls(normalise(each)))) for each in messages]
        tools = self.markers.escape(tools)
        instructed = tools and not self.probes.shows_tools
        if not (self.probes.own_call if instructed else self.probes.shows_calls):
            messages = [_with_calls_as_text(message) for message in messages]
        if not self.probes.shows_results:
            messages = _with_results_as_text(messages, unless_called=self.probes.shows_called_results)
        if tools and instructed:
            messages = self._with_instruction(messages, tools)
            tools = None
        elif tools and not self.probes.shows_flat_tools:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        try:
            if continues and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
                return self._continued(messages, tools, continues)
            return self.probes.apply(messages, tools, add_generation_prompt=prompt)
        except Exception as error:  # A template can raise anything.
            roles = ", ".join(message["role"] for message in messages)
            raise LitRLError(f"The chat template refused messages with the roles [{roles}]: {error}") from error

    def _flat(self, message: Message) -> Message:
        """Make the content text, with a mark for each picture, so that the stand-ins below need know of none."""
        if not self.probes.sees:
            require(isinstance(message["content"], str), BLIND)
            return message
        texts = (piece.replace(PICTURE, "") if isinstance(piece, str) else PICTURE for piece in pieces_of(message))
        return message | {"content": "".join(texts)}

    def _continued(self, messages: list[Message], tools: list[dict] | None, field: bool | str) -> str:
        *earlier, last = messages
        words = last["content"]
        if not words and last.get("reasoning_content"):
            field = "reasoning_content"
        elif not words or re.match(rf"\s*(?:{OPENER})", words):  # Templates drop, close or repeat a thought's tags.
            prompt = self.probes.apply(earlier, tools, add_generation_prompt=True)
            return prompt + without_opener(words, self.probes.generation_prompt)
        return self.probes.apply(messages, tools, continue_final_message=field)

    def _after_turn(self, history: list[Message], reply: list[Message], tools: list[dict] | None) -> str:
        messages, replies = _exchanges(_with_ids(history))
        reply = _with_ids(reply)
        for earlier in replies:
            if earlier or not self._continues:  # Otherwise they were the next turn's first words.
                messages += [self._turn_before(earlier), *earlier]
        turn = self._turn_before(reply) if reply and is_result(reply[0]) and self._end_of_calls else ANSWER
        messages += [turn, *reply]
        text = self._render(messages, tools, True, bool(reply) and self._continues)
        require(MARK in text, "The chat template leaves out assistant turns, so it can't hold an episode.")
        after = text.rpartition(MARK)[2]
        return after if turn is ANSWER else after[after.index(self._end_of_calls) :]

    def _turn_before(self, reply: list[Message]) -> Message:
        """Return a stand-in turn for the reply to follow. Mistral's roles alternate only if results follow calls."""
        results = list(takewhile(is_result, reply))
        if not results or (len(results) < len(reply) and self.probes.shows_results):
            return ANSWER
        return calling(results if self.probes.shows_several_calls else results[:1])

    @cached_property
    def _end_of_calls(self) -> str:
        """Return the marker between a turn's calls and their results, if the template writes one."""
        between, shown, _ = self.probes.attempt(CALLED).partition(RESULT["content"])
        end = self.call_end or self.turn_end
        return end if shown and MARK in between and end in between.rpartition(MARK)[2] else ""

    @cached_property
    def _needs_history(self) -> bool:
        """Tell whether what follows a turn depends on the turns long before it, as when they are numbered."""
        return any(self._tried(each, None) != self._tried(_abridged(each), None) for each in HISTORIES[2:])

    @cached_property
    def _needs_tools(self) -> bool:
        """Tell whether what follows a turn depends on the tools, as when they are listed at the last question."""
        return any(self._tried(each, TOOLS) != self._tried(each, None) for each in HISTORIES)

    def _tried(self, history: list[Message], tools: list[dict] | None) -> list[str]:
        """Return what would follow a turn for each kind of reply that the template accepts."""
        texts = []
        for reply in ([QUESTION], [RESULT], [RESULT | {"name": FUNCTION["name"]}] * 2):
            with suppress(LitRLError):
                texts.append(self._after_turn(history, reply, tools))
        return texts

    def _with_instruction(self, messages: list[Message], tools: list[dict]) -> list[Message]:
        schemas = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        text = TOOLS_INSTRUCTION.format(schemas, self.probes.own_call or HERMES_CALL)
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
        if self.probes.shows_system:
            return [{"role": "system", "content": text}, *messages]
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def _with_calls_as_text(message: Message) -> Message:
    rest = dict(message)
    calls = [
        json.dumps({key: call["function"].get(key) for key in ("name", "arguments")}, ensure_ascii=False)
        for call in rest.pop("tool_calls", ())
    ]
    texts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return rest | {"content": "\n".join(filter(None, texts))}


def _with_results_as_text(messages: list[Message], unless_called: bool) -> list[Message]:
    """Make each run of tool results one user message, so that roles still alternate."""
    adapted: list[Message] = []
    for results, run in groupby(messages, is_result):
        if results and not (unless_called and adapted and "tool_calls" in adapted[-1]):
            text = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            adapted.append({"role": "user", "content": text})
        else:
            adapted += run
    return adapted


def _with_ids(messages: list[Message]) -> list[Message]:
    """Give each result without an id the stand-in call's, since Gemma 4 finds a result's call by its id."""
    return [{"tool_call_id": RESULT["tool_call_id"], **m} if is_result(m) else m for m in messages]


def _exchanges(history: list[Message]) -> tuple[list[Message], list[list[Message]]]:
    """Return what comes before the assistant's first turn, and the reply to each of its turns."""
    turns = [*(place for place, message in enumerate(history) if message["role"] == "assistant"), len(history)]
    return history[: turns[0]], [history[turn + 1 : end] for turn, end in pairwise(turns)]


def _abridged(history: list[Message]) -> list[Message]:
    """Return the opening, the last turn that tools answered and the last that anyone else did."""
    opening, replies = _exchanges(history)
    last = {is_result(reply[0]): place for place, reply in enumerate(replies) if reply}
    return [*opening, *(message for place in sorted(last.values()) for message in (ANSWER, *replies[place]))]
