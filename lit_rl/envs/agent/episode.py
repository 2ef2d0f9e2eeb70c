"""One run of the user's function, seen as an environment: each of its calls asks for a turn."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from lit_rl.envs.agent.conversations import Context, Conversations, Ending, LimitReached
from lit_rl.envs.agent.endpoint import Inbox
from lit_rl.envs.agent.wire import ApiError
from lit_rl.envs.failures import class_names, is_infrastructure
from lit_rl.errors import LitRLError, require, summarise
from lit_rl.runtime.background import resolve
from lit_rl.runtime.threads import SerialThread
from lit_rl.types import A_REWARD, EvaluateResult, Step, StopReason, is_reward

CLEAN_UP_SECONDS = 1.0  # how long closing waits for a function that is still running
MISTAKES = {  # what frameworks raise at the policy's doing
    "MaxTurnsExceeded": StopReason.MAX_TURNS,  # the OpenAI Agents SDK
    "ModelBehaviorError": StopReason.ENVIRONMENT_ERROR,
    "UsageLimitExceeded": StopReason.MAX_TURNS,  # Pydantic AI
    "UnexpectedModelBehavior": StopReason.ENVIRONMENT_ERROR,
}


class AgentEpisode:
    """Runs the function. `begin` and `answer` wait until it calls again or ends. Calls that overlap take turns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._inbox = Inbox()
        self._thread = SerialThread()
        self._run: Future = Future()
        self._refusal: ApiError | None = None  # why the latest call was refused

    def begin(self, row: dict[str, Any], conversations: Conversations) -> Context:
        self._conversations = conversations
        inbox = self._inbox
        self._run.add_done_callback(lambda _: inbox.close())
        self._thread.submit(self._run, lambda: resolve(self._function(row, inbox.base_url, inbox.api_key)))
        self._thread.retire()
        if (context := self._next_call()) is not None:
            return context
        self._run.result()
        cure = "Point its client at the base_url and api_key that it is given."
        raise LitRLError(f"The agent's function returned before any call became a turn. {self._refusal or cure}")

    def answer(self, step: Step) -> Context | Ending:
        self._inbox.answer(self._conversations.reply(self._context, step))
        if (context := self._next_call()) is not None:
            return context
        limit = self._refusal.reason if isinstance(self._refusal, LimitReached) else None
        if (error := self._run.exception()) and not is_infrastructure(error):
            # Few agents expect a limit or a mistake. Both are usual early in training, so they must not stop the run.
            cut_off = StopReason.MAX_TOKENS if step.stop_reason == StopReason.LENGTH else None
            mistake = next((MISTAKES[name] for name in MISTAKES if name in class_names(error)), None)
            if reason := limit or cut_off or mistake:
                return Ending(reason, None, summarise(error))
        return Ending(limit or StopReason.DONE, self._verdict())

    def stack(self) -> str:
        return self._thread.stack()

    def stop(self) -> None:
        """Cancel an async function. A plain one can only be refused its calls."""
        self._inbox.close()
        self._thread.interrupt()

    def close(self) -> None:
        if not self._inbox.closed:
            self.stop()
        if self._thread.busy:
            wait([self._run], CLEAN_UP_SECONDS)

    def _next_call(self) -> Context | None:
        """Wait for a call that can be a turn. A refused one costs none, so the agent may try again with less."""
        while request := self._inbox.oldest():
            try:
                if request.only_counts:
                    self._inbox.answer(self._conversations.count(request))
                    continue
                self._context = self._conversations.context_of(request)
                self._refusal = None
                return self._context
            except ApiError as error:
                self._refusal = self._refusal if request.only_counts else error
                self._inbox.answer(error)
        return None

    def _verdict(self) -> EvaluateResult | None:
        value = self._run.result()
        if value is None:
            return None
        is_record = isinstance(value, Mapping) or hasattr(value, "score")
        if (verdict := EvaluateResult.from_record(value) if is_record else EvaluateResult(value)) is None:
            return None
        outputs = verdict.step_outputs or ()
        require(
            all(map(is_reward, [verdict.score, *(output.base_reward for output in outputs)])),
            f"The agent's function returned {value!r:.80}. It must return {A_REWARD}, an EvaluateResult of such "
            "numbers, or None.",
        )
        places = self._conversations.places
        outputs = [
            replace(o, step_index=places.get(o.step_index, o.step_index), base_reward=float(o.base_reward))
            for o in outputs
        ]
        return EvaluateResult(float(verdict.score), outputs)
