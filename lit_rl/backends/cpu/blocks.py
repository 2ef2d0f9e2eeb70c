"""A stand-in for the block of Llama, Qwen2 and Qwen3.

A block is one node of the graph. It keeps its input and what goes in and out of attention. What else its products give
it keeps while there is room, and otherwise recomputes.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lit_rl.backends.cpu.arena import cast, empty
from lit_rl.backends.cpu.kernels import builds, has_kernels, kernel
from lit_rl.backends.cpu.layers import GatedMLP, Linear, Norm
from lit_rl.backends.cpu.tree import KernelTree
from lit_rl.backends.hooks import replaceable
from lit_rl.backends.portable.gradients import gradient_of
from lit_rl.backends.protocol import Backend, Layer, Layout
from lit_rl.backends.tensors import product_dtype

KNOWN = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")
# Within this allowance, blocks keep their MLP's activations too. Products are slower in fp32, so there it is larger.
ACTIVATIONS_A_WEIGHT = {torch.float32: 2, torch.bfloat16: 2 / 3}
LEAST_WEIGHTS = 2**24  # a smaller model has the allowance of one this large, since it could save little memory


def fused_block(
    module: Any, backend: Backend, autocast: torch.dtype | None = None, linear: Callable[..., Linear] = Linear
) -> "FusedBlock | None":
    """Return a stand-in for the block's forward, or `None` if the block is unknown, changed or without kernels."""
    if type(module).__name__ not in KNOWN or not type(module).__module__.startswith("transformers.models."):
        return None
    attention, mlp = module.self_attn, module.mlp
    groups = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
    groups += [[mlp.gate_proj], [mlp.up_proj], [mlp.down_proj]]
    plain = all(type(layer) is nn.Linear for group in groups for layer in group)
    if not (plain and attention.config.hidden_act == "silu" and replaceable(module)):
        return None
    weights = list(module.parameters())
    computed = any("parametrizations" in part._modules for part in module.modules())
    if computed or not (has_kernels(*weights) and all(weight.is_contiguous() for weight in weights)):
        return None
    dtype = autocast or weights[0].dtype
    streams = {weight.dtype for weight in weights}
    if dtype == torch.float16 or not all(builds("tokenwise", STREAM=stream, OPERAND=dtype) for stream in streams):
        return None
    if not builds("tree", OPERAND=dtype, DIM=attention.head_dim):
        return None
    qkv, out, gate, up, down = (linear(*group) for group in groups)
    gated = GatedMLP(Norm(module.post_attention_layernorm), gate, up, down)
    # Gradients that don't exist yet will take the activations' place, block by block.
    vacant = sum(weight.nbytes for weight in weights if weight.requires_grad and weight.grad is None)
    return FusedBlock(backend, weights, vacant, Norm(module.input_layernorm), qkv, _Attention(attention), out, gated)


@dataclass
class FusedBlock:
    """A block's parts. Calling it stands in for the block's forward."""

    backend: Backend
    weights: list[Tensor]
    vacant_bytes: int
    norm: Norm
    qkv: Linear
    attention: "_Attention"
    out: Linear
    mlp: GatedMLP

    @torch.compiler.disable  # for blocks that the user has compiled
    def __call__(self, hidden: Tensor, *, position_embeddings: Sequence[Tensor], layout: Layout, **_: Any) -> Tensor:
        last = self.attention.index == self.attention.config.num_hidden_layers - 1
        read = layout.read if last and isinstance(layout, KernelTree) else None
        one_pass = _Pass(**vars(self), rotation=position_embeddings, layout=layout, read=read)
        if torch.is_grad_enabled():
            return _OwnBackward.apply(one_pass, hidden.flatten(0, 1), *self.weights).view_as(hidden)
        return one_pass.forward(hidden.flatten(0, 1), keep=False)[0].view_as(hidden)


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one_pass: "_Pass", inputs: Tensor, *weights: Tensor) -> Tensor:
        outputs, kept = one_pass.forward(inputs, keep=True)
        ctx.one_pass = one_pass
        ctx.save_for_backward(*kept)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        d_weights = []
        with ExitStack() as stack:
            for weight in ctx.one_pass.weights:
                total, d_weight = stack.enter_context(gradient_of(weight, ctx.one_pass.backend))
                d_weights.append(d_weight)
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = total  # where the layers add to, for now
            return None, ctx.one_pass.backward(grads[0], ctx.saved_tensors), *d_weights


