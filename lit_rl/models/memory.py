"""An estimate of the memory that a run needs on each device, and the defaults that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple, Self

import torch

from lit_rl.models.layers import cached_bytes
from lit_rl.models.lora import is_adapted, unwrap
from lit_rl.models.quantization import packed_shapes
from lit_rl.models.routers import experts_per_token
from lit_rl.models.saving import SLICES, Saving, mlps_of
from lit_rl.models.scorer import blocks_of
from lit_rl.models.vision import vision_of

USABLE = 0.85  # This share of free memory is planned. The rest is for fragments, workspaces and what the sums miss.
TOKEN_STEP, MOST_TOKENS = 512, 16_384  # Larger micro-batches are no faster.
LEAST_CACHE_BYTES, USUAL_CACHE_BYTES = 5e8, 4e9
HEAD_BYTES = 1e9  # This holds a chunk of logits, and its copies.
# Autograd keeps about this many bytes for each feature that goes in or out of a block's matrices, in 16 bits or 32.
# The figure for 16 bits is checked against uncompiled Qwen3 blocks, and compiled ones should keep less.
BYTES_A_FEATURE = {2: 4.0, 4: 5.0}
LORA_FACTOR = 0.75  # Frozen norms and matrices need less kept.
MOST_PADDING = 1.25  # An episode that is longer than a micro-batch is padded, so that few lengths are compiled.


class Plan(NamedTuple):
    """The settings that change only memory and speed. `limits` has the most tokens that fit with each `Saving`."""

    recompute: bool
    micro_batch_tokens: int
    cache_bytes: float
    limits: tuple[int, ...] = ()

    def largest_pass(self, longest: int) -> tuple[float, Saving]:
        """Return the largest pass's tokens, and how it saves memory. The longest episode always runs whole."""
        tokens = self.micro_batch_tokens if longest <= self.micro_batch_tokens else MOST_PADDING * longest
        return tokens, Saving.needed(tokens, self.recompute, self.limits)


Asked = tuple[bool | None, int | None, float | None]  # In this plan, each `None` is left to the device's memory.


class TowerFootprint(NamedTuple):
    """The bytes that pictures add."""

    weights: float = 0  # the vision tower's, which is whole on every device
    passing: float = 0  # those of its pass over one picture
    features: float = 0  # one image token's. They wait on the host, and a micro-batch's go to the device


NO_TOWER = TowerFootprint()


