"""What the hardware is, the precision that suits it, and how fast it can be."""

from collections.abc import Callable
from shutil import which
from time import perf_counter
from typing import Literal

import torch

from lit_rl.errors import require

NATIVE_BF16 = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's


def default_precision(accelerator: str = "auto") -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """Choose `bf16-mixed` where bf16 has instructions of its own, since emulated it is slower than fp32.

    An older GPU's tensor cores take only fp16, so it gets `16-mixed`. Anything else gets `32-true`.
    """
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    on_cpu = accelerator == "cpu" or (accelerator == "auto" and not torch.backends.mps.is_available())
    return "bf16-mixed" if on_cpu and any(map(torch.cpu.get_capabilities().get, NATIVE_BF16)) else "32-true"


def require_float8(device: torch.device) -> None:
    """Refuse a device whose attention can't read keys in float8's format e4m3."""
    require(
        device.type == "cpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)),
        "A float8 cache needs a GPU of compute capability 8.9 or more, such as an RTX 4090, an L4 or an H100. Triton "
        "has no e4m3 for older ones, such as an A100 or a T4. Unset the sampler's cache_dtype.",
    )


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        memory = f"{torch.cuda.mem_get_info(device)[0] / 1e9:.1f} of {card.total_memory / 1e9:.1f} GB free"
        return f"{card.name}, compute capability {card.major}.{card.minor}, {memory}, CUDA {torch.version.cuda}"
    if device.type != "cpu":
        return "an accelerator"
    name, vectors = torch.cpu.get_capabilities().get("cpu_name"), torch.backends.cpu.get_cpu_capability()
    unseen = which("nvidia-smi") and not torch.cuda.is_available()
    hint = ". NVIDIA's driver is installed, but this torch sees no GPU" if unseen else ""
    return f"{name}, {vectors}, {torch.get_num_threads()} threads{hint}"


def matmul_rate(device: torch.device, dtype: torch.dtype, multiply: Callable[..., object] = torch.mm) -> float:
    """Measure the FLOPs a second of a large matrix product."""
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / fastest(lambda: multiply(matrix, matrix.T), device)


def bandwidth(device: torch.device) -> float:
    """Measure how many bytes a second are read from a tensor that no cache holds."""
    numbers = torch.ones(2**28, device=device)
    return numbers.nbytes / fastest(numbers.sum, device)


def fastest(work: Callable[[], object], device: torch.device) -> float:
    """Return the least time in seconds of ten runs of the work."""
    times = []
    for _ in range(10):
        start = perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(perf_counter() - start)
    return min(times)
