"""One episode's environment: making it, calling it, and checking what it returns."""

import copy
import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lit_rl.chat.messages import shown
from lit_rl.envs.protocol import EnvironmentFactory, StepResult
from lit_rl.envs.tools import ToolEnvironment
from lit_rl.errors import LitRLError, require
from lit_rl.runtime.background import resolve
from lit_rl.runtime.threads import SerialThread
from lit_rl.types import A_REWARD, Prompt, Step, StopReason, is_reward


@dataclass(frozen=True)
class Opening:
    """How an episode starts."""

    prompt: Prompt | None  # `None` stands for the row's
    tools: list[dict] | None = None  # the schemas of its tools
    lockstep: bool = True  # whether it agrees to answer together with the others, where the sampler asks for that


class Instance:
    """One episode's environment. Its methods block, so the pool calls them on a thread."""

    def __init__(self, factory: EnvironmentFactory) -> None:
        self.factory = factory
        self.environment: Any = None
        self.in_own_process = False
        self._closed = False

    @property
    def exposed(self) -> Any:
        """What reward functions see: the environment, the user's object for tools, or `None` if none was made."""
        return self.environment.owner if isinstance(self.environment, ToolEnvironment) else self.environment

    def open(self, row: dict, seed: int) -> Opening:
        """Make the environment, and reset it."""
        environment = self.environment = resolve(self.factory())
        if not (hasattr(environment, "reset") and hasattr(environment, "step")):
            raise LitRLError(
                f"An environment needs reset(row, seed) and step(text), but the factory made {environment!r:.80}. "
                "If its methods are tools, pass Tools(the_class)."
            )
        require(
            self.in_own_process or not getattr(self.exposed, "own_process", False),
            f"{type(self.exposed).__name__} asks for a process of its own, which its factory does not tell in advance. "
            "Set limits.own_process.",
        )
        prompt = resolve(environment.reset(copy.deepcopy(row), seed))
        tools = environment.schemas if isinstance(environment, ToolEnvironment) else None
        lockstep = all(getattr(each, "lockstep", True) for each in (self.factory, self.exposed))
        return Opening(None if prompt is None else _checked_prompt(prompt, "What reset returns"), tools, lockstep)

    def step(self, step: Step) -> StepResult:
        if isinstance(self.environment, ToolEnvironment):
            return _checked_result(self.environment.answer(step.message))
        text = step.action if getattr(self.environment, "reads_reasoning", True) else step.message["content"]
        more = {"message": copy.deepcopy(step.message)} if self._step_takes_message else {}
        return _checked_result(resolve(self.environment.step(text, **more)))

    def reward_at_limit(self, reason: StopReason) -> float | None:
        if not hasattr(self.exposed, "reward_at_limit"):
            return None
        return _checked_reward(resolve(self.exposed.reward_at_limit(reason)), "What reward_at_limit returns")

    def stack(self, caller: SerialThread) -> str:
        """Return where the user's code is, during a call on this thread."""
        return caller.stack()

    def close(self) -> None:
        if hasattr(self.environment, "close") and not self._closed:
            self._closed = True
            resolve(self.environment.close())

    def kill(self) -> None:
        """Stop an environment that no longer answers. One that runs on a thread can't be stopped."""

    @cached_property
    def _step_takes_message(self) -> bool:
        return "message" in list(inspect.signature(self.environment.step).parameters)[1:]


def _checked_prompt(prompt: Any, what: str) -> Prompt:
    def is_message(message: Any) -> bool:
        return (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
        )

    if isinstance(prompt, str):
        return _encodable(prompt)
    if content := shown(prompt):
        prompt = [{"role": "user", "content": content}]
    if not (isinstance(prompt, list) and prompt and all(map(is_message, prompt))):
        raise LitRLError(
            f"{what} must be text, a picture, or a list of messages with a role and content, not {prompt!r:.80}."
        )
    messages = [m | {"content": content} if (content := shown(m.get("content"))) else m for m in prompt]
    messages = copy.deepcopy(messages)  # the environment may go on to change its own list
    return [{key: _encodable(part) if isinstance(part, str) else part for key, part in m.items()} for m in messages]


def _encodable(text: str) -> str:
    """Replace any half of a surrogate pair, which a tool can echo from the policy's JSON and tokenizers refuse."""
    return text.encode("utf-8", "replace").decode("utf-8")


def _checked_reward(reward: Any, what: str) -> float | None:
    require(reward is None or is_reward(reward), f"{what} must be {A_REWARD}, not {reward!r:.80}.")
    return None if reward is None else float(reward)


def _checked_result(result: Any) -> StepResult:
    if not isinstance(result, StepResult):
        raise LitRLError(f"step must return lit_rl.envs.StepResult(observation, reward, done), not {result!r:.80}.")
    reward = _checked_reward(result.reward, "A step's reward")
    require(
        isinstance(result.turn_id, int | str | None), f"turn_id must be an int or a str, not {result.turn_id!r:.80}."
    )
    if result.done and result.observation in (None, []):
        observation = None
    else:
        observation = _checked_prompt(result.observation, "A step's observation")
    return StepResult(observation, reward, bool(result.done), result.turn_id)
