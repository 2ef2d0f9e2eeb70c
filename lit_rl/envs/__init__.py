"""Environments for multi-turn episodes: the protocol, tools, adapters, and a built-in example."""

from lit_rl.envs.adapters.openenv import OpenEnv
from lit_rl.envs.adapters.reasoning_gym import ReasoningGym
from lit_rl.envs.adapters.textarena import TextArena
from lit_rl.envs.agent import Agent
from lit_rl.envs.failures import InfrastructureError
from lit_rl.envs.protocol import Environment, EnvironmentFactory, EpisodeLimits, StepResult
from lit_rl.envs.running_total import RunningTotal
from lit_rl.envs.tools import Tools

__all__ = [
    "Agent",
    "Environment",
    "EnvironmentFactory",
    "EpisodeLimits",
    "InfrastructureError",
    "OpenEnv",
    "ReasoningGym",
    "RunningTotal",
    "StepResult",
    "TextArena",
    "Tools",
]
