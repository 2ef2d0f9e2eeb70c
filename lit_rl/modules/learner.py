"""The updates of one rollout, on any of Lightning's strategies."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from math import isfinite, nan
from statistics import fmean
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from lit_rl.errors import require, warn
from lit_rl.keys import Stream
from lit_rl.models.networks import Networks
from lit_rl.models.sharding import whole
from lit_rl.modules.credit import HeadStart
from lit_rl.modules.loss import Totals, UpdateLoss
from lit_rl.modules.recipe import Recipe
from lit_rl.modules.split import Splitter, minibatches, spread
from lit_rl.types import Rollout

MOST_SKIPS_IN_A_ROW = 20  # enough for 16-mixed to find its loss scale


class Learner:
    """Runs a module's backward passes and optimizer steps."""

    def __init__(
        self,
        module: LightningModule,
        networks: Networks,
        recipe: Recipe,
        split: Splitter,
        *,
        temperature: float,
        max_grad_norm: float | None,
        seed: int,
    ) -> None:
        self._module, self._networks, self._recipe, self._split = module, networks, recipe, split
        self._temperature, self._max_grad_norm, self._seed = temperature, max_grad_norm, seed
        self._skips_in_a_row = 0

    def learn(
        self, rollout: Rollout, head_start: HeadStart, kl_coef: float, recorded: bool
    ) -> tuple[Rollout, dict[str, float]]:
        """Make the rollout's updates. Give it back with its old log-probabilities, and the updates' mean metrics."""
        recipe, step = self._recipe, self._module.global_step
        self._warming_up = recipe.critic is not None and step < recipe.critic.warmup
        keys = [(self._seed, Stream.MINIBATCHES, step, epoch) for epoch in range(recipe.epochs)]
        updates: list[dict[str, float]] = []
        for minibatch in (part for key in keys for part in minibatches(rollout, recipe.minibatches, key)):
            loss = UpdateLoss(rollout, minibatch, recipe, kl_coef, recorded)
            metrics, logprobs = self._backward(loss, head_start)
            if rollout.old_logprobs is None:  # the only update, so its pass saw the rollout's starting policy
                seen = loss.mask & loss.useful[:, None]
                rollout = replace(rollout, old_logprobs=self._split.ranks.sum_(logprobs).where(seen, nan))
            if updates and recipe.stop_kl is not None and metrics["policy_kl"] > recipe.stop_kl:
                self._networks.zero_grad()
                break
            updates.append(metrics | self._step(metrics["loss"], bool(loss.useful.any()), counted=not updates))
        return rollout, _mean_metrics(updates)

    def before_optimizer_step(self) -> None:
        """Clip the gradients, which Lightning has unscaled by now, or drop them so that the weights stay put."""
        weights = [weight for weight in self._networks.parameters() if weight.grad is not None]
        norm = whole(torch.nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None]))
        self._grad_norm = norm.item()
        if not (self._sound and isfinite(self._grad_norm)):
            self._networks.zero_grad()  # to None: with zeros, Adam's momentum would still move the weights
        elif self._max_grad_norm is not None and self._grad_norm > self._max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self._max_grad_norm, norm)

    def _backward(self, loss: UpdateLoss, head_start: HeadStart) -> tuple[dict[str, float], Tensor]:
        rollout, ranks = loss.rollout, self._split.ranks
        sums = rollout.rewards.new_zeros(len(Totals._fields))
        logprobs = torch.zeros_like(rollout.rewards)
        micro_batches = self._split(rollout, loss.useful)
        for count, (rows, episodes) in enumerate(micro_batches, start=1):
            scores: Any = head_start.get(tuple(rows))
            head_start.clear()  # if it is of no use now, it only holds memory
            with self._gradient_sync(count == len(micro_batches)):
                scores = scores or self._networks(episodes, self._temperature, entropy=bool(self._recipe.entropy_coef))
                totals = loss(rows, scores)
                self._module.manual_backward(totals.loss * ranks.size)  # the strategy averages over ranks
            sums += torch.stack(totals).detach()
            logprobs[rows] = spread(scores.logprobs.detach(), rollout.mask[rows])
        total, value_loss, clipped, policy_kl = ranks.sum_(sums).tolist()
        tokens = max(1, int(loss.mask[loss.useful].sum()))
        metrics = {"loss": total, "clip_fraction": clipped / tokens, "policy_kl": policy_kl / tokens}
        return metrics | ({"value_loss": value_loss} if self._recipe.critic else {}), logprobs

    def _gradient_sync(self, wanted: bool) -> AbstractContextManager:
        return nullcontext() if wanted else getattr(self._module.trainer.strategy, "block_backward_sync", nullcontext)()

    def _step(self, loss: float, useful: bool, counted: bool) -> dict[str, float]:
        optimizer: Any = self._module.optimizers()
        self._sound = useful and isfinite(loss)
        if self._warming_up:
            self._networks.policy.model.zero_grad()  # before a loss scaler looks for overflows in them
        if counted:
            optimizer.step()  # advances global_step, which counts rollouts
        else:
            self._module.trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
        self._networks.zero_grad()
        finite = isfinite(loss) and isfinite(self._grad_norm)
        self._skips_in_a_row = 0 if finite else self._skips_in_a_row + 1
        require(
            self._skips_in_a_row < MOST_SKIPS_IN_A_ROW,
            f"The last {MOST_SKIPS_IN_A_ROW} updates had a loss or gradient that was not finite, and none reached the "
            "weights. Check the size of the rewards and any objective of your own, or lower lr.",
        )
        if not finite and getattr(self._module.trainer.precision_plugin, "scaler", None) is None:
            warn("An update's loss or gradient was not finite, so it was skipped. train/skipped_updates counts these.")
        return {"grad_norm": self._grad_norm, "finite": finite}


def _mean_metrics(updates: list[dict[str, float]]) -> dict[str, float]:
    made = [update for update in updates if update.pop("finite")]
    means = {name: fmean(update[name] for update in made) for name in (made[0] if made else ())}
    return means | {"updates": len(made), "skipped_updates": len(updates) - len(made)}
