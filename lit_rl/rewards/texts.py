"""What the built-in rewards share: reading completions and references."""

from collections.abc import Iterator, Sequence
from typing import Any

from lit_rl.chat.messages import content_of
from lit_rl.chat.segments import after_reasoning
from lit_rl.errors import require
from lit_rl.types import Message, Prompt


def whole_text(message: Message) -> str:
    """Return all that a message says, with its reasoning and calls, even if a response template took them out."""
    return message["text"] if "text" in message else content_of(message)


def text_of(completion: Prompt) -> str:
    """Return a text completion itself, or all of a chat's last assistant turn."""
    return whole_text(_last_turn(completion))


def answer_of(completion: Prompt) -> str:
    """Return what follows the reasoning in `text_of`. A thought that was cut off leaves nothing."""
    turn = _last_turn(completion)
    answer = after_reasoning(whole_text(turn))
    if answer is not None:
        return answer
    if "reasoning_content" in turn:  # in tags that only the tokenizer knows
        return turn.get("answer", content_of(turn))
    return whole_text(turn)


def _last_turn(completion: Prompt) -> Message:
    if isinstance(completion, str):
        return {"content": completion}
    return next((m for m in reversed(completion) if m.get("role", "assistant") == "assistant"), {})


def with_references(
    completions: Sequence[Prompt], references: Sequence[Any] | None, answer: Sequence[Any] | None
) -> Iterator[tuple[str, list[str]]]:
    """Yield each completion's answer, with its sample's references, or else its `answer` column."""
    absent = [None] * len(completions)
    for completion, given, fallback in zip(completions, references or absent, answer or absent, strict=True):
        expected = as_texts(given) or as_texts(fallback)
        require(expected, "The sample has nothing to compare with. Give every row `references` or an `answer`.")
        yield answer_of(completion), expected


def as_texts(cell: Any) -> list[str]:
    values = cell if isinstance(cell, list | tuple) else [cell]
    return [str(value) for value in values if value is not None and str(value).strip()]
