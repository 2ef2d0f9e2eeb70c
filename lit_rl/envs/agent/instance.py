"""An agent's episode in the pool."""

import copy
from typing import Any

from lit_rl.chat import ChatFormat
from lit_rl.envs.agent.conversations import Context, Conversations
from lit_rl.envs.instance import Instance
from lit_rl.envs.protocol import EnvironmentFactory, EpisodeLimits
from lit_rl.runtime.threads import SerialThread
from lit_rl.types import Step


class AgentInstance(Instance):
    """An instance whose opening and observations are the contexts of the agent's calls."""

    def __init__(
        self, factory: EnvironmentFactory, chat: ChatFormat, limits: EpisodeLimits, positions: int | None
    ) -> None:
        super().__init__(factory)
        self._conversations = Conversations(chat, limits, positions)

    def open(self, row: dict, seed: int) -> Context:
        self.environment = self.factory()
        return self.environment.begin(copy.deepcopy(row), self._conversations)

    def step(self, step: Step) -> Any:
        return self.environment.answer(step)

    def stack(self, caller: SerialThread) -> str:
        return self.environment.stack() if self.environment else caller.stack()

    def kill(self) -> None:
        if self.environment:
            self.environment.stop()
