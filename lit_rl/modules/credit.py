"""What happens to a rollout before any update: the frozen passes, the entropy threshold, and the advantages."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_rl.backends.portable import Portable
from lit_rl.errors import require, warn
from lit_rl.functional import kl_penalty
from lit_rl.losses import LossTerm, PairLoss
from lit_rl.metrics import QuantileThreshold
from lit_rl.models.classifiers import is_reward_model
from lit_rl.models.networks import Networks
from lit_rl.models.packing import Pack
from lit_rl.models.scorer import Scores
from lit_rl.modules.checks import check_groups
from lit_rl.modules.loss import laid_out, pair_numbers, token_losses
from lit_rl.modules.settings import Settings
from lit_rl.modules.split import PackedRows, Splitter
from lit_rl.ranks import Ranks
from lit_rl.types import REFERENCE
from lit_rl.types.rollout import Rollout, flat_result

Reusable = dict[PackedRows, Scores]  # a micro-batch, and scores for it that can still be differentiated


@torch.no_grad()
def score(
    rollout: Rollout, networks: Networks, settings: Settings, terms: Sequence[LossTerm], split: Splitter
) -> tuple[Rollout, Reusable]:
    """Add what the frozen models, the policy and the critic make of the episodes, skipping passes that nothing needs.

    The first update starts from the same weights, so it gets the graph of its first micro-batch.
    """
    if any(episode.pictures for episode in rollout.episodes):  # An environment's can't be known at the start.
        networks.expect_pictures()
    reusable: Reusable = {}
    temperature = settings.sampling.temperature
    wanted = {REFERENCE, *(name for term in terms for name in term.models)}
    rollout = _with_frozen(rollout, networks, wanted, temperature, split)
    # Recorded episodes and an engine's lack entropies. Those of demonstrations would steer nothing.
    demonstrated = settings.imitates and all(episode.score is None for episode in rollout.episodes)
    unknown = not demonstrated and _lacks_entropy(rollout)
    if unknown or needs_old_policy(networks, settings):
        keep = settings.minibatches == 1 and not networks.sharded  # where all ranks would have to agree to use it
        policy = partial(networks, temperature=temperature, entropy=unknown or needs_entropy(terms))
        old, reusable = _score_all(policy, rollout, split, keep)
        entropy = old.entropy if unknown else rollout.flat.entropy
        rollout = rollout.with_flat(old_logprobs=old.logprobs, values=old.values, entropy=entropy)
    return rollout, reusable


def score_held_out(
    rollout: Rollout, networks: Networks, temperature: float, terms: Sequence[LossTerm], ranks: Ranks
) -> tuple[Rollout, dict[str, Tensor]]:
    """Add the trainer's entropies to an evaluation's rollout if it needs them, and find what to log of the terms."""
    if not rollout.scored.any() or not (terms or _lacks_entropy(rollout)):
        return rollout, {}
    budget = min(networks.backend.micro_batch_tokens, Portable(networks.backend.device).micro_batch_tokens)
    split = Splitter(ranks, budget, networks.packed)
    wanted = {name for term in terms for name in (*term.models, *term.needs)}
    with networks.portably():
        rollout = _with_frozen(rollout, networks, wanted, temperature, split)
        writes = not is_reward_model(networks.policy.model)
        scores, _ = _score_all(
            partial(networks, temperature=temperature, entropy=True, logprobs=writes), rollout, split
        )
    batches = list(laid_out(rollout, PackedRows(rollout, range(len(rollout.episodes))), scores, terms)) if terms else []
    numbers: dict[str, Tensor] = {}
    for term in terms:
        if isinstance(term, PairLoss):
            numbers |= pair_numbers(term, *batches)
        else:
            numbers[f"losses/{term.name}"] = torch.cat([token_losses(term, each)[0][each.mask] for each in batches])
    return rollout.with_flat(entropy=scores.entropy) if writes else rollout, numbers


def needs_old_policy(networks: Networks, settings: Settings) -> bool:
    """Say whether the policy must score sampled episodes before the first update."""
    penalised = networks.reference is not None and settings.kl_in == "reward"
    return settings.epochs * settings.minibatches > 1 or networks.value_head is not None or penalised


def needs_entropy(terms: Sequence[LossTerm]) -> bool:
    return any(term.weight and "entropy" in term.needs for term in terms)


@torch.no_grad()
def assign_credit(rollout: Rollout, settings: Settings, threshold: QuantileThreshold) -> Rollout:
    """Add the advantages, the critic's targets and the entropy threshold."""
    flat, estimator = rollout.flat, settings.advantage
    require(
        settings.kl_coef == 0 or flat.ref_logprobs is not None,
        "kl_coef was 0 when the run began, so there is no reference. Start it above 0, however little.",
    )
    if settings.teaching and estimator.needs_groups and _rewarded_alone(rollout):
        warn(
            f"The rewards train nothing, since {type(estimator).__name__} compares a prompt's episodes and "
            "each group has one. To train on them too, raise group_size."
        )
    check_groups(rollout.episodes, settings)
    # An episode that only a teacher judges has no return. A 0 would shift the others' advantages, and the critic.
    rewarded = flat.mask.new_tensor([episode.score is not None for episode in rollout.episodes])
    mask = flat.mask & rollout.spans.spread(rewarded)
    judged = rollout.with_flat(mask=mask)
    if settings.kl_in == "reward" and flat.ref_logprobs is not None and flat.old_logprobs is not None:
        penalty = settings.kl_coef * kl_penalty(flat.old_logprobs, flat.ref_logprobs, settings.kl_estimator, mask)
        judged = judged.with_flat(rewards=flat.rewards - penalty, unpenalised_rewards=flat.rewards)
    advantages = flat_result(estimator, "__call__", judged).where(mask, 0)
    returns = None if flat.values is None else flat_result(estimator, "value_targets", judged).where(mask, flat.values)
    known = flat.mask & ~flat.entropy.isnan()
    threshold.update(flat.entropy, known)
    rollout = replace(rollout, entropy_threshold=threshold.compute().item() if known.any() else None)
    return rollout.with_flat(advantages=advantages, returns=returns)


