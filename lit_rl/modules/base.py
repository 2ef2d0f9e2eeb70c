"""What GRPO and PPO share: the training step, and the arguments that shape it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import Callback, LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from lit_rl.advantages import Advantage
from lit_rl.aggregations import Aggregation, TokenMean
from lit_rl.callbacks import Health, Preemption
from lit_rl.callbacks.checkpoints import replace_stock_checkpointing
from lit_rl.checkpoints.contents import Contents
from lit_rl.checkpoints.storage import Storage
from lit_rl.data import RecordedBatch, RLDataModule
from lit_rl.errors import require
from lit_rl.functional import KLKind
from lit_rl.keys import Stream
from lit_rl.models.networks import Networks
from lit_rl.models.warm_up import warm_up
from lit_rl.modules.credit import assign_credit, needs_old_policy, score
from lit_rl.modules.learner import Learner
from lit_rl.modules.optimization import Optimization, OptimizerFactory, Schedule
from lit_rl.modules.phases import Phases, explaining_memory
from lit_rl.modules.player import Player
from lit_rl.modules.recipe import Recipe
from lit_rl.modules.split import Splitter
from lit_rl.modules.statistics import training_metrics
from lit_rl.modules.strategies import check_optimization
from lit_rl.objectives import Clipped, Objective
from lit_rl.observation import Observation
from lit_rl.rollout.collector import Collection
from lit_rl.rollout.dynamic import collect_with_spares
from lit_rl.types import Rollout, StepReport


class RLModule(Player):
    """A player that learns. One training step is one rollout with all its updates.

    Args:
        policy: The language model: a hub id, a folder, a trained LoRA adapter's folder, or a model object.
        group_size: Episodes for each prompt.
        kl_coef: The weight of the KL term. At 0 there is no reference model.
        kl_in: Whether the KL term is added to the loss or subtracted from each token's reward.
        advantage: Turns rewards into advantages. By default, GroupNormalized in GRPO and GAE in PPO.
        objective: Turns advantages into token losses. By default, Clipped.
        aggregation: Turns token losses into one. By default, TokenMean.
        kl_estimator: How KL is estimated. By default, "kl" in the reward and "low_var_kl" in the loss.
        entropy_coef: The weight of the entropy bonus.
        top_entropy_fraction: Only this share of tokens, those of highest entropy, keep their policy term. 1 is off.
        mask_truncated: Leave episodes that a token limit cut off out of the loss. They still count in baselines.
        spare_prompts: How many of a batch's prompts only replace groups of equal rewards (dynamic sampling).
        importance_cap: Weigh each token by the trainer's probability over the sampler's, up to this. None is off.
        epochs: Passes over each rollout.
        minibatches: Updates in each pass.
        lr: The policy's learning rate. It overrides the optimizer's own.
        lr_schedule: How learning rates decay towards max_steps, or their factor as a function of the step.
        warmup_steps: Rollouts over which learning rates rise from near 0.
        optimizer: Makes an optimizer from parameter groups. By default, fused AdamW without weight decay.
        max_grad_norm: Gradients are clipped to this norm. None is off.
    """

    def __init__(
        self,
        policy: str | Path | nn.Module,
        *,
        group_size: int,
        kl_coef: float,
        kl_in: Literal["loss", "reward"],
        advantage: Advantage,
        objective: Objective | None = None,
        aggregation: Aggregation | None = None,
        kl_estimator: KLKind | None = None,
        entropy_coef: float = 0.0,
        top_entropy_fraction: float = 1.0,
        mask_truncated: bool = False,
        spare_prompts: int = 0,
        importance_cap: float | None = None,
        epochs: int = 1,
        minibatches: int = 1,
        lr: float = 1e-5,
        lr_schedule: Schedule = "constant",
        warmup_steps: int = 0,
        optimizer: OptimizerFactory | None = None,
        max_grad_norm: float | None = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, **kwargs)
        self.automatic_optimization = False
        self.group_size, self.spare_prompts = group_size, spare_prompts
        self.kl_coef, self.lr, self.max_grad_norm = kl_coef, lr, max_grad_norm
        self.optimization = Optimization(optimizer, lr_schedule, warmup_steps)
        self.recipe = Recipe(
            objective=objective or Clipped(),
            advantage=advantage,
            aggregation=aggregation or TokenMean(),
            epochs=epochs,
            minibatches=minibatches,
            kl_estimator=kl_estimator or ("kl" if kl_in == "reward" else "low_var_kl"),
            kl_in=kl_in,
            entropy_coef=entropy_coef,
            top_entropy_fraction=top_entropy_fraction,
            mask_truncated=mask_truncated,
            importance_cap=importance_cap,
        )
        self.collecting = False  # while true, the step has changed nothing, so a failure can still be saved
        self._check_arguments()

    def training_step(self, batch: Observation | RecordedBatch, batch_idx: int) -> StepReport:
        phase, recorded = Phases(self.networks.backend), isinstance(batch, RecordedBatch)
        # Only the forward passes run in mixed precision, and they see to that themselves.
        with self.networks.backend.running(), torch.autocast(self.device.type, enabled=False):
            collection = self._collect(batch, phase)
            weights = {name: term.weight for name, term in self.rewards.terms.items()}
            rollout = Rollout.from_episodes(collection.episodes, self.device, weights)
            with phase("score"):
                rollout, head_start = score(rollout, self.networks, self.recipe, self._split, self.sampling.temperature)
                rollout = assign_credit(rollout, self.recipe, self.kl_coef)
            with phase("update"):
                lr = self._set_learning_rates()
                rollout, learned = self._learner.learn(rollout, head_start, self.kl_coef, recorded)
            metrics = training_metrics(rollout, collection, self.recipe.advantage.credit) | learned
        metrics |= {"kl_coef": self.kl_coef, "lr": lr}
        metrics = {f"train/{name}": float(value) for name, value in metrics.items()}
        metrics |= phase.metrics(sum(len(episode.action_ids) for episode in rollout.episodes), self._ranks)
        self._log(metrics)
        return {"rollout": rollout, "metrics": metrics}

    def refresh_reference(self) -> None:
        """Make the policy as it is now the reference."""
        require(self.networks.reference, "There is no reference to refresh. Set kl_coef above 0.")
        self.networks.reference.refresh()  # type: ignore[union-attr]

    def configure_callbacks(self) -> list[Callback]:
        check_optimization(self.trainer)  # by `setup`, Lightning has refused in words that don't name our arguments
        given = self.trainer.callbacks
        return [kind() for kind in (Health, Preemption) if not any(isinstance(callback, kind) for callback in given)]

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        self._trainer = trainer
        if trainer is not None:  # `configure_callbacks` is too late: by then ckpt_path="last" has been looked up
            replace_stock_checkpointing(trainer)

    def setup(self, stage: str) -> None:
        Storage(self.trainer.strategy).install()
        if stage == "fit":
            self._check_run()
        super().setup(stage)

    def configure_model(self) -> None:
        super().configure_model()
        if self.kl_coef > 0 and self.networks.reference is None:
            self.networks.add_reference()
        if not hasattr(self, "_contents"):
            self._contents = Contents(self)

    def configure_optimizers(self) -> Optimizer:
        groups = [{"params": weights, "lr": lr} for weights, lr in self._parameter_groups()]
        return self.optimization.build(groups, scaled=self.trainer.precision == "16-mixed")

    def on_fit_start(self) -> None:
        networks = self.networks
        with networks.backend.running(), explaining_memory("update"):
            passes = bool(self.recipe.entropy_coef), needs_old_policy(networks, self.recipe)
            warm_up(networks, self._ranks, self.sampling.temperature, *passes)
        self._split = Splitter(self._ranks, self.micro_batch_tokens, networks.packed, networks.backend.length_unit)
        self._learner = Learner(
            self,
            self.networks,
            self.recipe,
            self._split,
            temperature=self.sampling.temperature,
            max_grad_norm=self.max_grad_norm,
            seed=self.seed,
        )

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._learner.before_optimizer_step()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._contents.add_to(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._contents.restore(checkpoint)

    def _build_networks(self, **more: Any) -> Networks:
        return super()._build_networks(reference=self.kl_coef > 0, **more)

    def _most_episodes(self, data: RLDataModule) -> int:
        return max(super()._most_episodes(data), -(-data.batch_size // self.trainer.world_size) * self.group_size)

    def _parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        return [(trainable(self.networks.policy.model), self.lr)]

    def _set_learning_rates(self) -> float:
        factor = self.optimization.factor(self.global_step, self.trainer.max_steps)
        for group, (_, lr) in zip(self.trainer.optimizers[0].param_groups, self._parameter_groups(), strict=True):
            group["lr"] = lr * factor
        return self.lr * factor

    def _collect(self, batch: Observation | RecordedBatch, phase: Phases) -> Collection:
        collector = self._collector(self.sampling, self.group_size, (Stream.TRAINING, self.global_step))
        collect = partial(replace(collector, phase=phase).collect, batch)
        self.collecting = True
        collection = collect_with_spares(collect, len(batch), self.spare_prompts, self.recipe.advantage.credit)
        self.collecting = False
        return collection

    def _check_arguments(self) -> None:
        advantage = type(self.recipe.advantage).__name__
        require(self.group_size >= 1, f"group_size must be at least 1, not {self.group_size}.")
        require(
            self.group_size > 1 or not self.recipe.advantage.needs_groups,
            f"{advantage} compares a prompt's episodes, so a group of 1 learns nothing. Set group_size to 2 or more.",
        )
        require(self.spare_prompts >= 0, f"spare_prompts must be 0 or more, not {self.spare_prompts}.")
        require(
            self.group_size > 1 or not self.spare_prompts,
            "spare_prompts replace groups of equal rewards, and a group of 1 always is one. Raise group_size.",
        )
        require(
            self.sampling.temperature > 0,
            "Training can't explore at temperature 0. Raise sampling.temperature; val_sampling may be greedy.",
        )
        require(self.lr >= 0 and self.kl_coef >= 0, "lr and kl_coef must be 0 or more.")
        require(self.max_grad_norm is None or self.max_grad_norm > 0, "max_grad_norm must be above 0, or None (off).")

    def _check_run(self) -> None:
        self.optimization.check(self.trainer.max_steps)
        data = self._data
        self.recipe.check_credit(several_turns=self.has_environment or bool(data and data.recorded))
        if data is not None:
            require(
                data.batch_size - self.spare_prompts >= self.recipe.minibatches,
                f"A batch of {data.batch_size} prompts, {self.spare_prompts} of them spare, can't fill "
                f"{self.recipe.minibatches} minibatches. Raise batch_size, or lower spare_prompts or minibatches.",
            )


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]
