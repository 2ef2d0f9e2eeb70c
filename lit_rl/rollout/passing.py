"""Whether an episode counts as a solution."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lit_rl.types import Episode

USUAL_PASS_REWARD = 1.0
PassReward = float | dict[str, float] | None


def passing_bar(pass_reward: PassReward, name: str | None = None) -> float:
    """Return what the reward of this name must reach to pass, or without a name, what the total must."""
    bars: dict[Any, Any] = pass_reward if isinstance(pass_reward, dict) else {None: pass_reward}
    return USUAL_PASS_REWARD if bars.get(name) is None else bars[name]


def passes_of(episodes: Iterable[Episode], pass_reward: PassReward) -> list[bool]:
    """Say of each episode that can be judged whether its total, or each reward that a dict names, reaches the bar."""
    passes = []
    for episode in episodes:
        named = {name: episode.rewards.get(name) for name in pass_reward} if isinstance(pass_reward, dict) else None
        scores: dict[Any, float | None] = named or {None: episode.total_reward}
        reached = [
            np.float32(score) >= np.float32(passing_bar(pass_reward, name))  # Pass@k compares in fp32 too.
            for name, score in scores.items()
            if score is not None
        ]
        if reached or episode.forfeited:
            passes.append(all(reached) and not episode.forfeited)
    return passes
