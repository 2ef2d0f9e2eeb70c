"""Gives a reward the answers whose worth is known, with no model: a row's reference, an empty one and a wrong one."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import NamedTuple

from lit_rl.chat.turns import TurnEncoder
from lit_rl.data.splits import Split
from lit_rl.observation import tools_of
from lit_rl.rewards.arguments import TrainerState
from lit_rl.rewards.final_answer import final_answer
from lit_rl.rewards.numbers import last_values
from lit_rl.rewards.reward import Reward
from lit_rl.rewards.reward_set import RewardSet
from lit_rl.rollout.rewarding import Rewarder
from lit_rl.runtime.interrupts import interrupt
from lit_rl.types import Episode, Step

# A reward may look for its answer only in a wrapping that references lack. "…" is where the final answer goes.
BARE = "…"
FORMS = BARE, r"\boxed{…}", "<answer>…</answer>", "<think>\nI know this.\n</think>\n<answer>…</answer>", "#### …"
SURELY_WRONG = "7319041"
ROWS_A_CALL = 4
PATIENCE_SECONDS = 60
NEIGHBOURS = 20  # A row's wrong answer is sought among the references of this many others.

Play = Callable[[int, str], Episode]  # It makes the episode in which a row is answered with a text.


class Answer(NamedTuple):
    text: str
    score: float | None


class Tried(NamedTuple):
    """What a reward made of one row. A row without a reference has no `right` answer."""

    where: str
    right: Answer | None
    empty: Answer
    wrong: Answer


class TooSlow(Exception):
    """A call of the reward was broken off."""


class Examiner:
    """Calls one reward as a run does. `form` is the first of `FORMS` that reaches `bar`, or else the best."""

    def __init__(self, reward: Reward, bar: float, state: TrainerState) -> None:
        self.rewards = RewardSet({reward.name: reward})
        self.form = ""
        self._name, self._bar, self._state = reward.name, bar, state

    def try_rows(self, split: Split, source: str | None, count: int, seconds: float) -> list[Tried]:
        """Try up to `count` rows, the same ones each time, but begin no call after so many seconds."""
        prompts, deadline = split.prompts, monotonic() + seconds
        self.rewards.check_columns(prompts.samples.columns, has_environment=False)
        rows = prompts.fingerprints.distinct(split.rows)[: count + NEIGHBOURS].tolist()
        references = {row: prompts.samples[row].references for row in rows}
        play = partial(_episode, split, source, TurnEncoder(prompts.chat))
        tried: list[Tried] = []
        for start in range(0, min(count, len(rows)), ROWS_A_CALL):
            if start and monotonic() > deadline:
                break
            chosen = list(filter(prompts.fits, rows[start : min(start + ROWS_A_CALL, count)]))
            right = {row: references[row][0] for row in chosen if references[row]}
            near = rows[start : start + NEIGHBOURS] + rows[:NEIGHBOURS]
            others = [text for row in near for text in references[row][:1]]
            if right and not self.form:
                self.form = self._find_form(play, right)
            wrong = {row: _wrong_answer(references[row], others) for row in chosen}
            kinds = [_written(right, self.form), dict.fromkeys(chosen, ""), _written(wrong, self.form or BARE)]
            answers = self._score(play, kinds)
            tried += [
                Tried(prompts.samples.table.where(row), answers[0].get(row), answers[1][row], answers[2][row])
                for row in chosen
            ]
        return tried

    def _find_form(self, play: Play, references: dict[int, str]) -> str:
        best = {}
        for form in FORMS:
            (answers,) = self._score(play, [_written(references, form)])
            best[form] = max((each.score for each in answers.values() if each.score is not None), default=-inf)
            if best[form] >= self._bar:
                break
        return max(best, key=best.__getitem__)

    def _score(self, play: Play, kinds: list[dict[int, str]]) -> list[dict[int, Answer]]:
        """Score each kind's text for each row, all in one batch."""
        episodes = [play(row, text) for texts in kinds for row, text in texts.items()]
        with _interrupted_after(PATIENCE_SECONDS):
            judged = Rewarder({None: self.rewards}).reward(episodes, None, self._state, _give_up).episodes
        scores = (episode.rewards[self._name] for episode in judged)
        return [{row: Answer(text, next(scores)) for row, text in texts.items()} for texts in kinds]


def agree(one: str, other: str) -> bool:
    """Say whether two references may give the same final answer, however differently they reach or spell it."""
    if one == other:
        return True
    one, other = final_answer(one), final_answer(other)
    return one.casefold() == other.casefold() or bool(last_values(one) & last_values(other))


def quote(text: str) -> str:
    """Quote a text's end, which is where its answer is."""
    return repr(text if len(text) <= 60 else "…" + text[-60:])


def _wrong_answer(own: Sequence[str], others: list[str]) -> str:
    return next((other for other in others if own and not any(agree(other, text) for text in own)), SURELY_WRONG)


def _written(references: dict[int, str], form: str) -> dict[int, str]:
    return {row: text if form == BARE else form.replace(BARE, final_answer(text)) for row, text in references.items()}


def _episode(split: Split, source: str | None, encode: TurnEncoder, row: int, text: str) -> Episode:
    """Return the episode in which the policy has closed any open thought, written this text and stopped."""
    sample, chat = replace(split.prompts.samples[row], source=source), split.prompts.chat
    prompt, tools = split.prompts.input(row), tools_of(sample)
    ids = tuple(encode(sample.prompt, {"role": "assistant", "content": text}, tools, prompt.ids))
    step = Step(0, 0, sample.prompt, action_ids=ids, **chat.parse_turn(ids, prompt.ids, tools)._asdict())
    return Episode(sample, row, sample.prompt, prompt.ids, (step,), prompt_media=prompt.media)


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Break off a reward that runs in this thread. SIGALRM is left to rewards, as math-verify uses it."""
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    before = signal.signal(signal.SIGUSR2, lambda *_: interrupt())
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR2, before)


def _give_up() -> None:
    raise TooSlow(f"a call had not ended after {PATIENCE_SECONDS} s")
