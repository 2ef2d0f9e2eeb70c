"""The LightningModules."""

from lit_rl.modules.grpo import GRPO
from lit_rl.modules.ppo import PPO
from lit_rl.modules.reward_model import RewardModel

__all__ = ["GRPO", "PPO", "RewardModel"]
