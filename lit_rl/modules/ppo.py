"""Proximal policy optimisation."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, cast

from torch import nn
from torch.optim import Optimizer
from torchmetrics import Metric
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from lit_rl.advantages import GAE, Advantage
from lit_rl.aggregations import Aggregation
from lit_rl.envs import EnvironmentFactory, EpisodeLimits
from lit_rl.errors import require
from lit_rl.functional.kl import KLKind
from lit_rl.losses import LossTerm, Value
from lit_rl.models.lora import LoRA
from lit_rl.modules.base import Forwarded, RLModule, trainable
from lit_rl.modules.grpo import GRPO
from lit_rl.modules.loss import UpdateLoss
from lit_rl.modules.settings import USUAL_SAMPLING
from lit_rl.objectives import Objective
from lit_rl.rewards.reward import Rewards
from lit_rl.samplers import Sampler
from lit_rl.trl_names import answering_trl
from lit_rl.types import Rollout, Sampling

# Adam moves each of the head's weights by about its rate, so a value moves by that times the model's width.
VALUE_STEP = 0.3


class PPO(RLModule):
    """Learns by comparing what happened with what a critic expected, token by token.

    Args:
        critic: A separate model with the policy's tokenizer. By default, the value head sits on the policy. It is a
            language model, or a reward model: a decoder that classifies sequences with one output, or an adapter that
            makes one. Its values then start as its scores of the prefixes, and the value head learns what to add.
        critic_lr: The separate critic's learning rate. By default, `lr`.
        value_head_lr: The value head's learning rate. By default 0.3 over the model's width, or a resumed run's own.
        value_coef: The weight of the value loss.
        value_clip: How far a value may move in one rollout before its gradient stops. None is off.
        critic_warmup: For this many rollouts, only the value head and any separate critic train.
        stop_kl: End a rollout's updates once the policy is this far, in nats a token, from where it began.
        center_values: Move the value head's bias by each rollout's mean error, and train on the rest of the error. It
            is on by default, or as a resumed run had it.
    """

    value_head_lr = Forwarded[float | None]()
    center_values = Forwarded[bool]()

    @answering_trl
    def __init__(
        self,
        policy: str | Path | nn.Module,
        *,
        revision: str | None = None,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        processor: str | Path | ProcessorMixin | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        rewards: Rewards | None = None,
        reward_weights: dict[str, float] | list[float] | None = None,
        environment: EnvironmentFactory | None = None,
        limits: EpisodeLimits = EpisodeLimits(),
        sampling: Sampling = USUAL_SAMPLING,
        group_size: int = 1,
        spare_prompts: int = 0,
        advantage: Advantage | None = None,
        objective: Objective | None = None,
        aggregation: Aggregation | None = None,
        losses: list[LossTerm] | None = None,
        kl_coef: float = 0.05,
        reference: str | Path | nn.Module | None = None,
        kl_in: Literal["loss", "reward"] = "reward",
        kl_estimator: KLKind | None = None,
        entropy_coef: float = 0.0,
        top_entropy_fraction: float = 1.0,
        mask_truncated: bool = False,
        importance_cap: float | None = None,
        max_token_ratio: float | None = None,
        max_sequence_ratio: float | None = None,
        epochs: int = 1,
        minibatches: int = 1,
        lr: float | None = None,
        lr_schedule: Literal["constant", "linear", "cosine"] | Callable[[int], float] = "constant",
        warmup_steps: int = 0,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        max_grad_norm: float | None = 1.0,
        val_sampling: Sampling | None = None,
        val_samples: int = 1,
        val_metrics: Rewards | None = None,
        pass_reward: float | dict[str, float] | None = None,
        metrics: dict[str, Metric] | None = None,
        lora: LoRA | None = None,
        activation_checkpointing: bool | None = None,
        micro_batch_tokens: int | None = None,
        cache_gb: float | None = None,
        sampler: Sampler | None = None,
        max_staleness: int = 0,
        compile: bool = True,
        plain: bool = False,
        trust_remote_code: bool = False,
        seed: int | None = None,
        critic: str | Path | nn.Module | None = None,
        critic_lr: float | None = None,
        value_head_lr: float | None = None,
        value_coef: float = 0.5,
        value_clip: float | None = 0.2,
        critic_warmup: int = 0,
        stop_kl: float | None = None,
        center_values: bool | None = None,
    ) -> None:
        super().__init__(locals(), default_advantage=GAE(), values=True)
        require(value_coef > 0, f"value_coef must be above 0, not {value_coef}.")
        for name, value in (("value_clip", value_clip), ("stop_kl", stop_kl)):
            require(value is None or value > 0, f"{name} must be above 0, or None (off).")
        require(critic_warmup >= 0, f"critic_warmup must be 0 or more, not {critic_warmup}.")
        require(min(critic_lr or 0, value_head_lr or 0) >= 0, "critic_lr and value_head_lr must be 0 or more.")
        require(
            critic is not None or critic_lr is None, "critic_lr is for a separate critic. Set value_head_lr instead."
        )
        require(
            critic is not policy or isinstance(policy, str | Path),
            "The critic is the policy object itself. Pass a copy, or no critic to put the value head on the policy.",
        )
        self.critic_lr = critic_lr
        self._value_term = Value(value_coef, value_clip)
        self._update_rules = {"policy_from": critic_warmup, "stop_kl": stop_kl}

    # The shared arguments are described once, and the command line's help looks for them here.
    __init__.__doc__ = (GRPO.__doc__ or "").partition("\n")[2]

    def _terms(self, recorded: bool = False) -> list[LossTerm]:
        return [*super()._terms(recorded), self._value_term]

    def _learn(self, rollout: Rollout, *arguments: Any) -> tuple[Rollout, dict[str, float]]:
        """Take the values' mean error out of the targets, and add it to the head's bias afterwards.

        Much of a language model's features is the same at every token. Under Adam the mean error would swing along
        that part, and drown what tells one prefix from another.
        """
        flat, bias = rollout.flat, self._head.get_parameter("bias")
        moves = self.center_values and self.value_head_lr != 0 and bias.requires_grad
        if not moves or flat.values is None or flat.returns is None:
            return super()._learn(rollout, *arguments)
        weights = UpdateLoss(rollout, rollout.scored, [], self.settings).weights
        errors = (flat.returns - flat.values).where(flat.mask, 0)
        offset = ((weights * errors).sum() / weights.sum()).nan_to_num(0, 0, 0).item()
        # The bias is held, as its gradient is now a rounding error, which Adam would scale up to a whole step.
        rollout, metrics = super()._learn(rollout.with_flat(returns=flat.returns - offset), *arguments, [bias])
        if metrics["updates"]:  # A rollout whose loss was not finite must leave no trace.
            bias.detach().add_(offset)
        return rollout.with_flat(returns=flat.returns), metrics

    def _parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        head, critic = self._head, self.networks.critic
        head_lr = VALUE_STEP / len(head.get_parameter("weight")) if self.value_head_lr is None else self.value_head_lr
        groups = [*super()._parameter_groups(), (trainable(head), head_lr)]
        critic_lr = self.settings.began_with.lr if self.critic_lr is None else self.critic_lr
        return groups if critic is None else [*groups, (trainable(critic.model), critic_lr)]

    @property
    def _head(self) -> nn.Module:
        return cast(nn.Module, self.networks.value_head)