@dataclass
class _Pass(FusedBlock):
    """One pass through a block. After attention it computes only the tokens to be `read`."""

    rotation: Sequence[Tensor]
    layout: Any
    read: Tensor | None

    def forward(self, inputs: Tensor, keep: bool) -> tuple[Tensor, list[Tensor]]:
        dtype = product_dtype(inputs)
        mixed = self.qkv(self.norm(inputs, dtype))
        attended, *softmax = self.attention(mixed, self.rotation, self.layout, keep)
        attended = self._pick(attended)
        middle = self._middle(inputs, attended)
        kept = [inputs, mixed, attended, *softmax]
        change, wide = self.mlp(middle, dtype, keep and self._has_room(kept, dtype))
        return self._spread(cast(change, middle.dtype).add_(middle), inputs), kept + (wide and [middle, *wide])

    def backward(self, d_outputs: Tensor, kept: Sequence[Tensor]) -> Tensor:
        inputs, mixed, attended, softmax, *more = kept
        middle, *wide = more or [self._middle(inputs, attended)]
        d_outputs = self._pick(d_outputs)
        dtype = mixed.dtype
        d_middle = self.mlp.backward(cast(d_outputs, dtype), middle, wide).add_(d_outputs)
        d_attended = self._spread(self.out.backward(cast(d_middle, dtype), attended), inputs)
        results = self._spread(attended, inputs), softmax
        d_mixed = self.attention.backward(d_attended, mixed, results, self.rotation, self.layout)
        d_normed = self.qkv.backward(d_mixed, self.norm(inputs, dtype))
        return self.norm.backward(d_normed, inputs).add_(self._spread(d_middle, inputs))

    def _middle(self, inputs: Tensor, attended: Tensor) -> Tensor:
        return cast(self.out(attended), inputs.dtype).add_(self._pick(inputs))

    def _pick(self, tokens: Tensor) -> Tensor:
        return tokens if self.read is None else tokens.index_select(0, self.read)

    def _spread(self, picked: Tensor, inputs: Tensor) -> Tensor:
        if self.read is None:
            return picked
        return empty((len(inputs), picked.shape[1]), picked).zero_().index_copy_(0, self.read, picked)

    def _has_room(self, kept: list[Tensor], dtype: torch.dtype) -> bool:
        """Return whether all blocks' spare allowance covers the MLP's activations in this block and those before it."""
        config, inputs = self.attention.config, kept[0]
        weights = max(sum(weight.numel() for weight in self.weights), LEAST_WEIGHTS / config.num_hidden_layers)
        allowance = ACTIVATIONS_A_WEIGHT[dtype] * weights * dtype.itemsize
        spare = (allowance + self.vacant_bytes - sum(tensor.nbytes for tensor in kept)) * config.num_hidden_layers
        more = inputs.nbytes + 2 * len(inputs) * config.intermediate_size * dtype.itemsize
        return (self.attention.index + 1) * more <= spare


class _Attention:
    """Attention between its projections. `mixed` holds each token's queries, keys and values side by side."""

    def __init__(self, module: Any) -> None:
        self.config, self.dim, self.index = module.config, module.head_dim, module.layer_idx
        self.layer = Layer(module.layer_idx, module.scaling, getattr(module, "sliding_window", None), None)
        self.heads = [len(part.weight) // self.dim for part in (module.q_proj, module.k_proj, module.v_proj)]
        self.norms = [Norm(module.q_norm), Norm(module.k_norm)] if hasattr(module, "q_norm") else []

    def __call__(self, mixed: Tensor, rotation: Sequence[Tensor], layout: Any, keep: bool) -> list[Tensor]:
        """Return the outputs, and on request their softmax. `backward` needs both, and what this leaves in `mixed`."""
        turned = self._rotate_(self._normed(mixed) if self.norms else mixed, rotation, 1.0)
        if keep:
            assert type(layout) is KernelTree, "decoding has gradients enabled"
            outputs, softmax = layout.forward(self.layer, *self._split(turned))
            return [outputs.flatten(1), softmax]
        parts = turned.view(*rotation[0].shape[:2], -1, self.dim).transpose(1, 2).split_with_sizes(self.heads, 1)
        return [layout.attend(self.layer, *parts).reshape(len(mixed), -1)]

    def backward(
        self, d_outputs: Tensor, mixed: Tensor, results: Sequence[Tensor], rotation: Sequence[Tensor], row: KernelTree
    ) -> Tensor:
        turned = self._rotate_(self._normed(mixed), rotation, 1.0) if self.norms else mixed
        d_mixed = empty(mixed.shape, mixed)
        d_outputs = d_outputs.view(len(mixed), -1, self.dim)
        results = results[0].view_as(d_outputs), results[1]
        row.backward(self.layer, self._split(d_mixed), d_outputs, results, self._split(turned))
        self._rotate_(d_mixed, rotation, -1.0)
        for norm, d_part, part in zip(self.norms, self._split(d_mixed), self._split(mixed), strict=False):
            d_part.copy_(norm.backward(d_part.flatten(0, 1), part.flatten(0, 1)).view_as(part))
        return d_mixed

    def _split(self, mixed: Tensor) -> Sequence[Tensor]:
        return mixed.view(len(mixed), -1, self.dim).split_with_sizes(self.heads, 1)

    def _normed(self, mixed: Tensor) -> Tensor:
        *parts, value = self._split(mixed)
        pairs = zip(self.norms, parts, strict=True)
        normed = [norm(part.flatten(0, 1), part.dtype).view_as(part) for norm, part in pairs]
        return torch.cat([*normed, value], dim=1).flatten(1)

    def _rotate_(self, mixed: Tensor, rotation: Sequence[Tensor], direction: float) -> Tensor:
        cos, sin = (table.contiguous().view(len(mixed), self.dim) for table in rotation)
        assert mixed.shape[1] == sum(self.heads) * self.dim
        rotate = kernel("tokenwise", "rotate", STREAM=cos.dtype, OPERAND=mixed.dtype)
        rotate(mixed, cos, sin, self.heads[0] + self.heads[1], direction)
        return mixed
