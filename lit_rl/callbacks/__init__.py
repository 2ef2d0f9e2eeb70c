"""Lightning callbacks. Each reads what a step returns, and knows the module only by a few attributes."""

from lit_rl.callbacks.checkpoints import Checkpoints
from lit_rl.callbacks.curriculum import Curriculum
from lit_rl.callbacks.episodes import EpisodeLog
from lit_rl.callbacks.health import Health
from lit_rl.callbacks.hints import Hints
from lit_rl.callbacks.kl import AdaptiveKLController, FixedKLController
from lit_rl.callbacks.preemption import Preemption
from lit_rl.callbacks.progress import Progress
from lit_rl.callbacks.reference import RefreshReference
from lit_rl.callbacks.samples import SampleLog
from lit_rl.callbacks.summary import Summary

__all__ = [
    "AdaptiveKLController",
    "Checkpoints",
    "Curriculum",
    "EpisodeLog",
    "FixedKLController",
    "Health",
    "Hints",
    "Preemption",
    "Progress",
    "RefreshReference",
    "SampleLog",
    "Summary",
]
