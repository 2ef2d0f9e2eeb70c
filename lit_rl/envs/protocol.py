"""What an environment is, and the limits on an episode."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

from lit_rl.errors import require
from lit_rl.types import A_REWARD, Prompt, TurnIndex, is_reward

USUAL_TURNS = 8


@dataclass(frozen=True)
class StepResult:
    """An environment's answer to a turn.

    Args:
        observation: What the policy reads next: text, which in a chat is the user's, or messages. In a chat it may
            also be a PIL image, or a list of images and texts, and so may a message's content. May be `None` when the
            episode is done.
        reward: The reward for this turn, if it has one.
        done: Whether the episode is over.
        turn_id: What a `StepOutput` must name to reward this turn. By default, the turn's place from 0.
    """

    observation: Prompt | None
    reward: float | None = None
    done: bool = False
    turn_id: TurnIndex | None = None


@runtime_checkable
class Environment(Protocol):
    """One episode's world. It may also have `reward_at_limit(reason)` and `close()`. Any method may be `async`.

    With `lockstep = False`, on it or its factory, episodes advance at their own pace even on the local sampler. With
    `reads_reasoning = False`, `step` gets the turn without its reasoning. With `own_process = True`, on its class or
    its factory, it runs in a process of its own.
    """

    def reset(self, row: dict[str, Any], seed: int) -> Prompt | Awaitable[Prompt | None] | None:
        """Return the opening, or `None` to use the row's prompt. A group's members get the same row and seed."""

    def step(self, text: str) -> StepResult | Awaitable[StepResult]:
        """Answer the policy's turn. A second argument named `message` gets it parsed, as in `Step.message`."""


# jsonargparse turns an environment's class and `init_args` into a factory for the first member. The second admits
# what is a factory already: a function, or a `Tools`.
EnvironmentFactory = Callable[[], Environment] | Callable[[], Any]
"""What makes a new environment for each episode: a class, a function, `Tools` or an `Agent`."""


def asks_for_own_process(factory: Any) -> bool:
    """Tell if the factory or its class sets `own_process`. In a config's `partial`, the class is an argument."""
    if getattr(factory, "own_process", False):
        return True
    if not isinstance(factory, partial):
        return False
    return any(map(asks_for_own_process, [factory.func, *(each for each in factory.args if isinstance(each, type))]))


@dataclass(frozen=True)
class EpisodeLimits:
    """Bounds on an episode and on the calls to its environment.

    Args:
        max_turns: The most assistant turns in an episode. By default 8, or 100 calls for an `Agent`.
        max_tokens: The most tokens in an episode, its prompt included. By default, the model's positions.
        max_observation_tokens: A longer observation ends its episode. By default, only `max_tokens` bounds it.
        concurrency: The most environment calls that run at once in one process.
        timeout: Seconds that one call may run, not counting its wait for a turn. `None` waits for ever.
        failure_reward: The score of an episode whose environment or agent failed after the policy had acted. By default
            its total is the lesser of 0 and the lowest finished one, in its group or its validation set.
        max_open: The most environments alive at once in one process. By default all of a rollout's, or as many agents
            as the limit on open files allows.
        own_process: Run each environment in a process of its own, which is killed at a time-out.
    """

    max_turns: int | None = None
    max_tokens: int | None = None
    max_observation_tokens: int | None = None
    concurrency: int = 16
    timeout: float | None = 120.0
    failure_reward: float | None = None
    max_open: int | None = None
    own_process: bool = False

    def __post_init__(self) -> None:
        for name in ("max_turns", "max_tokens", "max_observation_tokens", "concurrency", "max_open"):
            value = getattr(self, name)
            require(value is None or value >= 1, f"limits.{name} must be at least 1, not {value}.")
        require(
            self.timeout is None or self.timeout > 0,
            f"limits.timeout must be above 0 seconds, or null for none, not {self.timeout}.",
        )
        require(
            self.failure_reward is None or is_reward(self.failure_reward),
            f"limits.failure_reward must be {A_REWARD}, or null for the lowest reward, not {self.failure_reward}.",
        )

    def turns_for(self, factory: EnvironmentFactory | None) -> int:
        """Return the most turns in an episode of this environment. Without one, an episode is a single turn."""
        return 1 if factory is None else self.max_turns or getattr(factory, "usual_turns", USUAL_TURNS)
