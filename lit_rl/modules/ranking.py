"""Rewards that rank completions. Their mean follows their ties, so it can't tell two policies apart."""

from collections import defaultdict
from collections.abc import Mapping

from lit_rl.rewards import Reward
from lit_rl.types import Episode


class Ranking:
    """Finds out whether any such reward has a part in the total of a validation set with groups of `group_size`."""

    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._compared = False
        self._lone_scores: dict[str, set[float]] = defaultdict(set)  # what each group judge gave to groups of one

    def include(self, episode: Episode, terms: Mapping[str, Reward]) -> None:
        """Take a finished episode, with the reward functions of its source."""
        for name, term in terms.items():
            if (score := episode.rewards.get(name)) is None or not term.weight:
                continue
            if term.whole_batch or (term.per_group and self._group_size > 1):
                self._compared = True
            elif term.per_group:
                self._lone_scores[name].add(score)

    @property
    def found(self) -> bool:
        """A judge that gives different scores to groups of one is grading them, and not ranking."""
        return self._compared or any(len(scores) == 1 for scores in self._lone_scores.values())
