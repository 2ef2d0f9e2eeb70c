"""What the built-in rewards share: reading completions and references."""

from collections.abc import Iterator, Sequence
from typing import Any

from lit_rl.errors import require
from lit_rl.types import Message, Prompt


def content_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def text_of(completion: Prompt) -> str:
    """A text completion itself, or a chat's last assistant turn."""
    if isinstance(completion, str):
        return completion
    return next((content_of(m) for m in reversed(completion) if m.get("role", "assistant") == "assistant"), "")


def with_references(
    completions: Sequence[Prompt], references: Sequence[Any] | None, answer: Sequence[Any] | None
) -> Iterator[tuple[str, list[str]]]:
    """Each completion's text, with its sample's references, or else its answer."""
    absent = [None] * len(completions)
    for completion, given, fallback in zip(completions, references or absent, answer or absent, strict=True):
        expected = _as_texts(given) or _as_texts(fallback)
        require(expected, "The sample has nothing to compare with. Give every row `references` or an `answer`.")
        yield text_of(completion), expected


def _as_texts(cell: Any) -> list[str]:
    values = cell if isinstance(cell, list | tuple) else [cell]
    return [str(value) for value in values if value is not None and str(value).strip()]
