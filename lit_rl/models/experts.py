"""LoRA on a mixture's experts, applied at low rank. Importing this needs peft.

peft adds the adapters to a copy of all the experts in every forward pass, by a parametrization that can't be compiled.
Here each token goes through its expert's two small matrices instead, as it does in a linear layer's adapter.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.moe import ExpertsInterface, _grouped_linear

from lit_rl.backends.tensors import contiguous

IMPLEMENTATION = "lit_rl"
MATRICES = "gate_up_proj", "up_proj", "down_proj"
RANK_UNIT = 8  # grouped products need rows of a multiple of 16 bytes


class Adapter(NamedTuple):
    """An adapter that adds `scale · left @ right` to the stacked matrices called `name`."""

    name: str
    left: Tensor
    right: Tensor
    scale: float


class ParamWrapper(lora.ParamWrapper):
    """Hands its adapters on to the experts. It has the name of peft's class, which peft looks for."""

    def forward(self, x: Tensor, *args: Any, adapters: Sequence[Adapter] = (), **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, adapters=adapters, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        names = [name for name in self.active_adapters if name in self.lora_A]
        own = [Adapter(self.parameter_name, *self.get_delta_factors(name)) for name in names]
        return self.base_layer(x, *args, adapters=[*adapters, *own], **kwargs)


def apply_at_low_rank(model: nn.Module) -> None:
    """Change the experts that transformers multiplies in groups. The weights and their names stay peft's."""
    for wrapper in model.modules():
        if type(wrapper) is lora.ParamWrapper and wrapper.parameter_name in MATRICES:
            experts: Any = wrapper.get_base_layer()
            if hasattr(experts, "has_gate") and experts.config._experts_implementation != "eager":
                wrapper.__class__ = ParamWrapper
                experts.config = copy(experts.config)
                experts.config._experts_implementation = IMPLEMENTATION


def _forward(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor, adapters: Sequence[Adapter] = ()) -> Tensor:
    """Run the experts on a row for each token and choice. `chosen` and `weights` are `[tokens, experts a token]`."""
    owners, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(experts.num_experts, device=owners.device), right=True).int()

    def multiply(rows: Tensor, matrices: Tensor) -> Tensor:
        return _grouped_linear(rows, matrices, ends, is_transposed=experts.is_transposed)

    def project(rows: Tensor, name: str) -> Tensor:
        rows = rows.to(getattr(experts, name).dtype)
        outputs = multiply(rows, getattr(experts, name))
        for adapter in adapters:
            if adapter.name == name:
                first, second = _aligned(adapter) if experts.is_transposed else _aligned(adapter)[::-1]
                outputs = outputs + multiply(multiply(rows, first) * adapter.scale, second)
        return outputs + getattr(experts, f"{name}_bias")[owners].to(outputs.dtype) if experts.has_bias else outputs

    rows = hidden[order // chosen.shape[1]]
    if experts.has_gate:
        rows = project(experts._apply_gate(project(rows, "gate_up_proj")), "down_proj")
    else:
        rows = project(experts.act_fn(project(rows, "up_proj")), "down_proj")
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, owners)
    by_token = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, chosen.shape)
    return (by_token * weights[..., None]).sum(dim=1).to(hidden.dtype)


def _aligned(adapter: Adapter) -> tuple[Tensor, Tensor]:
    """Return the adapter's two factors, padded with zeros to a rank that grouped products take."""
    spare = -adapter.left.shape[2] % RANK_UNIT
    return contiguous(pad(adapter.left, (0, spare))), contiguous(pad(adapter.right, (0, 0, 0, spare)))


ExpertsInterface.register(IMPLEMENTATION, _forward)
