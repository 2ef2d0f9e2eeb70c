"""Helping a prompt that always fails with the first part of its solution."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from math import ceil
from statistics import fmean
from typing import Any

import numpy as np

from lit_rl.callbacks.steering import Ledger, SteeringCallback, readers_of
from lit_rl.data.mixture import Name
from lit_rl.data.order import Draw
from lit_rl.data.splits import Split
from lit_rl.data.steering import Groups
from lit_rl.envs import Agent
from lit_rl.errors import require, warn
from lit_rl.observation import tools_of
from lit_rl.rollout.passing import PassReward, is_solved

TRIES = 8  # the episodes at one length of hint after which it may change
MORE = 1 / 4  # of the solution, added when they all failed
LESS = 1 / 8  # of it, withdrawn when half or more passed, and half as much again when all did
MOST = 7 / 8  # of it, so that the policy still writes the end
HOPELESS = 50  # prompts at the longest hint, with no episode passed yet, that suggest a wrong pass_reward


class Hints(SteeringCallback):
    """Starts the turn of a prompt that always fails with part of its solution, and withdraws that as it learns.

    An episode fails if it is below the module's `pass_reward`.

    Args:
        column: The column with each row's solution, as the policy should write it. A row without one gets no hint.
    """

    stage = 1  # It follows any choice of prompts.

    def __init__(self, column: str) -> None:
        self.column = column
        self._pass_reward: PassReward = None

    def check(self, module: Any, most_rewards: int) -> None:
        self._pass_reward = module.settings.pass_reward
        require(
            not isinstance(module.settings.environment, Agent),
            "Hints start the policy's first turn, and an Agent decides for itself what that turn is for. Remove Hints.",
        )
        require(
            not module.origin.config.is_encoder_decoder,
            "An encoder-decoder policy can't be sampled from the middle of its turn. Remove Hints.",
        )
        require(
            most_rewards == 1 or self._pass_reward is not None,
            "Hints must know which episodes fail, and these have several rewards, of which an environment is one. Set "
            "pass_reward to the total that passes, or to a dict such as {correct: 1}.",
        )

    def start(self, sources: Mapping[Name, Split], batch_size: int) -> None:
        self._sources = sources
        self._readers = readers_of(sources, self.column, "Hints' `column`")
        # Each prompt has the share of its solution that it gets, and its episodes and passes since that last changed.
        self._ledgers = {name: Ledger(sources[name].prompts.fingerprints.prompts, 3) for name in self._readers}
        self._any_passed = False
        for name in self._readers:
            self._solution(Draw(name, sources[name].rows[0]))  # A column of the wrong kind shows now.

    def steer(self, step: int, draws: list[Draw], places: Sequence[int], rng: np.random.Generator) -> None:
        for place in places:
            if draws[place].source in self._ledgers:
                draws[place] = draws[place]._replace(hint=self._hint(draws[place]))

    def learn(self, step: int, groups: Groups) -> dict[str, float]:
        hinted_passes = []
        for draw, episodes in groups:
            passes = [is_solved(episode, self._pass_reward) for episode in episodes]
            self._any_passed |= any(passes)
            hinted_passes += passes if draw.hint else []
            if draw.source in self._ledgers:
                self._adjust(draw, passes)
        shares = np.concatenate([ledger.numbers[:, 0] for ledger in self._ledgers.values()])
        helped = int(np.count_nonzero(shares))
        if helped and not self._any_passed and np.count_nonzero(shares == MOST) >= min(HOPELESS, helped):
            warn(
                f"No episode has passed, even with {MOST:.0%} of its solution as a hint. Check that the solutions in "
                f"{self.column!r} get a reward of pass_reward, which is 1 unless you set it.",
                topic="hopeless hints",
            )
        metrics = {"hints/prompts": helped / len(shares)}
        if groups:
            metrics["hints/groups"] = fmean(bool(draw.hint) for draw, _ in groups)
        if hinted_passes:
            metrics["hints/tokens"] = fmean(len(draw.hint) for draw, _ in groups if draw.hint)
            metrics["hints/pass_rate"] = fmean(hinted_passes)
        return metrics

    def outdates(self, draw: Draw) -> bool:
        return draw.source in self._ledgers and len(self._hint(draw)) > len(draw.hint)

    def save(self) -> dict[str, Any]:
        return {"any_passed": self._any_passed, "ledgers": {n or "": each.save() for n, each in self._ledgers.items()}}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._any_passed = state["any_passed"]
        for name, ledger in self._ledgers.items():
            if saved := state["ledgers"].get(name or ""):
                ledger.restore(saved)

    def _adjust(self, draw: Draw, passes: list[bool]) -> None:
        """Move a prompt's hint towards the length at which its episodes sometimes pass."""
        numbers = self._numbers(draw)
        if not draw.hint and any(passes):
            numbers[:] = 0
        elif draw.hint == self._hint(draw) and self._solution(draw):  # Otherwise it was tried with another hint.
            numbers[1:] += len(passes), sum(passes)
            share, tries, passed = numbers
            if tries >= TRIES:
                change = MORE if not passed else -1.5 * LESS if passed == tries else -LESS if 2 * passed >= tries else 0
                numbers[:] = np.clip(share + change, 0, MOST), 0, 0

    def _numbers(self, draw: Draw) -> np.ndarray:
        ledger = self._ledgers[draw.source]
        return ledger.numbers[ledger.entry_of[draw.row]]

    def _hint(self, draw: Draw) -> tuple[int, ...]:
        if not (share := self._numbers(draw)[0]):
            return ()
        solution = self._solution(draw)
        return solution[: min(ceil(share * len(solution)), len(solution) - 1)]

    def _solution(self, draw: Draw) -> tuple[int, ...]:
        """Return the tokens that the policy would write for the row's solution, without those that end the turn."""
        prompts = self._sources[draw.source].prompts
        text = self._readers[draw.source](draw.row)
        if text is None or text == "":
            return ()
        if not isinstance(text, str | int | float):
            cause = f"Hints needs text in {self.column!r}, not a {type(text).__name__}. Name a column of solutions."
            raise prompts.samples.table.error(draw.row, cause)
        sample = prompts.samples[draw.row]
        message = {"role": "assistant", "content": str(text)}
        opening = sample.prompt or ([] if prompts.chat.tokenizer.chat_template else "")  # An environment may make it.
        ids = prompts.chat.encode_action(opening, message, tools_of(sample))
        return tuple(takewhile(lambda token: token not in prompts.chat.turn_end_ids, ids))
