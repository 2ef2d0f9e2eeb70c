"""The memory that a run needs, and the settings that the user left to it. `lit-rl doctor` reports the same sums."""

from dataclasses import replace
from functools import cache, cached_property
from math import ceil, inf, prod
from typing import Any, NamedTuple, get_args

import psutil
import torch
from lightning import Trainer

from lit_rl.data import RLDataModule
from lit_rl.data.datamodule import Stage
from lit_rl.errors import import_extra, warn
from lit_rl.models.check import plain_by_design
from lit_rl.models.lora import LoRA
from lit_rl.models.memory import USABLE, USUAL_CACHE_BYTES, Footprint, Plan, footprint, tower_footprint
from lit_rl.models.networks import Networks
from lit_rl.models.reference import Frozen, Reference
from lit_rl.models.vision import tower_dtype
from lit_rl.modules import strategies
from lit_rl.modules.origins import Origins
from lit_rl.modules.settings import Settings
from lit_rl.samplers import VLLM, RemoteSampler
from lit_rl.types import Picture

USUAL_PROMPT_TOKENS = 512
ENGINE_BYTES = 4e9  # This is a guess at vLLM's graphs and workspaces, of which half may stay while it sleeps.


class Choice(NamedTuple):
    """The settings that decide the memory, from the gravest to change to the slightest."""

    ranks: int
    sharded: bool
    base_dtype: Any  # This is LoRA's, or None for the module's own.
    recompute: bool | None
    micro_batch_tokens: int | None
    cache_bytes: float | None


