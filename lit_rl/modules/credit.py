"""What happens to a rollout before any update: the frozen passes, the entropy threshold, and the advantages."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_rl.backends.portable import Portable
from lit_rl.errors import require, warn
from lit_rl.functional import kl_penalty
from lit_rl.losses import LossTerm, MicroBatch
from lit_rl.metrics import QuantileThreshold
from lit_rl.models.networks import Networks
from lit_rl.models.packing import Pack
from lit_rl.models.scorer import Scores
from lit_rl.modules.checks import check_groups
from lit_rl.modules.loss import token_losses
from lit_rl.modules.settings import Settings
from lit_rl.modules.split import Part, Splitter
from lit_rl.ranks import Ranks
from lit_rl.types import REFERENCE, Rollout

Reusable = dict[Part, Scores]  # a micro-batch, and scores for it that can still be differentiated


@torch.no_grad()
def score(
    rollout: Rollout, networks: Networks, settings: Settings, terms: Sequence[LossTerm], split: Splitter
) -> tuple[Rollout, Reusable]:
    """Add what the frozen models, the policy and the critic make of the episodes, skipping passes that nothing needs.

    The first update starts from the same weights, so it gets the graph of its first micro-batch.
    """
    reusable: Reusable = {}
    temperature, wanted = settings.sampling.temperature, {REFERENCE, *(name for term in terms for name in term.models)}
    rollout = _with_frozen(rollout, networks, wanted, temperature, split)
    # Recorded episodes and an engine's lack entropies. Those of demonstrations would steer nothing.
    demonstrated = settings.imitates and all(episode.score is None for episode in rollout.episodes)
    unknown = not demonstrated and bool(rollout.entropy[rollout.mask].isnan().any())
    if unknown or needs_old_policy(networks, settings):
        keep = settings.minibatches == 1 and not networks.sharded  # where all ranks would have to agree to use it
        policy = partial(networks, temperature=temperature, entropy=unknown or needs_entropy(terms))
        old, reusable = _score_all(policy, rollout, split, keep)
        entropy = old.entropy if unknown and old.entropy is not None else rollout.entropy
        rollout = replace(rollout, old_logprobs=old.logprobs, values=old.values, entropy=entropy)
    return rollout, reusable


def score_held_out(
    rollout: Rollout, networks: Networks, temperature: float, terms: Sequence[LossTerm], ranks: Ranks
) -> tuple[Rollout, dict[str, list[float]]]:
    """An evaluation's rollout, with the trainer's entropies if the sampler gave none, and the terms' token losses."""
    if not terms and not rollout.entropy[rollout.mask].isnan().any():
        return rollout, {}
    budget = min(networks.backend.micro_batch_tokens, Portable(networks.backend.device).micro_batch_tokens)
    split, wanted = Splitter(ranks, budget, networks.packed), {name for t in terms for name in (*t.models, *t.needs)}
    with networks.portably():
        rollout = _with_frozen(rollout, networks, wanted, temperature, split)
        scores = _score_all(partial(networks, temperature=temperature, entropy=True), rollout, split)[0]._asdict()
    given = {name: table for name, table in scores.items() if table is not None}
    batch = MicroBatch(rollout, list(range(len(rollout.episodes))), rollout.mask, given)
    losses = {term.name: token_losses(term, batch)[0][rollout.mask].tolist() for term in terms}
    return replace(rollout, entropy=given["entropy"]), losses


def needs_old_policy(networks: Networks, settings: Settings) -> bool:
    """Whether the policy must score sampled episodes before the first update."""
    penalised = networks.reference is not None and settings.kl_in == "reward"
    return settings.epochs * settings.minibatches > 1 or networks.value_head is not None or penalised


def needs_entropy(terms: Sequence[LossTerm]) -> bool:
    return any(term.weight and "entropy" in term.needs for term in terms)


@torch.no_grad()
def assign_credit(rollout: Rollout, settings: Settings, threshold: QuantileThreshold) -> Rollout:
    """Add the advantages, the critic's targets and the entropy threshold."""
    kl_coef = settings.kl_coef
    require(
        kl_coef == 0 or rollout.ref_logprobs is not None,
        "kl_coef was 0 when the run began, so there is no reference. Start it above 0, however little.",
    )
    if settings.teaching and settings.advantage.needs_groups and _rewarded_alone(rollout):
        warn(
            f"The rewards train nothing, since {type(settings.advantage).__name__} compares a prompt's episodes and "
            "each group has one. To train on them too, raise group_size."
        )
    check_groups(rollout.episodes, settings)
    # An episode that only a teacher judges has no return, and 0 in its place would shift the others' advantages.
    rewarded = rollout.mask.new_tensor([episode.score is not None for episode in rollout.episodes])
    penalised = replace(rollout, mask=rollout.mask & rewarded.unsqueeze(1))
    if settings.kl_in == "reward" and rollout.ref_logprobs is not None and rollout.old_logprobs is not None:
        penalty = kl_coef * kl_penalty(rollout.old_logprobs, rollout.ref_logprobs, settings.kl_estimator)
        rewards = rollout.rewards - penalty.where(penalised.mask, 0)
        penalised = replace(penalised, rewards=rewards, unpenalised_rewards=rollout.rewards)
    advantages = settings.advantage(penalised)
    require(
        advantages.shape == rollout.mask.shape,
        f"{type(settings.advantage).__name__} gave advantages of shape {tuple(advantages.shape)}. Give one for each "
        f"place in rollout.mask, {tuple(rollout.mask.shape)}.",
    )
    known = rollout.mask & ~rollout.entropy.isnan()
    threshold.update(rollout.entropy, known)
    return replace(
        rollout,
        advantages=advantages.where(penalised.mask, 0),
        returns=None if rollout.values is None else settings.advantage.value_targets(penalised),
        entropy_threshold=threshold.compute().item() if known.any() else None,
    )


def _rewarded_alone(rollout: Rollout) -> bool:
    episodes = rollout.episodes
    return len({each.group for each in episodes}) == len(episodes) and any(each.total_reward for each in episodes)


def _with_frozen(
    rollout: Rollout, networks: Networks, wanted: Collection[str], temperature: float, split: Splitter
) -> Rollout:
    frozen: dict[str, Any] = {}
    for name in filter(wanted.__contains__, networks.frozen):
        with networks.frozen[name].scorer(rollout.mask.device, networks.autocast) as scorer:
            frozen[name] = _score_all(partial(scorer, temperature=temperature), rollout, split)[0].logprobs
    return replace(rollout, ref_logprobs=frozen.get(REFERENCE), frozen_logprobs=frozen)


def _score_all(
    scorer: Callable[[Pack], Scores], rollout: Rollout, split: Splitter, keep: bool = False
) -> tuple[Scores, Reusable]:
    """Each rank scores its share, and all end with `[episodes, tokens]` tensors of the whole."""
    tables: dict[str, Tensor] = {}
    parts = split(rollout, rollout.scored)
    for part in reversed(parts):
        with torch.set_grad_enabled(keep and part is parts[0]):
            scores = scorer(part.pack)
        for name, values in scores._asdict().items():
            if values is not None:
                tables.setdefault(name, torch.zeros_like(rollout.rewards))[part.index] = part.spread(values)
    whole = Scores(**{name: split.ranks.sum_(table) for name, table in tables.items()})
    return whole, {part: scores} if keep else {}
