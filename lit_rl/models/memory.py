"""An estimate of the memory that a run needs on each device, and the defaults that follow from it."""

from dataclasses import dataclass
from typing import Any

import torch

from lit_rl.models.lora import is_adapted, unwrap
from lit_rl.models.network import blocks_of

USABLE = 0.85  # of a device's free memory. The rest is for fragments, workspaces and what the estimate misses
TOKEN_STEP, MOST_TOKENS = 512, 16_384  # larger micro-batches are no faster
LEAST_CACHE_BYTES, USUAL_CACHE_BYTES = 5e8, 4e9
HEAD_BYTES = 1e9  # a chunk of logits, and its copies
# Autograd keeps about this many bytes for each feature that goes in or out of a block's matrices, in 16 bits or 32.
# It was fitted to uncompiled Qwen3 blocks, and compiled ones keep less.
BYTES_A_FEATURE = {2: 4.0, 4: 5.0}
LORA_FACTOR = 1.2  # each adapter keeps its own copy of its input


@dataclass(frozen=True)
class Footprint:
    """Bytes on one device.

    Attributes:
        resident: The weights, the reference and the optimizer's state.
        sampling: What sampling adds, but for its cache.
        update: What an update adds, but for its activations.
        activations: Those of one token of a micro-batch.
        cached: One token's keys and values.
    """

    resident: float
    sampling: float
    update: float
    activations: float
    cached: float

    def micro_batch_tokens(self, memory: float) -> int:
        """The most that fit in this much free memory."""
        tokens = (USABLE * memory - self.resident - self.update) // (self.activations * TOKEN_STEP) * TOKEN_STEP
        return int(min(MOST_TOKENS, max(TOKEN_STEP, tokens)))

    def cache_bytes(self, memory: float, most_tokens: int | None = None) -> float:
        """Likewise. It is in whole GB, so that shapes repeat from run to run and compiled code is found again."""
        room = USABLE * memory - self.resident - self.sampling
        if most_tokens is not None:
            room = min(room, most_tokens * self.cached + USUAL_CACHE_BYTES)  # with room for the logits
        return max(LEAST_CACHE_BYTES, room // 1e9 * 1e9)

    def peaks(self, micro_batch_tokens: int, cache_bytes: float) -> tuple[float, float]:
        """While sampling, and in the update."""
        update = self.update + micro_batch_tokens * self.activations
        return self.resident + self.sampling + cache_bytes, self.resident + update


def footprint(
    policy: Any,
    critic: Any = None,
    *,
    autocast: torch.dtype | None,
    reference: bool,
    recompute: bool,
    tuned: bool = True,
    training: bool = True,
    ranks: int = 1,
    sharded: bool = False,
) -> Footprint:
    """It reads only shapes and types, so the models may be on the meta device. The optimizer is taken to be AdamW."""
    models, shards = [policy] if critic is None else [policy, critic], ranks if sharded else 1
    weights = [weight for model in models for weight in model.parameters()]
    trained = sum(weight.nbytes for weight in weights if weight.requires_grad) if training else 0
    width = (autocast or policy.dtype).itemsize

    def copied(model: Any, all_of_it: bool) -> int:
        return sum(weight.numel() * width for weight in model.parameters() if all_of_it or weight.itemsize != width)

    buckets = trained if ranks > 1 and not sharded else 0  # DDP's
    frozen_copy = copied(policy, True) if reference and not is_adapted(policy) else 0
    head = unwrap(policy).get_output_embeddings().weight
    # Autocast's casts stay until backward. FSDP2 instead gathers the embedding and the head, with their gradients.
    casts = 4 * head.nbytes * len(models) if sharded else sum(copied(model, False) for model in models)
    logits = 0 if tuned else 16 * len(head)
    return Footprint(
        resident=(sum(weight.nbytes for weight in weights) + 2 * trained + frozen_copy) / shards + buckets,
        sampling=copied(policy, sharded) + head.numel() * width * (not is_adapted(policy)),  # the centred head
        update=trained / shards + casts + HEAD_BYTES,
        activations=sum(_activations(model, width, recompute) for model in models) + logits,
        cached=cached_bytes(policy.config, width),
    )


def cached_bytes(config: Any, itemsize: int) -> int:
    """The size of one token's keys and values, over all layers."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * head_dim * itemsize


def _activations(model: Any, width: int, recompute: bool) -> float:
    config = model.config.get_text_config()
    experts = getattr(config, "num_experts_per_tok", None) or 1

    def features(block: Any) -> int:
        matrices = (weight for name, weight in block.named_parameters() if weight.ndim > 1 and "lora_" not in name)
        return sum(sum(weight.shape[-2:]) * (experts if weight.ndim == 3 else 1) for weight in matrices)

    factor = BYTES_A_FEATURE.get(width, 10.0) * (LORA_FACTOR if is_adapted(model) else 1)
    kept = [factor * features(block) for block in blocks_of(model) or [model]]
    # Backward's temporaries take about as much as two blocks keep.
    return 2 * max(kept) + (4 * config.hidden_size * len(kept) if recompute else sum(kept))
