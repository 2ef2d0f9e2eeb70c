"""Ways to hold fewer activations in a pass. They change no result, and each costs more time than the one before."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import IntEnum
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from lit_rl.backends.protocol import Forwards
from lit_rl.models.attention import standing_in

SLICES = 8  # for any length, since compiled code repeats the MLP for each
HOST_PIECE_BYTES = 2**26  # torch rounds pinned memory up to a power of two, which could double a whole tensor


class Saving(IntEnum):
    """How far a pass goes to save memory. Each level includes those before it."""

    NONE = 0
    RECOMPUTE = 1  # keep only each block's input, and run the block again in backward
    SLICE = 2  # run MLPs and experts on a slice of the tokens at a time
    OFFLOAD = 3  # keep the blocks' inputs on the host

    @classmethod
    def needed(cls, tokens: float, recompute: bool, limits: Sequence[int]) -> "Saving":
        """Return the lowest level for a pass. `limits` are the most tokens that fit at each level but the last."""
        return cls(max(recompute, sum(tokens > limit for limit in limits)))


def recomputed(forward: Callable[..., Any], saving: Saving, *args: Any, **kwargs: Any) -> Any:
    """Run a block's forward, and keep only its inputs for backward."""
    with saved_tensors_hooks(_to_host, _from_host) if saving >= Saving.OFFLOAD else nullcontext():
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def mlps_of(module: nn.Module) -> list[nn.Module]:
    """Find the module's MLPs and stacks of experts. A router is in neither, so its logits are recorded whole."""
    found = []
    for name, part in module.named_children():
        stacked = any(weight.ndim > 2 for weight in part.parameters())
        if stacked if name == "experts" else type(part).__name__.endswith("MLP") and not stacked:
            found.append(part)
        else:
            found += mlps_of(part)
    return found


def sliced_mlps(block: nn.Module, others: Forwards) -> Forwards:
    """Return sliced forwards for the MLPs not yet replaced. `others` stand in for their parts, in backward too."""
    mlps = [mlp for mlp in mlps_of(block) if "forward" not in vars(mlp) and mlp not in others]
    stand_ins = {part: others[part] for mlp in mlps for part in mlp.modules() if part in others}

    def in_slices(mlp: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """Run the MLP a slice of tokens at a time. Each tensor among `args` is `[..., tokens, features]`."""

        def forward(*parts: Any) -> Tensor:
            with nullcontext() if torch.compiler.is_compiling() else standing_in(stand_ins):
                return type(mlp).forward(mlp, *parts, **kwargs)

        run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
        slices = [each.tensor_split(SLICES, dim=-2) if isinstance(each, Tensor) else [each] * SLICES for each in args]
        return torch.cat([run(*parts) for parts in zip(*slices, strict=True) if parts[0].numel()], dim=-2)

    return {mlp: MethodType(in_slices, mlp) for mlp in mlps}  # each new partial would compile its block again


def _to_host(tensor: Tensor) -> tuple[list[Tensor], torch.Size, torch.device]:
    pieces = tensor.detach().flatten().split(HOST_PIECE_BYTES // tensor.itemsize)
    return [piece.to("cpu", non_blocking=tensor.is_cuda, copy=True) for piece in pieces], tensor.shape, tensor.device


def _from_host(kept: tuple[list[Tensor], torch.Size, torch.device]) -> Tensor:
    pieces, shape, device = kept
    return torch.cat([piece.to(device, non_blocking=device.type == "cuda") for piece in pieces]).view(shape)
