"""Turns an agent's calls into tokens. A call that continues an earlier one continues its very tokens."""

import secrets
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

from lit_rl.chat import ChatFormat
from lit_rl.chat.parsing import calls_in
from lit_rl.chat.segments import after_reasoning
from lit_rl.envs.agent.wire import ApiError, ApiRequest, Reply
from lit_rl.envs.instance import Opening
from lit_rl.envs.protocol import EpisodeLimits
from lit_rl.errors import LitRLError
from lit_rl.types import NO_PARENT, EvaluateResult, Message, ModelInput, Step, StopReason, TurnIndex

MOST_COUNTED = 2**19  # tokens in a count, since tokenising takes memory


class LimitReached(ApiError):
    def __init__(self, reason: StopReason, message: str, code: str = "context_length_exceeded") -> None:
        super().__init__(message, code=code)
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class Context(Opening):
    """What the policy reads for a call: the `parent` turn's tokens, then the `input` of the messages in `prompt`."""

    prompt: list[Message]
    lockstep: bool = False
    request: ApiRequest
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
    """A turn with all that led to it. Its lists share their messages with those of the turn that it continues."""

    conversation: list[Message]  # It ends with the turn itself.
    history: list[Message]  # The same without the call's instructions and demands, for a call that names the turn.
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
        self.places: dict[TurnIndex, int] = {}  # each turn's place, by its reply's id

    def context_of(self, request: ApiRequest) -> Context:
        """Return what the policy reads for a call, or raise an `ApiError` if the call can't become a turn."""
        if len(self._turns) == self._limits.max_turns:
            cause = f"The episode has had all of its {len(self._turns)} turns (limits.max_turns)."
            raise LimitReached(StopReason.MAX_TURNS, cause, "max_turns_exceeded")
        request = self._in_full(request)
        messages = request.prompt
        parent = self._parent_of(request, messages)
        turn = None if parent == NO_PARENT else self._turns[parent]
        seen, before = (len(turn.conversation), turn.length) if turn else (0, 0)
        room = min(self._positions - before, self._tokens_left)
        tools = request.tools
        new = self._input(messages, tools, turn, None if room == inf else max(int(room), 1))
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

    def count(self, request: ApiRequest) -> int:
        """Return how many tokens the policy would read for a call, whether or not the limits would allow it."""
        request = self._in_full(request)
        messages = request.prompt
        parent = self._parent_of(request, messages)
        turn = None if parent == NO_PARENT else self._turns[parent]
        tokens = len(self._input(messages, request.tools, turn, MOST_COUNTED))
        if tokens > MOST_COUNTED:
            raise LimitReached(StopReason.MAX_TOKENS, f"The messages have over {MOST_COUNTED:,} tokens. Count fewer.")
        return tokens + (turn.length if turn else 0)

    def reply(self, context: Context, step: Step) -> Reply:
        """Take the turn that was sampled in this context."""
        request = context.request
        written = len(step.action_ids)
        message = _as_served(step, request)
        conversation = [] if context.parent == NO_PARENT else self._turns[context.parent].conversation
        conversation = [*conversation, *context.prompt, message]
        history = conversation[-len(request.messages) - 1 :]
        if request.demands:  # They may have been added to the first message.
            history[0] = request.messages[0]
        # The id is random, so that one from another episode names no turn of this one.
        name = request.ID_PREFIX + secrets.token_hex(12)
        self.places[name] = len(self._turns)
        self._turns.append(_Turn(conversation, history, request.tools, step.action_ids, context.length + written))
        self._tokens_left -= len(context.input) + written
        cut_off = step.stop_reason == StopReason.LENGTH
        return Reply(
            name,
            message,
            "length" if cut_off else "tool_calls" if "tool_calls" in message else "stop",
            input_tokens=context.length,
            output_tokens=written,
            reasoning_tokens=min(self._chat.count_tokens(message.get("reasoning_content", "")), written),
            stop=self._stop_in(step, request.stop),
        )

    def _in_full(self, request: ApiRequest) -> ApiRequest:
        """Add what a call leaves out because it names the reply that it follows."""
        if not request.previous:
            return request
        if request.previous not in self.places:
            cause = f"Previous response with id {request.previous!r:.80} not found. It must be from this episode."
            raise ApiError(cause, code="previous_response_not_found", param="previous_response_id")
        turn = self._turns[self.places[request.previous]]
        tools = turn.tools if request.keeps_tools else request.tools
        return replace(request, messages=[*turn.history, *request.messages], tools=tools)

    def _parent_of(self, request: ApiRequest, messages: list[Message]) -> int:
        """Find the turn that a call continues: the deepest in its messages, then the one it names, then the latest."""
        gists = [_Gist.of(message) for message in messages]
        named = self.places.get(request.previous or "")
        ranks = [(len(turn.conversation), place == named, place) for place, turn in enumerate(self._turns)]
        for depth, _, place in sorted(ranks, reverse=True):
            turn = self._turns[place]
            echoes = map(_Gist.echoes, gists, map(_Gist.of, turn.conversation))
            if depth <= len(gists) and turn.tools == request.tools and all(echoes):
                return place
        return NO_PARENT

    def _input(
        self, messages: list[Message], tools: list[dict] | None, turn: _Turn | None, limit: int | None
    ) -> ModelInput:
        """Tokenise the messages that follow the turn, or all of them. Far over `limit`, only a start is given."""
        try:
            if tools:
                self._chat.require_readable_calls()
            if turn is None:
                return self._chat.chat_input(messages, tools, limit)
            seen = len(turn.conversation)
            return self._chat.observation_input(messages[: seen - 1], turn.action_ids, messages[seen:], tools, limit)
        except LitRLError as error:
            raise ApiError(str(error), param="messages") from error

    def _stop_in(self, step: Step, stops: tuple[str, ...]) -> str | None:
        """Return the stop string that the turn's last token completed. Its reasoning may have gone past others."""
        if step.stop_reason != StopReason.STOP_STRING:
            return None
        text, before = (self._chat.decode(ids, keep_special=True) for ids in (step.action_ids, step.action_ids[:-1]))
        return next((stop for stop in stops if text.count(stop) > before.count(stop)), None)


def _as_served(step: Step, request: ApiRequest) -> Message:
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
