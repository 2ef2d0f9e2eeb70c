"""Helping a prompt that always fails with the first part of its solution."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from math import ceil, isnan
from statistics import fmean
from typing import Any

import numpy as np

from lit_rl.callbacks.steering import Ledger, SteeringCallback, count_prompts, readers_of
from lit_rl.data.formats.conversations import is_conversation
from lit_rl.data.formats.csv_files import parse_cell
from lit_rl.data.mixture import Name
from lit_rl.data.order import Draw
from lit_rl.data.splits import Split
from lit_rl.data.steering import Groups
from lit_rl.envs import Agent
from lit_rl.errors import require, warn
from lit_rl.observation import tools_of
from lit_rl.rollout.passing import PassReward, passes_of
from lit_rl.types import Episode

TRIES = 8  # the episodes at one length of hint after which it may change
MORE = 1 / 4  # of the solution, added when they all failed
LESS = 1 / 8  # of it, withdrawn when half or more passed, and half as much again when all did
MOST = 7 / 8  # of it, so that the policy still writes the end
HOPELESS = 50  # prompts at the longest hint, with no episode passed yet, that suggest a wrong pass_reward


class Hints(SteeringCallback):
    """Starts the turn of a prompt that always fails with part of its solution, and withdraws that as it learns.

    An episode fails if it is below the module's `pass_reward`.

    After 8 episodes without a pass, the hint grows by a quarter of the solution's tokens, to at most seven eighths, so
    keep the answer in the last eighth. It shrinks once half of them pass, and is gone once one passes unaided. Its
    tokens get no loss and count towards `max_new_tokens`. Rewards see them, and validation has none. Where the chat
    template opens a thought, the solution begins inside it. Agents and encoder-decoder policies are refused.

    Args:
        column: The column with each row's solution, as the policy should write it. A row without one gets no hint.
    """

    stage = 1  # It follows any choice of prompts.

    def __init__(self, column: str) -> None:
        self.column = column
        self._pass_reward: PassReward = None
        self._stops: tuple[str, ...] = ()

    def check(self, module: Any, most_rewards: int) -> None:
        self._pass_reward = module.settings.pass_reward
        self._stops = module.settings.sampling.stop_strings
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
        self._prompts = count_prompts(sources)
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
            passes = passes_of(episodes, self._pass_reward)
            self._any_passed |= any(passes)
            hinted_passes += passes if draw.hint else []
            if draw.source in self._ledgers:
                self._adjust(draw, passes)
            if draw.hint:
                self._check_room(draw, episodes)
        shares = np.concatenate([ledger.numbers[:, 0] for ledger in self._ledgers.values()])
        helped = int(np.count_nonzero(shares))
        if helped and not self._any_passed and np.count_nonzero(shares == MOST) >= min(HOPELESS, helped):
            warn(
                f"No episode has passed, even with {MOST:.0%} of its solution as a hint. Check that the solutions in "
                f"{self.column!r} get a reward of pass_reward, which is 1 unless you set it.",
                topic="hopeless hints",
            )
        metrics = {"hints/prompts": helped / self._prompts}
        if groups:
            metrics["hints/groups"] = fmean(bool(draw.hint) for draw, _ in groups)
        if hinted_passes:
            metrics["hints/tokens"] = fmean(len(draw.hint) for draw, _ in groups if draw.hint)
            metrics["hints/pass_rate"] = fmean(hinted_passes)
        return metrics

    def outdates(self, draw: Draw) -> bool:
        if draw.source not in self._ledgers:
            return False
        share, tries, passed = self._numbers(draw)
        may_grow = tries and not passed and share < MOST  # Small groups take several steps to show it.
        return bool(may_grow) or len(self._hint(draw)) > len(draw.hint)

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
        elif len(self._solution(draw)) > 1 and draw.hint == self._hint(draw):  # It may have had another hint.
            numbers[1:] += len(passes), sum(passes)
            share, tries, passed = numbers
            if tries >= TRIES:
                change = MORE if not passed else -1.5 * LESS if passed == tries else -LESS if 2 * passed >= tries else 0
                numbers[:] = np.clip(share + change, 0, MOST), 0, 0

    def _check_room(self, draw: Draw, episodes: Sequence[Episode]) -> None:
        cut = [len(each.hint_ids) + each.action_length for each in episodes if each.truncated and len(each.steps) == 1]
        if cut and cut[0] < (needed := len(self._solution(draw))):
            warn(
                f"{self._sources[draw.source].prompts.samples.table.where(draw.row)}: the solution has {needed} "
                f"tokens, and its turn was cut off at {cut[0]}, so a hint may leave no room for the answer. Raise "
                "sampling.max_new_tokens (and limits.max_tokens, if set), or shorten such solutions.",
                topic="long solutions",
            )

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
        cell = self._readers[draw.source](draw.row)
        if cell is None or (isinstance(cell, float) and isnan(cell)) or not (text := str(cell)).strip():
            return ()
        if not isinstance(cell, str | int | float) or is_conversation(parse_cell(text)):  # A CSV spells it as text.
            cause = f"Hints needs text in {self.column!r}, not {text:.60}. Name a column of solutions."
            raise prompts.samples.table.error(draw.row, cause)
        for stop in self._stops:  # The sampler would miss one that began in the hint.
            text = text.partition(stop)[0]
        sample = prompts.samples[draw.row]
        message = {"role": "assistant", "content": text}
        opening = sample.prompt or ([] if prompts.chat.tokenizer.chat_template else "")  # An environment may make it.
        ids = prompts.chat.encode_action(opening, message, tools_of(sample))
        return tuple(takewhile(lambda token: token not in prompts.chat.turn_end_ids, ids))
