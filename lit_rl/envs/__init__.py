"""Environments for multi-turn episodes: the protocol, tools, and a built-in example."""

from lit_rl.envs.agent import Agent
from lit_rl.envs.protocol import Environment, EnvironmentFactory, EpisodeLimits, StepResult
from lit_rl.envs.running_total import RunningTotal
from lit_rl.envs.tools import Tools

__all__ = ["Agent", "Environment", "EnvironmentFactory", "EpisodeLimits", "RunningTotal", "StepResult", "Tools"]
