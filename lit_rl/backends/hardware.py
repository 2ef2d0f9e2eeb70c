"""The precision that suits the hardware."""

import torch

NATIVE_BF16 = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's


def default_precision(accelerator: str = "auto") -> str:
    """`bf16-mixed` where bf16 has instructions of its own, else `32-true`: emulated, it is slower than fp32."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif accelerator == "cpu" or (accelerator == "auto" and not torch.backends.mps.is_available()):
        capabilities = torch.cpu.get_capabilities()
        native = any(capabilities.get(name) for name in NATIVE_BF16)
    else:
        native = False
    return "bf16-mixed" if native else "32-true"
