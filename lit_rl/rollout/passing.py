"""Whether an episode counts as a solution."""

from typing import Any

from lit_rl.types import Episode

USUAL_PASS_REWARD = 1.0
PassReward = float | dict[str, float] | None


def passing_bar(pass_reward: PassReward, name: str | None = None) -> float:
    """Return what the reward of this name must reach to pass, or without a name, what the total must."""
    bars: dict[Any, Any] = pass_reward if isinstance(pass_reward, dict) else {None: pass_reward}
    return USUAL_PASS_REWARD if bars.get(name) is None else bars[name]


def is_solved(episode: Episode, pass_reward: PassReward) -> bool:
    """Whether its total reaches `pass_reward`, or for a dict, whether each reward that it has of those named does."""
    if episode.total_reward is None or episode.forfeited:
        return False
    if not isinstance(pass_reward, dict):
        return episode.total_reward >= passing_bar(pass_reward)
    named = [(episode.rewards[name], least) for name, least in pass_reward.items() if name in episode.rewards]
    return bool(named) and all(reward is not None and reward >= least for reward, least in named)
