"""The few operations that differ by hardware. Nothing outside this package asks what it runs on."""

import torch

from lit_rl.backends.portable import Portable
from lit_rl.backends.protocol import Backend


def choose(device: torch.device, compile: bool = True) -> Backend:
    """Return the back end for a device. Each is imported only here, so a GPU run never builds the CPU's kernels."""
    backend: Backend
    if device.type == "cuda":
        from lit_rl.backends.cuda import Cuda

        backend = Cuda(device)
    elif device.type == "cpu":
        from lit_rl.backends.cpu import Cpu

        backend = Cpu(device)
    else:
        backend = Portable(device)
    if not compile:
        backend.off = dict.fromkeys([*backend.scoring_paths, *backend.decoding_paths], "compile is false")
    return backend
