"""An agent's episode, in which each turn may continue any earlier one, or none."""

from dataclasses import replace
from typing import Any

from lit_rl.data.alignment import add_reward
from lit_rl.envs.agent.conversations import Context, Ending
from lit_rl.envs.instance import Failure
from lit_rl.errors import warn
from lit_rl.rollout.play import Play
from lit_rl.samplers import Request
from lit_rl.types import EvaluateResult

AGENT = "agent"  # what the function returns, among an episode's rewards


class AgentPlay(Play):
    """Its environment tokenises the calls and keeps the limits, since it must be able to refuse a call."""

    _verdict: EvaluateResult | None = None

    def begin(self, opening: Any) -> None:
        self.has_environment = True
        if isinstance(opening, Failure):
            self._end(opening.reason, opening.traceback)
            return
        self.episode = replace(self.episode, prompt=opening.prompt, prompt_ids=opening.ids)
        self._first_key, self._start = self.key, opening.ids
        self._call, self.observation, self.tools = opening, opening.prompt, opening.tools

    def request(self) -> Request:
        sampling, call = self.sampling, self._call
        room, stop = int(min(sampling.max_new_tokens, call.room)), [*sampling.stop_strings, *call.request.stop]
        sampling = replace(sampling, max_new_tokens=room, stop=stop or None)
        return Request(self.key, self._start, self.context, sampling, self.chat)

    def observe(self, reply: Any) -> None:
        if isinstance(reply, Failure):
            self._end(reply.reason, reply.traceback)
        elif isinstance(reply, Ending):
            self._verdict = reply.verdict
            self._end(reply.reason)
            if reply.raised:
                warn(
                    f"An episode reached its limit ({reply.reason}), and gets 0 from the agent, whose function raised. "
                    f"Raise `limits`, or catch the error and return a reward.\n{reply.raised}",
                    topic=f"agent at {reply.reason}",
                )
        else:
            self._take(reply)

    def _take(self, call: Context) -> None:
        self._call, self.observation, self.observation_ids, self.tools = call, call.prompt, call.ids, call.tools
        turn = len(self.episode.steps)
        self.parent = None if call.parent == turn - 1 else call.parent
        if self.parent is None:
            self.context += call.ids
        else:  # To the sampler it is another episode, or a call that is made twice would get the same draws twice.
            self.key, self.context = (*self._first_key, turn), ()
            self._start = self.episode.ids_through(call.parent) + call.ids

    def _add_own_rewards(self) -> None:
        self.episode = add_reward(self.episode, AGENT, self._verdict)