class Sizing:
    """Sizes a run on devices that each have `memory` bytes free, which is 0 if they have no memory of their own."""

    def __init__(
        self, settings: Settings, origins: Origins, data: RLDataModule | None, trainer: Trainer, memory: float
    ) -> None:
        self._settings, self._origins, self._data, self._trainer = settings, origins, data, trainer
        self._autocast = strategies.autocast_dtype(trainer)
        self.memory = memory
        self.outlines = cache(self._outlines)
        asked = (
            settings.activation_checkpointing,
            settings.micro_batch_tokens,
            settings.cache_gb and settings.cache_gb * 1e9,
        )
        self.given = Choice(trainer.world_size, strategies.shards(trainer), None, *asked)

    def plan(self, networks: Networks) -> Plan:
        """Settle the plan for networks that have loaded."""
        if not self.memory:
            tokens = self.given.micro_batch_tokens or networks.backend.micro_batch_tokens
            return Plan(bool(self.given.recompute), tokens, USUAL_CACHE_BYTES)
        needs, plan = self._estimate(
            self.given,
            [scorer.model for scorer in networks.trained],
            frozen=[each.copy.model for each in networks.frozen.values() if each.copy and type(each) is Frozen],
            reference=isinstance(networks.reference, Reference),
            tuned=networks.tuned,
            training=self._trainer.state.fn == "fit",
        )
        offloaded = self._trainer.num_devices * needs.on_host(plan, self.longest)
        if offloaded > (free := psutil.virtual_memory().available):
            warn(
                f"Episodes of {self.longest:,} tokens would offload {offloaded / 1e9:.0f} GB to the host, which has "
                f"{free / 1e9:.0f} GB free. If yours can grow that long, lower max_new_tokens or limits.max_tokens."
            )
        return plan

    def foresee(self, choice: Choice) -> tuple[Footprint, Plan]:
        """Return what a fit would need with this choice, and the plan that it would settle on. No weights are read."""
        origins, trained = self._origins, self.outlines(choice.base_dtype)
        return self._estimate(
            choice,
            trained,
            frozen=[origin.outline(None, None) for origin in origins.copies.values() if isinstance(origin.given, str)],
            reference=origins.needs_reference and not origins.reference,
            tuned=not (self._settings.plain or any(map(plain_by_design, trained))),
        )

    def fits(self, choice: Choice) -> bool:
        if choice.sharded and self._origins.policy.is_quantized(self._lora(choice.base_dtype)):
            return False
        needs, plan = self.foresee(choice)
        return max(needs.peaks(plan, self.longest)) <= USABLE * self.memory

    @cached_property
    def measured_prompt(self) -> int:
        """The tokens of the data's longest prompt, or 0 if none has been read."""
        return self._data.longest_prompt() if self._data else 0

    @property
    def prompt(self) -> int:
        """The tokens to allow for a prompt. They are assumed where a loader or an environment has yet to give it."""
        if self.measured_prompt and self._settings.environment is None:
            return self.measured_prompt
        return max(self.measured_prompt, (self._data and self._data.max_prompt_tokens) or USUAL_PROMPT_TOKENS)

    @cached_property
    def longest(self) -> int:
        """The tokens of the longest episode that memory should allow for."""
        settings, data = self._settings, self._data
        turns = settings.limits.turns_for(settings.environment)
        limit = settings.limits.max_tokens
        sampled = limit if limit and turns > 1 else self.prompt + turns * settings.sampling.max_new_tokens
        given = data.longest_transcript() if data else 0
        longest = max(min(sampled, limit or sampled), given and self.prompt + given)
        return min(longest, self._origins.positions or longest)

    @cached_property
    def patches(self) -> int:
        """The most patches that a tower reads for one of the data's pictures, or 0 if it has none."""
        policy = self._origins.policy
        if not (policy.processor and (size := largest_picture(self._data))):
            return 0
        blank = Picture.from_image(import_extra("PIL.Image", "images").new("RGB", size))
        return policy.processor(blank).tensors["pixel_values"].numel() // (
            3 * policy.config.vision_config.patch_size**2
        )

    def _estimate(self, choice: Choice, trained: list[Any], **facts: Any) -> tuple[Footprint, Plan]:
        needs = footprint(*trained, autocast=self._autocast, ranks=choice.ranks, sharded=choice.sharded, **facts)
        tower = tower_footprint(trained[0], self.patches, tower_dtype(self._autocast).itemsize)
        # The footprint counts the local sampler, which shares what weights it can.
        if isinstance(self._settings.sampler, RemoteSampler):
            needs = replace(needs, sampling=0, cached=0)
        elif isinstance(self._settings.sampler, VLLM):
            weights = sum(map(torch.numel, trained[0].parameters())) * (self._autocast or torch.float32).itemsize
            needs = replace(needs, resident=needs.resident + ENGINE_BYTES / 2, sampling=weights + ENGINE_BYTES / 2)
            needs = replace(needs, sampling=needs.sampling + tower.weights)
        needs = needs.with_tower(tower)
        return needs, needs.fill(choice[3:], self.memory, self.longest, self._most_cached(choice.ranks))

    def _most_cached(self, ranks: int) -> float:
        """Count the tokens of all the episodes that a rank plays at once, if each were as long as it may be."""
        settings, data = self._settings, self._data
        limit = settings.limits.max_tokens or self._origins.positions
        if not (data and limit):
            return inf
        training = ceil(data.batch_size / ranks) * settings.group_size * (1 + settings.max_staleness)
        return limit * max(training, ceil(data.val_batch_size / ranks) * settings.val_samples)

    def _lora(self, base_dtype: Any) -> LoRA | None:
        lora = self._settings.lora
        return replace(lora or LoRA(), base_dtype=base_dtype) if base_dtype else lora

    def _outlines(self, base_dtype: str | None) -> list[Any]:
        return [origin.outline(self._lora(base_dtype), self._autocast) for origin in self._origins.trained]


def largest_picture(data: RLDataModule | None) -> tuple[int, int] | None:
    """Return the width and height of the picture with the most tokens that surely fits, or else of the smallest."""
    read = [prompts for stage in get_args(Stage) for prompts in data.read_so_far(stage).values()] if data else []
    ranked = [
        (tokens if tokens <= (prompts.chat.max_prompt_tokens or inf) else -tokens, prod(size), size)
        for prompts in read
        for size, tokens in prompts.picture_sizes.items()
    ]
    return max(ranked)[-1] if ranked else None


def most_tokens(settings: Settings, data: RLDataModule | None, positions: int | None) -> int | None:
    """Return the tokens of the longest episode, if the settings bound it."""
    turn = max(settings.sampling.max_new_tokens, settings.val_sampling.max_new_tokens)
    single = data.max_prompt_tokens + turn if data and data.max_prompt_tokens and not settings.environment else None
    bound = min(filter(None, [single, settings.limits.max_tokens]), default=None)
    return bound and min(bound, positions or bound)
