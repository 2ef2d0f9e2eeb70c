"""Other projects' environments, and what their adapters share."""

from typing import Any

from lit_rl.chat.messages import as_content, as_messages, pieces_of
from lit_rl.errors import require
from lit_rl.types import Message

Choices = str | list[str] | dict[str, dict[str, Any] | None]  # names, perhaps each with its options


def options_by_name(choices: Choices, what: str) -> dict[str, dict[str, Any]]:
    require(choices, f"{what} is empty. Name at least one.")
    if isinstance(choices, dict):
        return {name: options or {} for name, options in choices.items()}
    return {name: {} for name in ([choices] if isinstance(choices, str) else choices)}


def seed_of(row: dict[str, Any], seed: int) -> int:
    """Return the row's own seed if it has one, so that held-out rows are held-out problems."""
    return seed if row.get("seed") is None else int(row["seed"])


def opening(row: dict[str, Any], text: str) -> list[Message]:
    """Return the row's prompt, if it has one, and then the environment's text in the user's name."""
    messages = as_messages(row.get("prompt") or [])
    require(messages or text, "The environment opened with no text, and the row has no prompt. Give the rows one.")
    joins = messages and messages[-1]["role"] == "user"  # Many templates want roles to alternate.
    own = list(filter(None, pieces_of(messages.pop()))) if joins else []
    content = as_content([*own, "\n\n" * bool(own and text), text])
    return [*messages, {"role": "user", "content": content}] if content else messages
