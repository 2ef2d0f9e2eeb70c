"""Stand-ins for a model's embedding, and for the block of Llama, Qwen2 and Qwen3, on the tuned path on a CPU.

A block is one node of the graph. It keeps its input and its queries, keys and values, and backward recomputes the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_rl.models.attention import Layer, Layout
from lit_rl.models.gradients import adds_in_place, run
from lit_rl.models.layers import GatedMLP, Linear, Lookup, Norm

KNOWN = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")
ACTIVATION_BYTES_A_WEIGHT = 2.0  # while all activations take less, blocks also keep their MLP's, which saves time


def fused_embedding(module: Any) -> Callable[[Tensor], Tensor] | None:
    if type(module) is not nn.Embedding or module.max_norm or module.scale_grad_by_freq or module.sparse:
        return None
    return partial(run, Lookup(module)) if _untouched(module) else None


def fused_block(module: Any, linear: Callable[..., Linear] = Linear) -> Callable[..., Tensor] | None:
    """What can stand in for the block's forward, or `None` if the block is unknown, changed or sharded."""
    if type(module).__name__ not in KNOWN or not type(module).__module__.startswith("transformers.models."):
        return None
    attention, mlp = module.self_attn, module.mlp
    groups = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
    groups += [[mlp.gate_proj], [mlp.up_proj], [mlp.down_proj]]
    plain = all(type(layer) is nn.Linear for group in groups for layer in group)
    if not plain or attention.config.hidden_act != "silu" or not all(map(_untouched, module.children())):
        return None
    qkv, out, gate, up, down = (linear(*group) for group in groups)
    norm, gated = Norm(module.input_layernorm), GatedMLP(Norm(module.post_attention_layernorm), gate, up, down)
    # Not the block itself: it would hold its own forward in a cycle, and a decoding copy would outlive its rollout.
    parts = list(module.children())

    def forward(hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], layout: Layout, **_: Any) -> Tensor:
        block = _Block(parts, norm, qkv, attention, out, gated, position_embeddings, layout)
        return run(block, hidden.flatten(0, 1)).view_as(hidden)

    return forward


def _untouched(module: nn.Module) -> bool:
    """Whether nothing in it is hooked, patched or parametrized."""
    return all(map(adds_in_place, module.parameters())) and not any(
        part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part) or "parametrizations" in part._modules
        for part in module.modules()
    )


@dataclass
class _Block:
    """One pass through a block, as a `Differentiable`."""

    parts: list[nn.Module]
    norm: Norm
    qkv: Linear
    attention: Any
    out: Linear
    mlp: GatedMLP
    rotation: tuple[Tensor, Tensor]
    layout: Layout

    def weights(self) -> list[Tensor]:
        return [weight for part in self.parts for weight in part.parameters()]

    def forward(self, inputs: Tensor, keep: bool) -> tuple[Tensor, list[Tensor]]:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else inputs.dtype
        mixed = self.qkv(self.norm(inputs, dtype))
        middle = inputs + self.out(self._attend(mixed))
        kept = [inputs, mixed]
        change, wide = self.mlp(middle, dtype, keep and self._has_room(kept, dtype))
        return middle + change, kept + wide

    def backward(self, d_outputs: Tensor, kept: Sequence[Tensor]) -> Tensor:
        inputs, mixed, *wide = kept
        with torch.enable_grad():
            mixed = mixed.detach().requires_grad_()
            attended = self._attend(mixed)
        d_middle = self.mlp.backward(d_outputs.to(mixed.dtype), inputs + self.out(attended), wide).add_(d_outputs)
        d_attended = self.out.backward(d_middle.to(mixed.dtype), attended)
        norms: list[Any] = [norm.weight for norm in self._head_norms() if norm.weight.requires_grad]
        d_mixed, *d_norms = torch.autograd.grad(attended, [mixed, *norms], d_attended)
        for weight, d_weight in zip(norms, d_norms, strict=True):
            weight.grad += d_weight
        normed, unit, factor = self.norm.again(inputs, mixed.dtype)
        return self.norm.backward(self.qkv.backward(d_mixed, normed), unit, factor).add_(d_middle)

    def _has_room(self, kept: list[Tensor], dtype: torch.dtype) -> bool:
        """Whether the spare allowance of all blocks covers `gate` and `up` for this block and those before it."""
        config = self.attention.config
        allowance = ACTIVATION_BYTES_A_WEIGHT * sum(weight.numel() for weight in self.weights())
        spare = (allowance - sum(tensor.nbytes for tensor in kept)) * config.num_hidden_layers
        return (self.attention.layer_idx + 1) * 2 * len(kept[0]) * config.intermediate_size * dtype.itemsize <= spare

    def _head_norms(self) -> list[Any]:
        return [self.attention.q_norm, self.attention.k_norm] if hasattr(self.attention, "q_norm") else []

    def _attend(self, mixed: Tensor) -> Tensor:
        attention, tokens = self.attention, self.rotation[0].shape[1]
        heads, shared = attention.config.num_attention_heads, attention.config.num_key_value_heads
        turned, value = mixed.view(-1, tokens, heads + 2 * shared, attention.head_dim).split(
            [heads + shared, shared], 2
        )
        if norms := self._head_norms():
            pairs = zip(norms, turned.split([heads, shared], dim=2), strict=True)
            turned = torch.cat([Norm(norm)(part, mixed.dtype) for norm, part in pairs], dim=2)
        query, key = _rotate(turned, *self.rotation).transpose(1, 2).split([heads, shared], dim=1)
        layer = Layer(attention.layer_idx, attention.scaling, getattr(attention, "sliding_window", None), None)
        return self.layout.attend(layer, query, key, value.transpose(1, 2)).reshape(len(mixed), -1)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = (table[:, :, None].to(heads.dtype) for table in (cos, sin))
    return torch.addcmul(heads * cos, torch.cat([-second, first], dim=-1), sin)