def _lacks_entropy(rollout: Rollout) -> bool:
    return bool((rollout.flat.entropy.isnan() & rollout.flat.mask).any())


def _rewarded_alone(rollout: Rollout) -> bool:
    episodes = rollout.episodes
    return len({each.group for each in episodes}) == len(episodes) and any(each.total_reward for each in episodes)


def _with_frozen(
    rollout: Rollout, networks: Networks, wanted: Collection[str], temperature: float, split: Splitter
) -> Rollout:
    frozen: dict[str, Any] = {}
    for name in filter(wanted.__contains__, networks.frozen):
        with networks.frozen[name].scorer(rollout.group_ids.device, networks.autocast) as scorer:
            frozen[name] = _score_all(partial(scorer, temperature=temperature), rollout, split)[0].logprobs
    return rollout.with_flat(ref_logprobs=frozen.get(REFERENCE), frozen_logprobs=frozen)


def _score_all(
    scorer: Callable[[Pack], Scores], rollout: Rollout, split: Splitter, keep: bool = False
) -> tuple[Scores, Reusable]:
    """Score this rank's share of the episodes, and return every rank's scores as flat tensors of the whole."""
    flats: dict[str, Tensor] = defaultdict(partial(torch.zeros_like, rollout.flat.rewards))
    parts = split(rollout, rollout.scored)
    for part in reversed(parts):
        with torch.set_grad_enabled(keep and part is parts[0]):
            scores = scorer(part.pack)
        for name, values in scores._asdict().items():
            if values is not None:
                part.put(values, flats[name])
    whole = Scores(**{name: split.ranks.sum_(flat) for name, flat in flats.items()})
    return whole, {part: scores} if keep else {}
