"""Proximal policy optimisation."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lit_rl.advantages import GAE, Advantage
from lit_rl.errors import require
from lit_rl.models.networks import Networks
from lit_rl.models.source import ModelSource
from lit_rl.modules.base import RLModule, trainable
from lit_rl.modules.recipe import CriticRecipe


class PPO(RLModule):
    """Learns by comparing what happened with what a critic expected, token by token.

    Args:
        policy: The language model: a hub id, a folder, a trained LoRA adapter's folder, or a model object.
        critic: A separate language model with the policy's tokenizer. By default, the value head sits on the policy.
        critic_lr: The separate critic's learning rate. By default, `lr`.
        value_head_lr: The value head's learning rate. It starts from zero, so it needs far more than the policy's.
        value_coef: The weight of the value loss.
        value_clip: How far a value may move in one rollout before its gradient stops. None is off.
        critic_warmup: For this many rollouts, only the value head and any separate critic train.
        stop_kl: End a rollout's updates once the policy is this far, in nats a token, from where it began.
        group_size: Episodes for each prompt.
        kl_coef: The weight of the KL term. At 0 there is no reference model.
        kl_in: Whether the KL term is added to the loss or subtracted from each token's reward.
        advantage: Turns rewards into advantages. By default, GAE.
        kwargs: The arguments of `RLModule` and `Player`.
    """

    def __init__(
        self,
        policy: str | Path | nn.Module,
        *,
        critic: str | Path | nn.Module | None = None,
        critic_lr: float | None = None,
        value_head_lr: float = 1e-3,
        value_coef: float = 0.5,
        value_clip: float | None = 0.2,
        critic_warmup: int = 0,
        stop_kl: float | None = None,
        group_size: int = 1,
        kl_coef: float = 0.05,
        kl_in: Literal["loss", "reward"] = "reward",
        advantage: Advantage | None = None,
        **kwargs: Any,
    ) -> None:
        advantage = advantage or GAE()
        super().__init__(policy, group_size=group_size, kl_coef=kl_coef, kl_in=kl_in, advantage=advantage, **kwargs)
        self.recipe = replace(self.recipe, stop_kl=stop_kl, critic=CriticRecipe(value_coef, value_clip, critic_warmup))
        self.critic_source = None if critic is None else ModelSource(critic, self.source.trust_remote_code, "critic")
        self.critic_lr = self.lr if critic_lr is None else critic_lr
        self.value_head_lr = value_head_lr
        require(self.critic_lr >= 0 and value_head_lr >= 0, "critic_lr and value_head_lr must be 0 or more.")
        require(
            critic is not None or critic_lr is None, "critic_lr is for a separate critic. Set value_head_lr instead."
        )
        require(
            critic is not policy or isinstance(policy, str | Path),
            "The critic is the policy object itself. Pass a copy, or no critic to put the value head on the policy.",
        )

    def setup(self, stage: str) -> None:
        if self.critic_source is not None:
            policy, critic = (source.config.get_text_config() for source in (self.source, self.critic_source))
            require(
                critic.vocab_size >= len(self.tokenizer) and critic.is_encoder_decoder == policy.is_encoder_decoder,
                f"The critic '{self.critic_source.name}' can't read the policy's tokens. Use one of the same family.",
            )
        super().setup(stage)

    @property
    def _positions(self) -> int | None:
        sources = [self.source, self.critic_source or self.source]
        return min((source.positions for source in sources if source.positions), default=None)

    def _build_networks(self, **more: Any) -> Networks:
        critic = self._load(self.critic_source) if self.critic_source else None
        return super()._build_networks(critic=critic, values=True, **more)

    def _parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        head, critic = self.networks.value_head, self.networks.critic
        assert head is not None
        groups = [*super()._parameter_groups(), (trainable(head), self.value_head_lr)]
        return groups if critic is None else [*groups, (trainable(critic.model), self.critic_lr)]
