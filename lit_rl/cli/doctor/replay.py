"""Samplers that let a second run play a first one's turns, since in 16 bits it would draw others."""

from collections import defaultdict
from copy import deepcopy

from lit_rl.keys import Key
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.samplers import Completion, LocalSampler, Progress, Request, Sampler

Turns = dict[tuple[int, Key], list[Completion]]  # by the weights' version and the episode


class Recording(LocalSampler):
    def __init__(self) -> None:
        super().__init__()
        self.turns: Turns = defaultdict(list)

    def poll(self) -> Progress:
        progress = super().poll()
        for completion in progress.completions:
            self.turns[completion.versions[0], completion.episode].append(completion)
        return progress


class Replay(Sampler):
    def __init__(self, turns: Turns) -> None:
        self._turns = deepcopy(turns)
        self._ready: list[Completion] = []

    def update_weights(self, policy: PolicyCopy, version: int) -> None:
        self._version = version

    def submit(self, request: Request) -> None:
        self._ready.append(self._turns[self._version, request.episode].pop(0))

    def poll(self) -> Progress:
        ready, self._ready = self._ready, []
        return Progress(ready, 0, 0)
