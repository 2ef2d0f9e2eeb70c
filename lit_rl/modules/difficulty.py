"""How hard a step's prompts were, as numbers to log."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from lit_rl.rollout.episode import FAILURE
from lit_rl.rollout.passing import PassReward, passes_of
from lit_rl.types import Episode

PERCENTILES = 10, 50, 90
BANDS = "never", "seldom", "mostly", "always"


def difficulty(episodes: Sequence[Episode], pass_reward: PassReward) -> dict[str, float]:
    """Return percentiles of the prompts' mean rewards and, if it is known what passes, their shares by pass rate."""
    scored = [episode for episode in episodes if episode.total_reward is not None]
    if not (groups := by_prompt(scored)):
        return {}
    means = [fmean(episode.total_reward or 0.0 for episode in group) for group in groups]
    metrics = {f"prompt_reward_p{n}": float(np.percentile(means, n)) for n in PERCENTILES}
    if pass_reward is None and any(len(judges_of(episode)) > 1 for episode in scored):
        return metrics  # A total of several rewards can reach 1 on format alone.
    bands = Counter(_band(fmean(passes)) for group in groups if (passes := passes_of(group, pass_reward)))
    return metrics | {f"solved_{band}": bands[band] / bands.total() for band in BANDS if bands}


def by_prompt(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """Return the groups of one batch."""
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def judges_of(episode: Episode) -> set[str]:
    """Return the names of the rewards that scored an episode."""
    return {name for name, reward in episode.rewards.items() if reward is not None} - {FAILURE}


def _band(pass_rate: float) -> str:
    return "never" if pass_rate == 0 else "seldom" if pass_rate < 0.5 else "mostly" if pass_rate < 1 else "always"
