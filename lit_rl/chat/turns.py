"""Turns an assistant's message from a file into the tokens that the policy should learn to write."""

import re
from collections.abc import Sequence

from lit_rl.chat.encoder import Encoder
from lit_rl.chat.format import ChatFormat
from lit_rl.chat.messages import REASONING_KEYS
from lit_rl.chat.segments import CLOSERS, OPENER, TAGS
from lit_rl.errors import require
from lit_rl.types import Message, Prompt

OPEN_THOUGHT = re.compile(rf"({OPENER})(\s*)\Z")
TAIL_TOKENS = 40  # These are enough to hold any tag that opens a thought.


class TurnEncoder:
    """Encodes a normalised turn with its reasoning inside a thought, its answer outside it, and a single end."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._encode = Encoder(chat.tokenizer)
        self._ends = {chat.decode([token], keep_special=True): token for token in chat.turn_end_ids}
        self._written: dict[bool, bool] = {}  # It notes if the template writes reasoning, with calls and without.

    def __call__(self, history: Prompt, message: Message, tools: list[dict] | None, before: Sequence[int]) -> list[int]:
        """Return the turn's tokens, which follow those `before`."""
        content, end = self._without_end(message["content"])
        thought = message.get("reasoning_content", "")
        message = {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": content}
        if thought and self._writes_reasoning(message, tools):
            message |= dict.fromkeys(REASONING_KEYS, thought)
            thought = ""
        ids = self._chat.encode_action(history, message, tools)
        if end is not None and isinstance(history, str):  # The text may be a chat that was rendered beforehand.
            ids[-1] = end
        start = self._thought_before(ids, thought, before)
        return self._encode.continuation(start) + ids if start else ids

    def require_room_for_reasoning(self) -> None:
        """Raise unless a turn can hold a thought and then an answer."""
        question: list[Message] = [{"role": "user", "content": "a"}]
        before = self._chat.chat_input(question, None, None).ids
        require(
            not self._tail(before).rstrip().endswith(tuple(TAGS.values())),
            "a message has 'reasoning_content', but the chat template closes the thought before the turn begins. Turn "
            "thinking on in chat_template_kwargs, as with enable_thinking, or remove the reasoning.",
        )
        turns = ({"role": "assistant", "content": text, "reasoning_content": "a"} for text in "ab")
        one, other = (self(question, turn, None, before) for turn in turns)
        require(one != other, "the chat template ends a turn at its 'reasoning_content'. Remove the reasoning.")

    def _tail(self, ids: Sequence[int]) -> str:
        return self._chat.decode(ids[-TAIL_TOKENS:], keep_special=True)

    def _without_end(self, text: str) -> tuple[str, int | None]:
        """Return the text less the end tokens that it spells at its end, and the first of those."""
        token = None
        while end := next((end for end in self._ends if end and text.rstrip().endswith(end)), None):
            text = text.rstrip().removesuffix(end)
            token = self._ends[end]
        return text, token

    def _thought_before(self, ids: list[int], thought: str, before: Sequence[int]) -> str:
        """Return the reasoning that the template left out, and the tag that closes a thought the prompt opened."""
        tail = self._tail(before)
        if opened := OPEN_THOUGHT.search(tail):
            closer, gap = CLOSERS[opened[1]], opened[2]
            closes = closer in self._chat.decode(ids, keep_special=True)
            return thought if closes else thought + gap + closer + 2 * gap
        if not thought or tail.rstrip().endswith(tuple(TAGS.values())):
            return ""
        opener = next((tag for tag in TAGS if tag in str(self._chat.tokenizer.chat_template)), "<think>")
        return f"{opener}\n{thought}\n{TAGS[opener]}" + "\n\n" * (opener == "<think>")

    def _writes_reasoning(self, message: Message, tools: list[dict] | None) -> bool:
        if (calls := "tool_calls" in message) not in self._written:
            one, other = (self._chat.encode_action([], message | dict.fromkeys(REASONING_KEYS, x), tools) for x in "ab")
            self._written[calls] = one != other
        return self._written[calls]
