"""Demonstrations: episodes without rewards, for a `Supervised` loss."""

from lit_rl.chat.messages import has_parts
from lit_rl.data.messages import clean_messages
from lit_rl.data.recorded import Transcripts
from lit_rl.data.table import Row
from lit_rl.errors import require
from lit_rl.types import Step


class Demonstrations(Transcripts):
    """Each row is a group of its own."""

    def _row(self, index: int) -> Row:
        samples = self.prompts.samples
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
        clean_messages(row["messages"])
        require(
            steps,
            "Supervised has nothing to imitate here. Give the row `messages` with an assistant's turn, or a "
            "`completion`, or a reference answer (see reference_column).",
        )
