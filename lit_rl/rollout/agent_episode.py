"""An agent's episode, in which each turn may continue any earlier one, or none."""

from dataclasses import replace
from typing import Any

from lit_rl.chat.parsing import calls_in
from lit_rl.chat.segments import split
from lit_rl.data.alignment import add_reward
from lit_rl.envs.agent.conversations import Context, Ending
from lit_rl.envs.failures import Failure
from lit_rl.errors import warn
from lit_rl.rollout.episode import AGENT, OpenEpisode
from lit_rl.samplers import Completion, Request
from lit_rl.types import EvaluateResult, ModelInput, StopReason


class OpenAgentEpisode(OpenEpisode):
    """An agent's environment tokenises the calls and keeps the limits, since it must be able to refuse a call."""

    _verdict: EvaluateResult | None = None
    _begun: Completion | None = None  # a turn that one of the call's stop strings interrupted too early

    def begin(self, opening: Any) -> None:
        self.has_environment = True
        if isinstance(opening, Failure):
            self._fail(opening)
            return
        self._start = start = opening.input
        self.record = replace(self.record, prompt=opening.prompt, prompt_ids=start.ids, prompt_media=start.media)
        self._first_key = self.key
        self._call = opening
        self.observation = opening.prompt
        self.tools = opening.tools

    def request(self) -> Request:
        begun = self._begun.tokens if self._begun else ()
        stop = [*self.sampling.stop_strings, *self._call.request.stop]
        sampling = replace(self.sampling, max_new_tokens=self._room - len(begun), stop=stop or None)
        return self._request(self._start, self.context.followed_by(begun), sampling)

    def act(self, completion: Completion) -> bool:
        """A call's stop strings are for its reply, so the turn goes on past any in its reasoning."""
        if self._begun:
            completion = _joined(self._begun, completion)
            self._begun = None
        if completion.stop_reason == StopReason.STOP_STRING and self._stopped_early(completion):
            if len(completion.tokens) < self._room:
                self._begun = completion
                return False
            completion = replace(completion, stop_reason=StopReason.LENGTH)
        return super().act(completion)

    def observe(self, reply: Any) -> None:
        if isinstance(reply, Failure):
            self._fail(reply)
        elif isinstance(reply, Ending):
            self._verdict = reply.verdict
            self._end(reply.reason, forfeited=reply.raised is not None)
            if reply.raised:
                cause, cure = self._why_forfeited(reply.reason)
                warn(
                    f"The agent's function raised after {cause}, so the episode is forfeited. If train/forfeited is "
                    f"high, {cure}.\n{reply.raised}",
                    topic=f"agent after {cause}",
                )
        else:
            self._take(reply)

    @property
    def _room(self) -> int:
        return int(min(self.sampling.max_new_tokens, self._call.room))

    def _why_forfeited(self, reason: StopReason) -> tuple[str, str]:
        if reason == StopReason.ENVIRONMENT_ERROR:
            return "the policy made a mistake, such as calling an unknown tool", "start from demonstrations"
        if reason == StopReason.MAX_TOKENS and self.record.steps[-1].stop_reason == StopReason.LENGTH:
            return "a reply was cut off", "raise sampling.max_new_tokens, or any limits.max_tokens"
        return f"the policy met a limit ({reason})", "raise `limits`, or the agent's own"

    def _stopped_early(self, completion: Completion) -> bool:
        """Whether a stop string of the call's, and none of training's, came in a thought or before what follows it."""
        text = self.chat.decode(completion.tokens, keep_special=True)
        if any(stop in text for stop in self.sampling.stop_strings):
            return False
        action, message, _ = self._parse(completion)
        thoughts = [part for part in split(action) if part.kind == "thought"]
        if thoughts and not thoughts[-1].closed:
            return True
        return bool(thoughts or "reasoning_content" in message) and not (message["content"] or calls_in(message))

    def _take(self, call: Context) -> None:
        self._call = call
        self.observation = call.prompt
        self.observation_input = call.input
        self.tools = call.tools
        turn = len(self.record.steps)
        self.parent = None if call.parent == turn - 1 else call.parent
        if self.parent is None:
            self.context += call.input
        else:  # To the sampler it is another episode, or a call that is made twice would get the same draws twice.
            self.key = (*self._first_key, turn)
            self.context = ModelInput(())
            self._start = self.record.input_through(call.parent) + call.input

    def _add_own_rewards(self) -> None:
        self.record = add_reward(self.record, AGENT, self._verdict)


def _joined(start: Completion, rest: Completion) -> Completion:
    def join(first: Any, second: Any) -> Any:
        return None if first is None or second is None else first + second

    by_token = "tokens", "logprobs", "entropies", "versions"
    return replace(rest, **{name: join(getattr(start, name), getattr(rest, name)) for name in by_token})
