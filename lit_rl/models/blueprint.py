"""Frozen copies of a model that is being trained, and may be sharded."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lit_rl.models.precision import weight_types
from lit_rl.models.sharding import whole


class Blueprint:
    """A model's structure without its weights, taken before sharding changes it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._skeleton = skeleton(model)

    @torch.inference_mode(False)  # Lightning validates in that mode, where a sharded weight can't be detached.
    def copy(self, convert: Callable[[str, Tensor], Tensor]) -> Any:
        """Return a frozen copy of the model, with what `convert` makes of each weight and its name."""
        return _copy(self._skeleton, self.model, lambda name, weight: nn.Parameter(convert(name, weight), False))

    def snapshot(self, dtype: torch.dtype | None = None, clone: bool = False, device: str | None = None) -> Any:
        """Return a whole copy of the model as it is now. It shares the weights that need no cast, unless told to clone.

        Every rank must call this when the model is sharded.
        """
        type_of = weight_types(self.model, dtype)
        return self.copy(lambda name, weight: whole(weight.detach().to(dtype=type_of(name), copy=clone)).to(device))


def skeleton(model: nn.Module) -> Any:
    """Return a copy of a model whose weights have no memory."""
    return _copy(model, model, lambda _, old: nn.Parameter(torch.empty_like(old, device="meta"), old.requires_grad))


def _copy(structure: nn.Module, original: nn.Module, convert: Callable[[str, Tensor], Tensor]) -> Any:
    """Copy `structure`, with the buffers, the forward hooks and the converted weights of `original`."""
    weights = dict(original.named_parameters(remove_duplicate=False))
    buffers = dict(original.named_buffers(remove_duplicate=False))
    memo: dict[int, Any] = {id(buffer): buffers[name] for name, buffer in structure.named_buffers()}
    for name, parameter in structure.named_parameters():
        memo[id(parameter)] = convert(name, weights[name])
    for ours, theirs in zip(structure.modules(), original.modules(), strict=True):
        if "quant_state" in vars(theirs):  # a packed weight's scales
            memo[id(ours.quant_state)] = theirs.quant_state
        for name, hooks in vars(theirs).items():
            if name.startswith("_forward_"):  # a hook that the user adds later must act on sampling too
                memo[id(vars(ours)[name])] = _users(hooks) if isinstance(theirs, FSDPModule) else hooks
    return deepcopy(structure, memo)


def _users(hooks: dict[int, Any]) -> dict[int, Any]:
    return type(hooks)({key: hook for key, hook in hooks.items() if "fsdp" not in getattr(hook, "__module__", "")})
