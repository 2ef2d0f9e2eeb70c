"""The reward of a forfeited episode: one that broke off through the policy's doing.

Left unscored, a crash would cost nothing in training and would flatter validation. With a fixed score, it would beat
finishing wherever finished episodes score less.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lit_rl.rewards import Reward
from lit_rl.rollout.episode import finished
from lit_rl.rollout.rewarding import Rewarder
from lit_rl.types import Episode


class Floor:
    """The worst that some finished episodes got, and no better than 0.

    Measures get a floor too, or they would describe only the episodes that finished.
    """

    def __init__(self, rewarder: Rewarder) -> None:
        self._rewarder = rewarder
        self._total = 0.0
        self._terms: dict[str, float] = {}
        self._measured: dict[str, float] = {}
        self._any_finished = False
        self._any_scored = False

    def include(self, episodes: Iterable[Episode]) -> None:
        """Lower the floor to the finished ones among these."""
        for episode in filter(finished, episodes):
            self._any_finished = True
            if episode.total_reward is None:
                continue
            self._any_scored = True
            self._total = min(self._total, episode.total_reward)
            terms = self._rewarder.rewards_of(episode.sample).terms
            for name, reward in episode.rewards.items():
                if reward is not None:
                    self._terms[name] = _worst([self._terms.get(name, 0.0), reward], terms.get(name))

    def include_measures(self, metrics: Mapping[str, list[float]]) -> None:
        """Lower each measure's floor to what it gave some finished episodes."""
        for name, measure in self._rewarder.measures.terms.items():
            if metrics.get(name):
                self._measured[name] = _worst([self._measured.get(name, 0.0), *metrics[name]], measure)

    def measures_of(self, episodes: Sequence[Episode]) -> dict[str, list[float]]:
        """Return each measure's floor, once for each forfeited episode."""
        return {name: [floor for each in episodes if each.forfeited] for name, floor in self._measured.items()}

    def apply(self, episode: Episode) -> Episode:
        """Give a forfeited episode the floor as its total, and the worst of each named reward, which GDPO compares."""
        if not episode.forfeited or (self._any_finished and not self._any_scored):  # as where only a teacher judges
            return episode
        if episode.score is not None:  # by limits.failure_reward
            own = {name: reward for name, reward in episode.rewards.items() if reward is not None}
            return replace(episode, rewards={**episode.rewards, **self._terms, **own})
        # Its last turn pays back what the earlier ones gained. To refund their penalties would reward the crash.
        steps = tuple(replace(step, reward=None) if (step.reward or 0.0) < 0 else step for step in episode.steps)
        score = self._total - sum(step.reward or 0.0 for step in steps)
        return replace(episode, steps=steps, score=score, rewards=dict.fromkeys(episode.rewards) | self._terms)


def floored_by_group(episodes: Sequence[Episode], rewarder: Rewarder) -> list[Episode]:
    """Return the episodes, with each forfeited one at its group's floor."""
    floors: dict[int, Floor] = defaultdict(lambda: Floor(rewarder))
    for episode in episodes:
        floors[episode.group].include([episode])
    return [floors[episode.group].apply(episode) for episode in episodes]


def _worst(scores: list[float], reward: Reward | None) -> float:
    """A negative weight marks a cost, of which more is worse."""
    return max(scores) if reward and reward.weight < 0 else min(scores)
