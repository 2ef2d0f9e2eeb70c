"""What happens to a rollout before any update: the frozen passes, the entropy threshold, and the advantages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional import kl_penalty
from lit_rl.metrics import QuantileThreshold
from lit_rl.models.network import Scores
from lit_rl.models.networks import Networks
from lit_rl.modules.recipe import Recipe
from lit_rl.modules.split import Splitter, spread
from lit_rl.types import Episode, Rollout

HeadStart = dict[tuple[int, ...], Scores]  # a micro-batch's rows, and scores for them that can still be differentiated


@torch.no_grad()
def score(
    rollout: Rollout, networks: Networks, recipe: Recipe, split: Splitter, temperature: float
) -> tuple[Rollout, HeadStart]:
    """Add what the reference, the policy and the critic make of the episodes, skipping passes that nothing needs.

    The first update starts from the same weights, so it gets the graph of its first micro-batch.
    """
    head_start: HeadStart = {}
    if networks.reference is not None:
        with networks.reference.scorer(rollout.mask.device, networks.autocast) as scorer:
            reference, _ = _score_all(partial(scorer, temperature=temperature), rollout, split)
        rollout = replace(rollout, ref_logprobs=reference.logprobs)
    recorded = bool(rollout.entropy[rollout.mask].isnan().any())
    if recorded or needs_old_policy(networks, recipe):
        keep = recipe.minibatches == 1 and not networks.sharded  # where all ranks would have to agree to use it
        policy = partial(networks, temperature=temperature, entropy=recorded or bool(recipe.entropy_coef))
        old, head_start = _score_all(policy, rollout, split, keep)
        entropy = old.entropy if recorded and old.entropy is not None else rollout.entropy
        rollout = replace(rollout, old_logprobs=old.logprobs, values=old.values, entropy=entropy)
    return rollout, head_start


def needs_old_policy(networks: Networks, recipe: Recipe) -> bool:
    """Whether the policy must score sampled episodes before the first update."""
    return recipe.updates > 1 or bool(recipe.critic) or (networks.reference is not None and recipe.kl_in == "reward")


@torch.no_grad()
def assign_credit(rollout: Rollout, recipe: Recipe, kl_coef: float) -> Rollout:
    """Add the advantages, the critic's targets and the entropy threshold."""
    require(
        kl_coef == 0 or rollout.ref_logprobs is not None,
        "kl_coef was 0 when the run began, so there is no reference. Start it above 0, however little.",
    )
    penalised = rollout
    if recipe.kl_in == "reward" and rollout.ref_logprobs is not None and rollout.old_logprobs is not None:
        penalty = kl_coef * kl_penalty(rollout.old_logprobs, rollout.ref_logprobs, recipe.kl_estimator)
        penalised = replace(rollout, rewards=rollout.rewards - penalty.where(rollout.mask, 0))
    advantages = recipe.advantage(penalised)
    require(
        advantages.shape == rollout.mask.shape,
        f"{type(recipe.advantage).__name__} gave advantages of shape {tuple(advantages.shape)}. Give one for each "
        f"place in rollout.mask, {tuple(rollout.mask.shape)}.",
    )
    threshold = QuantileThreshold(1 - recipe.top_entropy_fraction, sync_on_compute=False)
    threshold.update(rollout.entropy, rollout.mask)
    return replace(
        rollout,
        advantages=advantages.where(rollout.mask, 0),
        returns=recipe.advantage.value_targets(penalised) if recipe.critic else None,
        entropy_threshold=threshold.compute().item() if rollout.mask.any() else None,
    )


def _score_all(
    scorer: Callable[[Sequence[Episode]], Scores], rollout: Rollout, split: Splitter, keep: bool = False
) -> tuple[Scores, HeadStart]:
    """Each rank scores its share, and all end with `[episodes, tokens]` tensors of the whole."""
    tables: dict[str, Tensor] = {}
    for place, (rows, episodes) in reversed(list(enumerate(split(rollout, rollout.scored)))):
        with torch.set_grad_enabled(keep and place == 0):
            scores = scorer(episodes)
        for name, values in scores._asdict().items():
            if values is not None:
                table = tables.setdefault(name, torch.zeros_like(rollout.rewards))
                table[rows] = spread(values, rollout.mask[rows])
    whole = Scores(**{name: split.ranks.sum_(table) for name, table in tables.items()})
    return whole, {tuple(rows): scores} if keep else {}
