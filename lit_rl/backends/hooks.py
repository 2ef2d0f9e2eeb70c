"""Telling whether the user has changed a module, which must then run as it is."""

from torch import nn
from torch.nn.modules import module as every_module

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def hooked(module: nn.Module) -> bool:
    """Return whether calling any part of the module would run a hook or a patched forward."""
    if any(getattr(every_module, f"_global{kind}") for kind in HOOKS):
        return True
    hooks = (hook for part in module.modules() for kind in HOOKS for hook in getattr(part, kind).values())
    # Once asked for hidden states, transformers leaves idle hooks of its own behind.
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks) or any(
        "forward" in vars(part) for part in module.modules()
    )


def replaceable(block: nn.Module) -> bool:
    """Return whether a stand-in may replace the block's forward. The block's own hooks still run around it."""
    return "forward" not in vars(block) and not any(map(hooked, block.children()))
