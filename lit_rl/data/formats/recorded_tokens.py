"""Reads the token ids and log-probabilities that a recording gives for a turn, if they suit the policy's tokenizer."""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

from lit_rl.chat import ChatFormat
from lit_rl.data.formats.conversations import read_messages, role_of
from lit_rl.data.table import Row
from lit_rl.errors import warn


def action_tokens(
    row: Row, place: int, ordinal: int, encoded: Sequence[int], chat: ChatFormat, name: str
) -> tuple[tuple[int, ...], tuple[float, ...] | None]:
    """Return a turn's tokens, and their log-probabilities if they are known.

    The turn is the row's message at `place`, and the assistant's at `ordinal`. Its `encoded` text is used unless the
    row has ids. Warnings call the data by `name`.
    """
    ids, texts, logprobs = _read(row, place, ordinal)
    if ids and not _spell(ids, read_messages([row["messages"][place]])[0]["content"], chat):
        warn(
            f"{name}: some recorded token ids don't spell their message in this tokenizer. "
            "Those turns were tokenised again, and their log-probabilities are not used."
        )
        return tuple(encoded), None
    tokens = tuple(ids or encoded)
    if not logprobs:
        return tokens, None
    # Servers often give no log-probability for the token that ends the turn.
    covered, rest = tokens[: len(logprobs)], tokens[len(logprobs) :]
    if (
        len(covered) == len(logprobs)
        and all(token in chat.turn_end_ids for token in rest)
        and all(isinstance(value, int | float) and -inf < value <= 0 for value in logprobs)
        and (ids or not texts or _same_tokens(texts, covered, chat))
    ):
        return tokens, (*map(float, logprobs), *[nan] * len(rest))
    warn(f"{name}: some recorded log-probabilities don't match this tokenizer's tokens, and are not used.")
    return tokens, None


def _read(row: Row, place: int, ordinal: int) -> tuple[list[Any], list[Any], list[Any]]:
    """Return a turn's ids, token texts and log-probabilities. Each list is empty if the row has none."""
    message = row["messages"][place]
    payload = _turn_payload(row, ordinal)
    recorded = message.get("logprobs")
    fields = _mapping(recorded)
    entries = _list(recorded) or _list(fields.get("content"))

    def column(key: str) -> list[Any]:
        values = [_mapping(entry).get(key) for entry in entries]
        return [] if None in values else values

    ids = message.get("token_ids") or column("token_id") or fields.get("token_ids")
    logprobs = column("logprob") or entries or fields.get("token_logprobs")
    return (
        _list(ids or payload.get("completion_token_ids")),
        _list(column("token") or fields.get("tokens")),
        _list(logprobs or payload.get("completion_logprobs")),
    )


def _turn_payload(row: Row, ordinal: int) -> dict[str, Any]:
    """Return the turn's payload from eval-protocol's tracing, which keeps one for each turn or just the last."""
    extra = _mapping(_mapping(row.get("execution_metadata")).get("extra"))
    for payload in _list(extra.get("assistant_turn_payloads")):
        if _mapping(payload).get("assistant_turn_index") == ordinal:
            return payload
    return extra if ordinal == sum(role_of(message) == "assistant" for message in row["messages"]) - 1 else {}


def _spell(ids: list[Any], content: str, chat: ChatFormat) -> bool:
    size = len(chat.tokenizer)
    if not all(isinstance(token, int) and 0 <= token < size for token in ids):
        return False
    return content.strip() in chat.decode(ids, keep_special=True)  # Reasoning and tool calls may surround the content.


def _same_tokens(texts: list[Any], tokens: Sequence[int], chat: ChatFormat) -> bool:
    """Tell whether the texts name these tokens. Servers write a token as its text or as its vocabulary entry."""
    entries = chat.tokenizer.convert_ids_to_tokens(list(tokens))
    return len(texts) == len(tokens) and all(
        text == entry or str(text).strip() == chat.decode([token], keep_special=True).strip()
        for text, token, entry in zip(texts, tokens, entries, strict=True)
    )


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
