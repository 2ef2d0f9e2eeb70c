"""Demonstrations: episodes without rewards, for a `Supervised` loss."""

from typing import cast

from lit_rl.chat.messages import has_parts
from lit_rl.data.imitated import ImitatedSamples
from lit_rl.data.messages import clean_messages, is_action
from lit_rl.data.prompts import Prompts
from lit_rl.data.recorded import Transcripts
from lit_rl.data.table import Row
from lit_rl.errors import require
from lit_rl.types import Message, Step


class Demonstrations(Transcripts):
    """Each row is a group of its own."""

    def __init__(self, prompts: Prompts) -> None:
        self._shown: set[tuple[str, str, bool]] = set()  # by the template: a role, its field, and whether it is first
        self._reasons = False
        super().__init__(prompts)

    def _row(self, index: int) -> Row:
        samples = cast(ImitatedSamples, self.prompts.samples)
        row = samples.row(index)
        prompt = samples.prompt(index, row)
        require(prompt, "a demonstration needs a prompt of its own, since no environment opens it. Add one.")
        opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        rest = samples.demonstrated(index, row)
        require(
            isinstance(prompt, list) or not (rest[1:] or any(map(has_parts, clean_messages(rest)))),
            "the prompt is text, but its completion has several messages, tool calls or reasoning. Set as_chat.",
        )
        # A weight of 0 marks the assistant's turns in a few-shot prompt as context.
        return {"messages": [*({**message, "weight": 0} for message in opening), *rest]}

    def _check(self, row: Row, steps: list[Step]) -> None:
        messages = clean_messages(row["messages"])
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
        """Templates skip the roles and fields that they don't know. This tries a field of the last message."""
        *earlier, last = messages
        if (kind := (last["role"], field, not earlier)) in self._shown:
            return
        question = [{"role": "user", "content": "a"}] * (last["role"] != "user")
        one, other = (self.prompts.chat.encode_chat([*earlier, last | {field: x}, *question], None, None) for x in "ab")
        require(
            one != other,
            f"the chat template leaves out the {field!r} of a message with the role {last['role']!r}, so the policy "
            "would not see it. Remove it, or move its text into the content of a user's or an assistant's message.",
        )
        self._shown.add(kind)
