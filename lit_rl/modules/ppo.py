"""Proximal policy optimisation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lit_rl.advantages import GAE, Advantage
from lit_rl.errors import require
from lit_rl.losses import LossTerm, Value
from lit_rl.modules.base import RLModule, trainable
from lit_rl.modules.learner import Learner
from lit_rl.modules.settings import Arguments
from lit_rl.modules.signature import constructor
from lit_rl.ranks import Ranks


@dataclass(eq=False, kw_only=True)
class PPOArguments(Arguments):
    """PPO's defaults, and its critic.

    Args:
        critic: A separate language model with the policy's tokenizer. By default, the value head sits on the policy.
        critic_lr: The separate critic's learning rate. By default, `lr`.
        value_head_lr: The value head's learning rate. It starts from zero, so it needs far more than the policy's.
        value_coef: The weight of the value loss.
        value_clip: How far a value may move in one rollout before its gradient stops. None is off.
        critic_warmup: For this many rollouts, only the value head and any separate critic train.
        stop_kl: End a rollout's updates once the policy is this far, in nats a token, from where it began.
    """

    group_size: int = 1
    advantage: Advantage | None = None
    kl_coef: float = 0.05
    kl_in: Literal["loss", "reward"] = "reward"
    critic: str | Path | nn.Module | None = None
    critic_lr: float | None = None
    value_head_lr: float = 1e-3
    value_coef: float = 0.5
    value_clip: float | None = 0.2
    critic_warmup: int = 0
    stop_kl: float | None = None

    def __post_init__(self) -> None:
        require(self.value_coef > 0, f"value_coef must be above 0, not {self.value_coef}.")
        for name, value in (("value_clip", self.value_clip), ("stop_kl", self.stop_kl)):
            require(value is None or value > 0, f"{name} must be above 0, or None (off).")
        require(self.critic_warmup >= 0, f"critic_warmup must be 0 or more, not {self.critic_warmup}.")
        require(min(self.critic_lr or 0, self.value_head_lr) >= 0, "critic_lr and value_head_lr must be 0 or more.")
        require(
            self.critic is not None or self.critic_lr is None,
            "critic_lr is for a separate critic. Set value_head_lr instead.",
        )
        require(
            self.critic is not self.policy or isinstance(self.policy, str | Path),
            "The critic is the policy object itself. Pass a copy, or no critic to put the value head on the policy.",
        )


class PPO(RLModule):
    """Learns by comparing what happened with what a critic expected, token by token."""

    __init__ = constructor(PPOArguments)

    def _compose(self, given: PPOArguments) -> None:  # type: ignore[override]
        super()._compose(given, GAE(), values=True, critic=given.critic)
        self._critic_lr, self.value_head_lr = given.critic_lr, given.value_head_lr
        self._value = Value(given.value_coef, given.value_clip)
        self._rules = {"policy_from": given.critic_warmup, "stop_kl": given.stop_kl}

    @property
    def critic_lr(self) -> float:
        return self._settings.began_with.lr if self._critic_lr is None else self._critic_lr

    @critic_lr.setter
    def critic_lr(self, rate: float) -> None:
        self._critic_lr = rate

    def _terms(self, recorded: bool = False) -> list[LossTerm]:
        return [*super()._terms(recorded), self._value]

    def _build_learner(self, ranks: Ranks, **rules: Any) -> Learner:
        return super()._build_learner(ranks, **self._rules)

    def _parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        head, critic = self.networks.value_head, self.networks.critic
        assert head is not None
        groups = [*super()._parameter_groups(), (trainable(head), self.value_head_lr)]
        return groups if critic is None else [*groups, (trainable(critic.model), self.critic_lr)]
