"""What a reward function is given: TRL's keywords, and a few more."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from inspect import Parameter
from itertools import takewhile
from typing import Any

from lit_rl.chat import extend
from lit_rl.chat.segments import without_opener
from lit_rl.errors import LitRLError, did_you_mean, require
from lit_rl.rewards.reward import Reward
from lit_rl.types import Episode, Message, Picture, Prompt, Step, StopReason, pictures_in


@dataclass(frozen=True)
class TrainerState:
    """How far the run is. A step is one rollout, and `max_steps` is -1 if the run has no such limit."""

    global_step: int
    max_steps: int
    epoch: float


def completion_of(episode: Episode) -> Prompt:
    """Return all that follows the opening, up to the last turn: text after a text prompt, messages after a chat."""
    replies = [*map(_reply_before, episode.steps[1:]), None]
    completion: Prompt = [] if any(isinstance(part, list) for part in [episode.prompt, *replies]) else ""
    for step, reply in zip(episode.steps, replies, strict=True):
        completion = extend(completion, _text_of(step) if isinstance(completion, str) else _message_of(step), reply)
    return completion


def _text_of(step: Step) -> str:
    """Return a turn's text, less any opening of its thought that the observation before it already holds."""
    follows_text = step.system_index and isinstance(step.observation, str)
    return without_opener(step.action, str(step.observation)) if follows_text else step.action


def _reply_before(step: Step) -> Prompt:
    """Return a turn's observation without history that an agent rewrote, so each assistant message is a turn."""
    if step.parent is None or isinstance(step.observation, str):
        return step.observation
    return list(takewhile(lambda message: message["role"] != "assistant", reversed(step.observation)))[::-1]


def _message_of(step: Step) -> Message:
    """Return a turn's parsed parts, with all its text as `content` unless a response template cuts that down."""
    content = step.action if step.reward_content is None else step.reward_content
    message = {"role": "assistant", **step.message, "content": content}
    if content != step.action:
        message["text"] = step.action
    if len(step.message) > 2 and content != step.message["content"]:  # it has reasoning or calls
        message["answer"] = step.message["content"]
    return message


def _pictures_of(episode: Episode) -> list[Picture]:
    return pictures_in(episode.prompt) + pictures_in(completion_of(episode))


_FROM_EPISODE: dict[str, Callable[[Episode], Any]] = {
    "prompts": lambda episode: _copy(episode.prompt),
    "completions": lambda episode: _copy(completion_of(episode)),
    "completion_ids": lambda episode: [*episode.hint_ids, *episode.action_ids],
    "group_ids": lambda episode: episode.group,
    "images": _pictures_of,  # which are decoded where the call runs
    "image": lambda episode: next(iter(_pictures_of(episode)), None),  # as TRL passes its column of that name
    "sources": lambda episode: episode.sample.source,
    "stop_reasons": lambda episode: StopReason.LENGTH if episode.truncated else episode.stop_reason,
    # A data column of this name means the same thing, so it is passed as it is.
    "references": lambda episode: _copy(episode.sample.metadata.get("references", list(episode.sample.references))),
}
_ALWAYS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}
_DATA_FIRST = {"group_ids", "image", "images", "sources"}  # a column of this name takes its place
_ON_REQUEST = {"group_ids", "image", "images", "references", "sources", "stop_reasons"}


def choose_keywords(reward: Reward, columns: Collection[str], has_environment: bool) -> dict[str, bool]:
    """Return the function's keywords, each with whether it is a data column. Refuse one that can't be called."""
    parameters = inspect.signature(reward.function).parameters.values()
    named = {p.name for p in parameters if p.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)}
    ours = _ALWAYS | (_ON_REQUEST & named) | ({"environments"} if has_environment else set())
    ours -= _DATA_FIRST & set(columns)
    offered = ours | set(columns)
    chosen = offered if any(p.kind is Parameter.VAR_KEYWORD for p in parameters) else offered & named

    for p in parameters:
        if p.default is Parameter.empty and p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            require(p.name in named, f"The reward {reward.name!r} is called with keywords. Remove the / after {p}.")
            if p.name not in chosen:
                raise LitRLError(_explain_missing(reward.name, p.name, ours | _ON_REQUEST, columns))
    if clashes := sorted((chosen & ours & set(columns)) - {"references"}):
        raise LitRLError(
            f"The data has a column {clashes[0]!r}, but the reward {reward.name!r} gets the trainer's own "
            f"{clashes[0]!r} under that name. Rename or remove the column."
        )
    return {keyword: keyword not in ours for keyword in sorted(chosen)}


def _explain_missing(name: str, keyword: str, ours: set[str], columns: Collection[str]) -> str:
    problem = f"The reward {name!r} takes {keyword!r}"
    if keyword == "environments":
        return f"{problem}, but no environment is played. Set `environment`, or remove the argument."
    if keyword in ("solution_str", "data_source"):
        hint = " If it was written for verl, wrap it in lit_rl.rewards.VerlScore."
    else:
        hint = did_you_mean(keyword, [*ours, *columns])
    return (
        f"{problem}, which nothing supplies.{hint} The data's columns are {sorted(columns)}, and the trainer adds "
        f"{sorted(ours)}. Rename the argument, give it a default, or add the column."
    )


@dataclass(frozen=True)
class Batch:
    """The episodes to be judged, with what surrounds them."""

    episodes: Sequence[Episode]
    environments: Sequence[Any] | None
    state: TrainerState

    def arguments(self, keywords: dict[str, bool], rows: Sequence[int]) -> dict[str, Any]:
        """Return fresh arguments for some of the episodes. The two logging functions are bound where the call runs."""
        arguments: dict[str, Any] = {}
        for keyword, is_column in keywords.items():
            if is_column and keyword in _DATA_FIRST:  # which only some sources may have
                episodes = (self.episodes[row] for row in rows)
                arguments[keyword] = [
                    _copy(e.sample.metadata.get(keyword, _FROM_EPISODE[keyword](e))) for e in episodes
                ]
            elif is_column:
                arguments[keyword] = [_copy(self.episodes[row].sample.metadata.get(keyword)) for row in rows]
            elif keyword in _FROM_EPISODE:
                arguments[keyword] = [_FROM_EPISODE[keyword](self.episodes[row]) for row in rows]
            elif keyword == "environments" and self.environments is not None:
                arguments[keyword] = [self.environments[row] for row in rows]
            else:
                arguments[keyword] = self.state if keyword == "trainer_state" else None
        return arguments


def _copy(value: Any) -> Any:
    """Copy nested containers, so that a function can't alter the data. Other objects may not allow copies."""
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_copy, value))
    return value
