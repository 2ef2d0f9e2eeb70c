"""What draws the policy's turns."""

from lit_rl.samplers.local import LocalSampler
from lit_rl.samplers.protocol import Completion, Progress, Request, Sampler

__all__ = ["Completion", "LocalSampler", "Progress", "Request", "Sampler"]
