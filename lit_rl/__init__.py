"""Reinforcement learning for language models, as ordinary PyTorch Lightning parts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_rl.data import RLDataModule
    from lit_rl.envs import EpisodeLimits
    from lit_rl.errors import LitRLError, LitRLWarning
    from lit_rl.models import LoRA
    from lit_rl.modules import GRPO, PPO, RewardModel
    from lit_rl.observation import Observation
    from lit_rl.types import Episode, EvaluateResult, Picture, Rollout, Sample, Sampling, Step, StepOutput, StopReason

__all__ = [
    "GRPO",
    "PPO",
    "Episode",
    "EpisodeLimits",
    "EvaluateResult",
    "LitRLError",
    "LitRLWarning",
    "LoRA",
    "Observation",
    "Picture",
    "RLDataModule",
    "RewardModel",
    "Rollout",
    "Sample",
    "Sampling",
    "Step",
    "StepOutput",
    "StopReason",
]

_HOMES = {
    "GRPO": "modules",
    "PPO": "modules",
    "RewardModel": "modules",
    "EpisodeLimits": "envs",
    "LitRLError": "errors",
    "LitRLWarning": "errors",
    "LoRA": "models",
    "Observation": "observation",
    "RLDataModule": "data",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `lit-rl --help` and reward workers don't wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'lit_rl' has no attribute {name!r}")
    return getattr(import_module(f"lit_rl.{_HOMES.get(name, 'types')}"), name)


def __dir__() -> list[str]:
    return __all__
