"""Filling in the settings that the user left to the device's memory."""

from dataclasses import replace
from math import inf
from typing import Any

import psutil
import torch
from lightning import Trainer

from lit_rl.data import RLDataModule
from lit_rl.errors import warn
from lit_rl.models.memory import USUAL_CACHE_BYTES, Asked, Footprint, Plan, footprint
from lit_rl.models.networks import Networks
from lit_rl.models.reference import Frozen, Reference
from lit_rl.modules.settings import Settings
from lit_rl.samplers import VLLM, RemoteSampler

USUAL_PROMPT_TOKENS = 512
ENGINE_BYTES = 4e9  # a guess at vLLM's graphs and workspaces, of which half may stay while it sleeps


def plan_memory(
    settings: Settings,
    networks: Networks,
    trainer: Trainer,
    data: RLDataModule | None,
    positions: int | None,
    memory: int,
) -> Plan:
    """`memory` is the least that any rank has free, or 0 if the device has none of its own."""
    if not memory:
        tokens = settings.micro_batch_tokens or networks.backend.micro_batch_tokens
        return Plan(bool(settings.activation_checkpointing), tokens, USUAL_CACHE_BYTES)
    needs = footprint(
        networks.policy.model,
        networks.critic and networks.critic.model,
        frozen=[each.copy.model for each in networks.frozen.values() if each.copy and type(each) is Frozen],
        autocast=networks.autocast,
        reference=isinstance(networks.reference, Reference),
        tuned=networks.tuned,
        training=trainer.state.fn == "fit",
        ranks=trainer.world_size,
        sharded=networks.sharded,
    )
    needs = with_sampler(needs, settings, networks.policy.model, networks.autocast)
    most = most_cached(settings, data, positions, trainer.world_size)
    longest = long_episode(settings, data, positions)
    plan = needs.fill(asked(settings), memory, longest, most)
    offloaded, free = trainer.num_devices * needs.on_host(plan, longest), psutil.virtual_memory().available
    if offloaded > free:
        warn(
            f"Episodes of {longest:,} tokens would offload {offloaded / 1e9:.0f} GB to the host, which has "
            f"{free / 1e9:.0f} GB free. If yours can grow that long, lower max_new_tokens or limits.max_tokens."
        )
    return plan


def with_sampler(needs: Footprint, settings: Settings, policy: Any, autocast: torch.dtype | None) -> Footprint:
    """`footprint` counts the local sampler, which shares what weights it can."""
    if isinstance(settings.sampler, RemoteSampler):
        return replace(needs, sampling=0, cached=0)
    if isinstance(settings.sampler, VLLM):
        weights = sum(weight.numel() for weight in policy.parameters()) * (autocast or torch.float32).itemsize
        return replace(needs, resident=needs.resident + ENGINE_BYTES / 2, sampling=weights + ENGINE_BYTES / 2)
    return needs


def most_cached(settings: Settings, data: RLDataModule | None, positions: int | None, ranks: int) -> float:
    """The tokens of all the episodes that a rank plays at once, if each were as long as it may be."""
    limit = settings.limits.max_tokens or positions
    if not (data and limit):
        return inf
    batches = (
        (data.batch_size, settings.group_size * (1 + settings.max_staleness)),
        (data.val_batch_size, settings.val_samples),
    )
    return limit * max(-(-prompts // ranks) * size for prompts, size in batches)


def asked(settings: Settings) -> Asked:
    return settings.activation_checkpointing, settings.micro_batch_tokens, settings.cache_gb and settings.cache_gb * 1e9


def long_episode(settings: Settings, data: RLDataModule | None, positions: int | None) -> int:
    """The tokens that memory should allow for."""
    turns, limit = settings.limits.turns_for(settings.environment), settings.limits.max_tokens
    prompt = (data and data.max_prompt_tokens) or USUAL_PROMPT_TOKENS
    sampled = limit if limit and turns > 1 else prompt + turns * settings.sampling.max_new_tokens
    given = data.longest_transcript() if data else 0
    longest = max(min(sampled, limit or sampled), given and prompt + given)
    return min(longest, positions or longest)


def most_tokens(settings: Settings, data: RLDataModule | None, positions: int | None) -> int | None:
    """The longest episode, if the settings bound it."""
    turn = max(settings.sampling.max_new_tokens, settings.val_sampling.max_new_tokens)
    single = data.max_prompt_tokens + turn if data and data.max_prompt_tokens and not settings.environment else None
    bound = min(filter(None, [single, settings.limits.max_tokens]), default=None)
    return bound and min(bound, positions or bound)