@dataclass(frozen=True)
class Footprint:
    """Bytes on one device."""

    resident: float  # the weights, the reference and the optimizer's state
    sampling: float  # what sampling adds, but for its cache
    update: float  # what an update adds, but for its activations
    activations: dict[Saving, float]  # those of one token of a micro-batch, with each way of saving memory
    cached: float  # one token's keys and values
    inputs: float  # one token's inputs to all the blocks
    folded: float = 0  # the copies of weights that peft adds adapters to, kept unless blocks are recomputed
    tower: TowerFootprint = NO_TOWER  # the part of the other fields that is for pictures

    def with_tower(self, tower: TowerFootprint) -> Self:
        return replace(
            self,
            resident=self.resident + tower.weights,
            sampling=self.sampling + tower.passing,
            update=self.update + tower.passing,
            activations={saving: each + tower.features for saving, each in self.activations.items()},
            tower=tower,
        )

    def fill(self, asked: Asked, memory: float, longest: int, most_cached: float = inf) -> Plan:
        """Settle a plan for this much free memory, an episode of `longest` tokens, and `most_cached` in all."""
        for_update, for_cache = (USABLE * memory - self.resident - phase for phase in (self.update, self.sampling))
        limits = [int((for_update - self._folded(saving)) // self.activations[saving]) for saving in Saving]
        recompute, tokens, cache_bytes = asked
        if recompute is None:
            recompute = max(longest, tokens or 0) > limits[Saving.NONE]
        most = limits[Saving(recompute)] // TOKEN_STEP * TOKEN_STEP
        # In whole GB, so that shapes repeat from run to run and compiled code is found again. Logits need room too.
        room = min(for_cache, most_cached * self.cached + USUAL_CACHE_BYTES) // 1e9 * 1e9
        return Plan(
            recompute,
            tokens or min(MOST_TOKENS, max(TOKEN_STEP, most)),
            cache_bytes or max(LEAST_CACHE_BYTES, room),
            () if asked[0] is False else tuple(limits[:-1]),
        )

    def peaks(self, plan: Plan, longest: int) -> tuple[float, float]:
        """Return the peaks of sampling and of the update, where a full micro-batch saves less and may take the most."""
        sampling = self.sampling + max(plan.cache_bytes, longest * self.cached)
        passes = plan.largest_pass(0), plan.largest_pass(longest)
        update = self.update + max(tokens * self.activations[how] + self._folded(how) for tokens, how in passes)
        return self.resident + sampling, self.resident + update

    def on_host(self, plan: Plan, longest: int) -> float:
        """Return the bytes that the longest episode offloads."""
        tokens, saving = plan.largest_pass(longest)
        return tokens * self.inputs if saving >= Saving.OFFLOAD else 0

    def _folded(self, saving: Saving) -> float:
        return 0 if saving else self.folded


def footprint(
    policy: Any,
    critic: Any = None,
    *,
    frozen: Sequence[Any] = (),
    autocast: torch.dtype | None,
    reference: bool,
    tuned: bool = True,
    training: bool = True,
    ranks: int = 1,
    sharded: bool = False,
) -> Footprint:
    """Estimate a run with AdamW. This reads only shapes and types, so the models may be on the meta device."""
    models = [policy] if critic is None else [policy, critic]
    shards = ranks if sharded else 1
    weights = [weight for model in models for weight in model.parameters()]
    trained = sum(weight.nbytes for weight in weights if weight.requires_grad) if training else 0
    width = (autocast or policy.dtype).itemsize

    def copied(model: Any, all_of_it: bool) -> int:
        sizes = ((x, x.numel() * width if x.is_floating_point() else x.nbytes) for x in model.parameters())
        return sum(size for weight, size in sizes if all_of_it or size != weight.nbytes)

    folded = [_folded(block) for model in models for block in blocks_of(model)] or [0]
    buckets = trained if ranks > 1 and not sharded else 0  # DDP keeps these.
    copies = [*frozen, *[policy] * (reference and not is_adapted(policy))]
    frozen_bytes = sum(copied(model, True) for model in copies)
    head = unwrap(policy).get_output_embeddings().weight
    # Autocast's casts stay until backward. FSDP2 instead gathers the embedding and the head, with their gradients.
    casts = 4 * head.nbytes * len(models) if sharded else sum(copied(model, False) for model in models)
    logits = 0 if tuned else 16 * len(head)
    centred_head = head.numel() * width * (not is_adapted(policy))
    return Footprint(
        resident=(sum(weight.nbytes for weight in weights) + 2 * trained + frozen_bytes) / shards + buckets,
        sampling=copied(policy, sharded) + max(folded) + centred_head,
        update=trained / shards + casts + 2 * max(folded) + HEAD_BYTES,
        activations={saving: sum(_activations(model, width, saving) for model in models) + logits for saving in Saving},
        cached=cached_bytes(policy.config, width),
        inputs=sum(_stream_bytes(model) * len(blocks_of(model)) for model in models),
        folded=sum(folded),
    )


def tower_footprint(model: Any, patches: int, width: int) -> TowerFootprint:
    """Estimate what pictures of so many patches add, for a tower that runs in `width` bytes a number."""
    if not (patches and (vision := vision_of(model))):
        return NO_TOWER
    tower, text = model.config.vision_config, model.config.get_text_config()
    # It keeps nothing for a backward pass, so only one block's features are alive, with their temporaries.
    passing = 4 * patches * (tower.hidden_size + tower.intermediate_size)
    features = text.hidden_size * (1 + len(getattr(tower, "deepstack_visual_indexes", ())))
    return TowerFootprint(width * sum(map(torch.numel, vision.weights.values())), width * passing, width * features)


def _folded(block: Any) -> int:
    wrappers = (part for part in block.modules() if hasattr(part, "get_param"))
    return sum(wrapper.get_param().nbytes for wrapper in wrappers if type(wrapper).__module__.startswith("peft."))


def _activations(model: Any, width: int, saving: Saving) -> float:
    experts = experts_per_token(model.config) or 1

    def features(block: Any) -> int:
        matrices = (weight for name, weight in block.named_parameters() if weight.ndim > 1 and "lora_" not in name)
        shapes = [weight.shape for weight in matrices if weight.is_floating_point()] + packed_shapes(block)
        return sum(sum(shape[-2:]) * (experts if len(shape) == 3 else 1) for shape in shapes)

    factor = BYTES_A_FEATURE.get(width, 10.0) * (LORA_FACTOR if is_adapted(model) else 1)
    blocks = blocks_of(model)
    sliced = (1 - 1 / SLICES) * (saving >= Saving.SLICE)
    kept = [factor * (features(block) - sliced * sum(map(features, mlps_of(block)))) for block in blocks]
    if not (blocks and saving):
        kept = kept or [factor * features(model)]
        return 2 * max(kept) + sum(kept)  # Backward's temporaries take about as much as two blocks keep.
    inputs = 1 if saving >= Saving.OFFLOAD else len(blocks)
    return 2 * max(kept) + _stream_bytes(model) * inputs


def _stream_bytes(model: Any) -> int:
    """Return the bytes of one token's input to a block, which is in fp32 under mixed precision too."""
    return 4 * model.config.get_text_config().hidden_size
