"""Frozen copies of a model that is being trained, and may be sharded."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rl.models.blocks import fused_block
from lit_rl.models.head import LogitShape, head_centre
from lit_rl.models.layers import Linear
from lit_rl.models.lora import unwrap
from lit_rl.models.sharding import whole


class Blueprint:
    """A model's structure without its weights, taken before sharding changes it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._skeleton = _copy(model, model, lambda weight: torch.empty_like(weight, device="meta"))

    @torch.inference_mode(False)  # which Lightning validates in, and where a sharded weight can't be detached
    def snapshot(self, dtype: torch.dtype | None = None, clone: bool = False, device: str | None = None) -> Any:
        """The model as it is now, whole and frozen. It shares the weights that need no cast, unless told to clone.

        Every rank must call this when the model is sharded.
        """
        return _copy(self._skeleton, self._model, lambda weight: whole(weight.to(dtype=dtype, copy=clone)).to(device))

    def for_decoding(self, dtype: torch.dtype | None, tuned: bool) -> Any:
        """A transformers model whose weights are cast, and on a CPU laid out for small batches, once a rollout."""
        model = unwrap(self.snapshot(dtype))
        if not all(weight.requires_grad for weight in self._model.parameters()):
            return model  # what follows copies weights, and a run that freezes most of them does so to save memory
        head = model.get_output_embeddings()
        if tuned and (centre := head_centre(head.weight, LogitShape.of(model), head.weight.dtype)) is not None:
            head.weight = nn.Parameter(head.weight - centre.to(head.weight.dtype), requires_grad=False)
        if _can_pack(head.weight):
            _pack(model, tuned)
        return model


class _PackedLinear(Linear):
    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__(*layers)
        self._product = _packed(*self.joined(layers[0].weight.dtype))

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._product(inputs)


def _pack(module: Any, tuned: bool) -> None:
    kind = type(module)
    if fused := tuned and fused_block(module, _PackedLinear):
        module.forward = fused
    elif kind is nn.Linear:
        module.forward = _packed(module.weight, module.bias)
    elif kind is Conv1D:
        module.forward = _packed(module.weight.T.contiguous(), module.bias)
    else:
        for child in module.children():
            _pack(child, tuned)


def _copy(structure: nn.Module, source: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
    """A copy of `structure` that holds `source`'s buffers and its converted weights."""
    weights = dict(source.named_parameters(remove_duplicate=False))
    buffers = dict(source.named_buffers(remove_duplicate=False))
    memo: dict[int, Any] = {id(buffer): buffers[name] for name, buffer in structure.named_buffers()}
    for name, parameter in structure.named_parameters():
        memo[id(parameter)] = nn.Parameter(convert(weights[name].detach()), requires_grad=False)
    return deepcopy(structure, memo)


def _can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _packed(weight: Tensor, bias: Tensor | None) -> Any:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")
