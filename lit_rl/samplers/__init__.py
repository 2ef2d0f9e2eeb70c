"""What draws the policy's turns."""

from lit_rl.samplers.engines.colocated import VLLM
from lit_rl.samplers.engines.server import VLLMServer
from lit_rl.samplers.local import LocalSampler
from lit_rl.samplers.protocol import Completion, Progress, RemoteSampler, Request, Sampler

__all__ = ["VLLM", "Completion", "LocalSampler", "Progress", "RemoteSampler", "Request", "Sampler", "VLLMServer"]
