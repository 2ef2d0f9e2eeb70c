"""What the page holds of one episode. What is too long keeps its start and its end, and says how much it lacks."""

from typing import Any

from lit_rl.runs.failures import failures_of

Record = dict[str, Any]

# A row's other columns and the rewards' extras, but for their reasons, are never shown. They may be large or private.
NUMBERS = "step", "failed_in", "source", "reward", "rewards", "stop_reason", "truncated", "forfeited"
TEXTS = "prompt", "references", "hint", "final_observation", "error"
CHARACTERS_A_TOKEN = 4
SHORTEST_TURN = 32  # tokens


def excerpt(episode: Record, room: int) -> Record:
    """Return an episode with at most `room` tokens, and with each of its texts cut to about that length."""
    turns = [{"place": place, **turn} for place, turn in enumerate(episode.get("turns", ()))]
    if len(turns) > (most := room // SHORTEST_TURN):
        turns = turns[: most // 2] + turns[-most // 2 :]
    tokens = _level([len(turn["tokens"]["text"]) for turn in turns], room)
    characters = CHARACTERS_A_TOKEN * room
    around = _level([len(str([turn["observation"], turn.get("message")])) for turn in turns], 2 * characters)
    return {
        **{name: episode.get(name) for name in NUMBERS},
        **{name: _shortened(episode.get(name), characters) for name in TEXTS},
        "failures": {kind: _shortened(reason, characters) for kind, reason in failures_of(episode).items()},
        "reasons": _shortened(_reasons(episode), characters),
        "turns": [_turn(turn, tokens, around) for turn in turns],
    }


def _reasons(episode: Record) -> Record:
    """Return why each reward that says so gave its score."""
    extras = episode.get("extras", {})
    return {name: reason for name in episode.get("rewards", {}) if (reason := extras.get(f"{name}/reason"))}


def _turn(turn: Record, tokens: int, characters: int) -> Record:
    """Return a turn's first and last tokens. `omitted` says where the others were, and how many."""
    kept = {name: turn.get(name) for name in ("place", "parent", "reward", "tokens")}
    if (omitted := len(turn["tokens"]["text"]) - tokens) > 0:
        start = tokens // 2
        kept["tokens"] = {name: each[:start] + each[start + omitted :] for name, each in turn["tokens"].items()}
        kept["omitted"] = [start, omitted]
    message = turn.get("message") or {}
    if not message.get("reasoning_content"):  # Its content is then shown by the tokens.
        message = {name: part for name, part in message.items() if name != "content"}
    return kept | {
        "observation": _shortened(turn["observation"], characters),
        "message": _shortened(message, characters),
    }


def _shortened(value: Any, room: int) -> Any:
    """Return a text, or nested dicts and lists such as messages, with about `room` characters in all."""
    if len(str(value)) <= room:
        return value
    if isinstance(value, str):
        half = max(room, 200) // 2
        cut = len(value) - 2 * half
        return f"{value[:half]}\n[… {cut:,} characters are left out …]\n{value[-half:]}" if cut > 50 else value
    if isinstance(value, list):
        half = max(room // 400, 2)
        if len(value) > 2 * half + 1:
            value = [*value[:half], f"[… {len(value) - 2 * half:,} more are left out …]", *value[-half:]]
        each = _level([len(str(item)) for item in value], room)
        return [_shortened(item, each) for item in value]
    if isinstance(value, dict):
        each = _level([len(str(item)) for item in value.values()], room)
        return {name: _shortened(item, each) for name, item in value.items()}
    return value


def _level(sizes: list[int], room: int) -> int:
    """Return the most that any one of some parts may keep, so that all fit. Short ones leave more to the others."""
    for place, size in enumerate(sorted(sizes)):
        if size > (even := room // (len(sizes) - place)):
            return even
        room -= size
    return max(sizes, default=0)
