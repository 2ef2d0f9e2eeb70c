"""The updates of one rollout, on any of Lightning's strategies."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from math import isfinite, nan
from statistics import fmean
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.errors import require, warn
from lit_rl.keys import Stream
from lit_rl.losses import LossTerm
from lit_rl.models.networks import Networks
from lit_rl.models.sharding import whole
from lit_rl.models.warm_up import warm_up
from lit_rl.modules.credit import Reusable, needs_entropy, needs_old_policy
from lit_rl.modules.loss import UpdateLoss
from lit_rl.modules.phases import explaining_memory
from lit_rl.modules.rates import Rates
from lit_rl.modules.settings import Settings
from lit_rl.modules.split import Splitter, minibatches
from lit_rl.ranks import Ranks
from lit_rl.types import Rollout

MOST_SKIPS_IN_A_ROW = 20  # enough for 16-mixed to find its loss scale


@dataclass(eq=False)
class Learner:
    """Runs a module's backward passes and optimizer steps."""

    module: LightningModule
    networks: Networks
    settings: Settings
    rates: Rates
    ranks: Ranks
    policy_from: int = 0  # The policy stays put before this step.
    stop_kl: float | None = None  # A rollout's updates end once the policy is this far from where it began.
    split: Splitter = field(init=False, repr=False)
    _skips_in_a_row: int = field(default=0, init=False)

    def warm_up(self, terms: Sequence[LossTerm]) -> None:
        """Check the fast paths. Those that remain decide how micro-batches are padded."""
        networks, backend = self.networks, self.networks.backend
        # Compiled code is specialised to autocast's settings, even while it is off, so these are a training step's.
        with (
            self.module.trainer.precision_plugin.train_step_context(),
            torch.autocast(backend.device.type, enabled=False),
            backend.running(),
            explaining_memory("update"),
        ):
            passes = needs_entropy(terms), needs_old_policy(networks, self.settings)
            warm_up(networks, self.ranks, self.settings.sampling.temperature, *passes)
        pairs = self.settings.pair_loss is not None
        self.split = Splitter(self.ranks, backend.micro_batch_tokens, networks.packed, backend.length_unit, pairs)

    def learn(
        self, rollout: Rollout, reusable: Reusable, terms: Sequence[LossTerm], batch_idx: int, held: Sequence[Any] = ()
    ) -> tuple[Rollout, dict[str, float]]:
        """Update all but the `held` weights. Return the rollout with its old log-probabilities, and mean metrics."""
        settings, trainer = self.settings, self.module.trainer
        step = trainer.global_step
        lr = self.rates.set()
        keys = [(settings.seed, Stream.MINIBATCHES, step, epoch) for epoch in range(settings.epochs)]
        updates: list[dict[str, float]] = []
        for minibatch in (part for key in keys for part in minibatches(rollout, settings.minibatches, key)):
            loss = UpdateLoss(rollout, minibatch, terms, settings)
            metrics, logprobs = self._backward(loss, reusable)
            if rollout.flat.old_logprobs is None:  # the only update, so its pass saw the rollout's starting policy
                rollout = rollout.with_flat(old_logprobs=self.ranks.sum_(logprobs).where(loss.seen, nan))
            if updates and self.stop_kl is not None and metrics["policy_kl"] > self.stop_kl:
                self.module.zero_grad()
                break
            for weight in [*held, *(self.networks.policy.model.parameters() if step < self.policy_from else ())]:
                weight.grad = None  # before a loss scaler looks for overflows in them
            updates.append(metrics | self._step(metrics["loss"], bool(loss.useful.any()), counted=not updates))
        self.split.forget()
        self.networks.forget_pictures(settings.max_staleness)
        self.rates.advance(ends_epoch=trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches)
        return rollout, _mean_metrics(updates) | {"lr": lr}

    def _backward(self, loss: UpdateLoss, reusable: Reusable) -> tuple[dict[str, float], Tensor]:
        temperature, entropy = self.settings.sampling.temperature, needs_entropy(loss.terms)
        writes = not self.settings.classifies  # A reward model gives only values.
        sums: Any = Counter()
        logprobs = torch.zeros_like(loss.rollout.flat.rewards)
        parts = self.split(loss.rollout, loss.useful)
        # Nothing in this loop waits for the device, so the host packs the next micro-batch while this one runs.
        for count, part in enumerate(parts, start=1):
            scores: Any = reusable.get(part)
            reusable.clear()  # if it is of no use now, it only holds memory
            with self._gradient_sync(count == len(parts)):
                scores = scores or self.networks(part.pack, temperature, entropy=entropy, logprobs=writes)
                share, numbers = loss(part, scores)
                self.module.manual_backward(share * self.ranks.size)  # the strategy averages over ranks
            sums.update(numbers)
            if writes:
                part.put(scores.logprobs, logprobs)
        totals: Any = Counter(dict.fromkeys(loss.names, 0.0))
        for own in self.ranks.gather({name: total.item() for name, total in sums.items()}):
            totals.update(own)
        return dict(totals), logprobs

    def _gradient_sync(self, wanted: bool) -> AbstractContextManager:
        return nullcontext() if wanted else getattr(self.module.trainer.strategy, "block_backward_sync", nullcontext)()

    def _step(self, loss: float, useful: bool, counted: bool) -> dict[str, float]:
        optimizer: Any = self.module.optimizers()
        self._sound = useful and isfinite(loss)
        self._grad_norm = nan  # a loss scaler may skip the step
        with optimizer.optimizer.register_step_pre_hook(self._before_step):
            if counted:
                optimizer.step()  # advances global_step, which counts rollouts
            else:
                self.module.trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
        self.module.zero_grad()
        finite = isfinite(loss) and isfinite(self._grad_norm)
        self._skips_in_a_row = 0 if finite else self._skips_in_a_row + 1
        require(
            self._skips_in_a_row < MOST_SKIPS_IN_A_ROW,
            f"The last {MOST_SKIPS_IN_A_ROW} updates had a loss or gradient that was not finite, and none reached the "
            "weights. Check the size of the rewards and any objective or loss term of your own, or lower lr.",
        )
        if not finite and getattr(self.module.trainer.precision_plugin, "scaler", None) is None:
            warn("An update's loss or gradient was not finite, so it was skipped. train/skipped_updates counts these.")
        return {"grad_norm": self._grad_norm, "finite": finite}

    def _before_step(
        self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]] | None:
        """Clip where Lightning would: after unscaling and `on_before_optimizer_step`, which its closure calls."""
        if isfinite(self._grad_norm):  # an optimizer's step may call its parent's
            return None
        if closure := kwargs.get("closure"):
            closure()
            kwargs = kwargs | {"closure": lambda: None}
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        norm = whole(torch.nn.utils.get_total_norm([weight.grad for weight in weights]))
        self._grad_norm, most = norm.item(), self.settings.max_grad_norm
        if not (self._sound and isfinite(self._grad_norm)):
            self.module.zero_grad()  # to None: with zeros, Adam's momentum would still move the weights
        elif most is not None and self._grad_norm > most:
            torch.nn.utils.clip_grads_with_norm_(weights, most, norm)
        return args, kwargs


def _mean_metrics(updates: list[dict[str, float]]) -> dict[str, float]:
    made = [update for update in updates if update.pop("finite")]
    names = dict.fromkeys(name for update in made for name in update)
    means = {name: fmean(update[name] for update in made if name in update) for name in names}
    return means | {"updates": len(made), "skipped_updates": len(updates) - len(made)}
