"""Whether an episode counts as a solution."""

from lit_rl.types import Episode

USUAL_PASS_REWARD = 1.0
PassReward = float | dict[str, float] | None


def is_solved(episode: Episode, pass_reward: PassReward) -> bool:
    """Whether its total reaches `pass_reward`, or for a dict, whether each reward that it has of those named does."""
    if episode.total_reward is None or episode.forfeited:
        return False
    if not isinstance(pass_reward, dict):
        return episode.total_reward >= (USUAL_PASS_REWARD if pass_reward is None else pass_reward)
    named = [(episode.rewards[name], least) for name, least in pass_reward.items() if name in episode.rewards]
    return bool(named) and all(reward is not None and reward >= least for reward, least in named)
