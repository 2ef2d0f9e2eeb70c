"""Turns an agent's calls into tokens. A call that continues an earlier one continues its very tokens."""

from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from lit_rl.chat import ChatFormat
from lit_rl.chat.messages import with_arguments_as_json
from lit_rl.chat.parsing import calls_in
from lit_rl.chat.segments import after_reasoning
from lit_rl.envs.agent.wire import ApiError, ChatReply, ChatRequest
from lit_rl.envs.instance import Opening
from lit_rl.envs.protocol import EpisodeLimits
from lit_rl.errors import LitRLError
from lit_rl.types import NO_PARENT, EvaluateResult, Message, ModelInput, Step, StopReason


class LimitReached(ApiError):
    def __init__(self, reason: StopReason, message: str, code: str = "context_length_exceeded") -> None:
        super().__init__(message, code=code)
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class Context(Opening):
    """What the policy reads for a call: the `parent` turn's tokens, then the `input` of the messages in `prompt`."""

    prompt: list[Message]
    lockstep: bool = False
    request: ChatRequest
    parent: int
    input: ModelInput
    length: int  # the number of all those tokens
    room: float  # the most tokens that the limits leave for the turn


@dataclass(frozen=True)
class Ending:
    """The end of an agent's calls: its function has returned, or has `raised` at the policy's doing."""

    reason: StopReason
    verdict: EvaluateResult | None
    raised: str | None = None


class _Gist(NamedTuple):
    """What stays of a message when a client sends it back. Clients trim text, rewrite JSON and rename calls."""

    role: str
    name: str | None
    content: str | list[dict[str, Any]]
    calls: list[dict[str, Any]]
    reasoning: str

    @classmethod
    def of(cls, message: Message) -> "_Gist":
        calls = [call["function"] for call in message.get("tool_calls", ())]
        content, reasoning = message["content"], message.get("reasoning_content", "")
        if message["role"] == "assistant":
            return cls("assistant", None, content.strip(), calls, reasoning.strip())
        return cls(message["role"], message.get("name"), content, calls, reasoning)

    def echoes(self, earlier: "_Gist") -> bool:
        return self[:-1] == earlier[:-1] and self.reasoning in ("", earlier.reasoning)  # Most drop reasoning.


@dataclass(frozen=True)
class _Turn:
    conversation: list[_Gist]  # It ends with the turn itself.
    tools: list[dict] | None
    action_ids: tuple[int, ...]
    length: int


class Conversations:
    """The turns of one episode, which form a forest. `positions` bound each context, and `limits` all together."""

    def __init__(self, chat: ChatFormat, limits: EpisodeLimits, positions: int | None) -> None:
        self._chat = chat
        self._limits = limits
        self._positions = positions or inf
        self._turns: list[_Turn] = []
        self._tokens_left = limits.max_tokens or inf

    def context_of(self, request: ChatRequest) -> Context:
        """Return what the policy reads for a call, or raise an `ApiError` if the call can't become a turn."""
        if len(self._turns) == self._limits.max_turns:
            cause = f"The episode has had all of its {len(self._turns)} turns (limits.max_turns)."
            raise LimitReached(StopReason.MAX_TURNS, cause, "max_turns_exceeded")
        parent = self._parent_of(request)
        turn = None if parent == NO_PARENT else self._turns[parent]
        seen, before = (len(turn.conversation), turn.length) if turn else (0, 0)
        room = min(self._positions - before, self._tokens_left)
        limit = None if room == inf else max(int(room), 1)
        messages, tools = request.messages, request.tools
        try:
            if tools:
                self._chat.require_readable_calls()
            if turn:
                new = self._chat.observation_input(messages[: seen - 1], turn.action_ids, messages[seen:], tools, limit)
            else:
                new = self._chat.chat_input(messages, tools, limit)
        except LitRLError as error:
            raise ApiError(str(error), param="messages") from error
        if len(new) >= room:
            raise LimitReached(
                StopReason.MAX_TOKENS,
                f"This model's maximum context length is {before + room} tokens, and the messages have at least "
                f"{before + len(new)}. Shorten them, or raise limits.max_tokens if that is what bounds them.",
            )
        if turn and len(new) > (self._limits.max_observation_tokens or inf):
            cause = f"The new messages have {len(new)} tokens, which is over limits.max_observation_tokens."
            raise LimitReached(StopReason.OBSERVATION_TOO_LONG, cause)
        return Context(
            prompt=messages[seen:],
            tools=tools,
            request=request,
            parent=parent,
            input=new,
            length=before + len(new),
            room=room - len(new),
        )

    def reply(self, context: Context, step: Step) -> ChatReply:
        """Take the turn that was sampled in this context."""
        request = context.request
        written = len(step.action_ids)
        message = _as_served(step, request)
        conversation = [] if context.parent == NO_PARENT else self._turns[context.parent].conversation
        conversation = [*conversation, *map(_Gist.of, [*context.prompt, message])]
        self._turns.append(_Turn(conversation, request.tools, step.action_ids, context.length + written))
        self._tokens_left -= len(context.input) + written
        ending = "tool_calls" if "tool_calls" in message else "stop"
        reason = "length" if step.stop_reason == StopReason.LENGTH else ending
        if "tool_calls" in message:
            message = with_arguments_as_json(message) | {"content": message["content"] or None}
        return ChatReply(f"chatcmpl-{step.system_index}", message, reason, context.length, written)

    def _parent_of(self, request: ChatRequest) -> int:
        """Find the turn that the call continues: the deepest in its conversation, and of equal ones the latest."""
        gists = [_Gist.of(message) for message in request.messages]
        depths = [(len(turn.conversation), place) for place, turn in enumerate(self._turns)]
        for depth, place in sorted(depths, reverse=True):
            turn = self._turns[place]
            if depth <= len(gists) and turn.tools == request.tools and all(map(_Gist.echoes, gists, turn.conversation)):
                return place
        return NO_PARENT


def _as_served(step: Step, request: ChatRequest) -> Message:
    """Return the turn's message. Calls stay in its text if the request had no tools, or none is well formed."""
    turn = step.message
    calls = turn.get("tool_calls", []) if request.tools else []
    content = turn["content"]
    if calls_in(turn) and not calls:
        content = after_reasoning(step.action) or step.action
    if step.stop_reason == StopReason.STOP_STRING:
        for stop in request.stop:  # Parsing may have trimmed its end.
            content = content.partition(stop)[0] if stop in content else content.removesuffix(stop.rstrip())
    message: Message = {"role": "assistant", "content": content}
    if turn.get("reasoning_content"):
        message["reasoning_content"] = turn["reasoning_content"]
    return message | {"tool_calls": calls} if calls else message
