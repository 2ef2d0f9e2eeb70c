"""The vocabulary.

A `Sample` is a row of data. Playing it once gives an `Episode`, which holds a `Step` for each assistant turn; a plain
completion is an episode of one step. A sample's episodes form a group, and all the groups of one training step form a
`Rollout`.
"""

# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING

from lit_rl.types.episode import NO_PARENT, Episode, Message, Prompt, Sample, Step, StopReason, TurnIndex
from lit_rl.types.model_input import Media, ModelInput
from lit_rl.types.picture import Picture, pictures_in
from lit_rl.types.sampling import Sampling
from lit_rl.types.verdict import A_REWARD, EvaluateResult, StepOutput, is_reward

REFERENCE = "reference"  # the starting policy's name among the frozen models

if TYPE_CHECKING:
    from lit_rl.types.rollout import Rollout, StepReport
else:

    def __getattr__(name: str) -> type:
        # These two need torch, which reward workers should not wait for.
        if name not in ("Rollout", "StepReport"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("lit_rl.types.rollout"), name)
