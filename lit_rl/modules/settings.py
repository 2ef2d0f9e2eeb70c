"""The arguments that GRPO and PPO share, and the combinations that are refused."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torchmetrics import Metric
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from lit_rl.advantages import GAE, LAMBDAS, Advantage
from lit_rl.aggregations import Aggregation, TokenMean
from lit_rl.envs import EnvironmentFactory, EpisodeLimits
from lit_rl.errors import LitRLError, require
from lit_rl.functional.kl import KLKind, canonical_kl
from lit_rl.losses import BradleyTerry, LossTerm, PairLoss, Supervised
from lit_rl.models.lora import LoRA, from_peft
from lit_rl.objectives import Clipped, Objective
from lit_rl.rewards.reward import Rewards
from lit_rl.samplers import LocalSampler, RemoteSampler, Sampler
from lit_rl.samplers.engines.engine import Engine
from lit_rl.types import Sampling

SCHEDULES = "constant", "linear", "cosine"
OWN_TERMS = "policy", "kl", "entropy", "value"
OF_THE_CRITIC = "value_head_lr", "center_values"  # PPO's own arguments that have `Defaults`
IMPORTANCE_CAP = 2.0
POLICY_LRS, REWARD_MODEL_LRS = (1e-6, 1e-5), (1e-5, 1e-4)  # for all the weights, and for adapters
RESERVED_TOKENS = 256
USUAL_SAMPLING = Sampling(temperature=1.0, top_p=1.0, top_k=0, stop=None)  # A saved config lists the fields set here.


@dataclass(frozen=True)
class Defaults:
    """The settings that apply where the user gives none, and the positions that a prompt must leave for its turn.

    A new run's follow from its models. A resumed run's are the values that it had.
    """

    lr: float
    max_new_tokens: int
    reserved_tokens: int
    lambdas: dict[str, Any] = field(default_factory=dict)  # GAE's
    value_head_lr: float | None = None  # which None leaves to the model's width
    center_values: bool = True

    @classmethod
    def of_models(cls, adapters: bool, classifies: bool, positions: int | None = None) -> Self:
        lr = (REWARD_MODEL_LRS if classifies else POLICY_LRS)[adapters]
        if positions is None:
            return cls(lr, Sampling.max_new_tokens, RESERVED_TOKENS)
        return cls(lr, min(Sampling.max_new_tokens, positions - 1), min(RESERVED_TOKENS, positions // 2))


class Settings:
    """A module's arguments, checked, with the defaults filled in. `GRPO` describes them, and each step reads them."""

    policy: str | Path | nn.Module
    revision: str | None
    tokenizer: str | Path | PreTrainedTokenizerBase | None
    processor: str | Path | ProcessorMixin | None
    processor_kwargs: dict[str, Any] | None
    rewards: Rewards | None
    reward_weights: dict[str, float] | list[float] | None
    environment: EnvironmentFactory | None
    limits: EpisodeLimits
    sampling: Sampling
    group_size: int
    spare_prompts: int
    advantage: Advantage
    objective: Objective
    aggregation: Aggregation
    losses: list[LossTerm]
    kl_coef: float
    reference: str | Path | nn.Module | None
    kl_in: Literal["loss", "reward"]
    kl_estimator: KLKind
    entropy_coef: float
    top_entropy_fraction: float
    mask_truncated: bool
    importance_cap: float | None
    max_token_ratio: float | None
    max_sequence_ratio: float | None
    epochs: int
    minibatches: int
    lr: float
    lr_schedule: Literal["constant", "linear", "cosine"] | Callable[[int], float]
    warmup_steps: int
    optimizer: Callable[[Iterable], Optimizer] | None
    max_grad_norm: float | None
    val_sampling: Sampling
    val_samples: int
    val_metrics: Rewards | None
    pass_reward: float | dict[str, float] | None
    metrics: dict[str, Metric]
    lora: LoRA | None
    activation_checkpointing: bool | None
    micro_batch_tokens: int | None
    cache_gb: float | None
    sampler: Sampler
    max_staleness: int
    compile: bool
    plain: bool
    trust_remote_code: bool
    seed: int

    def __init__(self, arguments: Mapping[str, Any], default_advantage: Advantage) -> None:
        vars(self).update({name: arguments[name] for name in Settings.__annotations__})
        self.limits = _as(EpisodeLimits, "limits", self.limits)
        self.lora = None if self.lora is None else _as(LoRA, "lora", from_peft(self.lora))
        self.advantage = self.advantage or default_advantage
        self.objective = self.objective or Clipped()
        self.aggregation = self.aggregation or TokenMean()
        self.kl_estimator = self.kl_estimator or ("kl" if self.kl_in == "reward" else "low_var_kl")
        self.sampler = self.sampler or LocalSampler()
        if self.seed is None:
            self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        require(isinstance(self.losses, Sequence | None), "losses must be a list of lit_rl.losses.LossTerm objects.")
        require(self.metrics is None or hasattr(self.metrics, "items"), "metrics must be a dict of Metrics by name.")
        self.losses = list(self.losses or ())
        self.metrics = dict(self.metrics.items()) if self.metrics else {}
        if self.val_sampling is None:
            self.val_sampling = Sampling(temperature=0.0) if self.val_samples == 1 else Sampling()
        self._given = (
            self.lr,
            _as(Sampling, "sampling", self.sampling),
            _as(Sampling, "val_sampling", self.val_sampling),
        )
        self._of_critic = {name: arguments[name] for name in OF_THE_CRITIC if name in arguments}
        self._filled: dict[str, Any] = {}
        self._check_kinds()
        self.fill(Defaults.of_models(bool(self.lora), self.classifies))
        self._check_numbers()
        self._check_algorithm()
        self.check_sampler()

    def fill(self, defaults: Defaults) -> None:
        """Supply the settings that were not given. A setting that has been changed since stays."""
        lr, sampling, val_sampling = self._given
        lr = defaults.lr if lr is None else lr
        if (length := vars(sampling).get("max_new_tokens")) is not None:
            defaults = replace(defaults, max_new_tokens=length, reserved_tokens=length)
        if isinstance(self.advantage, GAE):
            self.advantage.defaults = LAMBDAS | defaults.lambdas
            defaults = replace(defaults, lambdas={name: getattr(self.advantage, name) for name in LAMBDAS})
        own = {name: getattr(defaults, name) if given is None else given for name, given in self._of_critic.items()}
        self.began_with = replace(defaults, lr=lr, **own)  # A checkpoint hands these to the run that resumes from it.
        sampling = sampling.inheriting(Sampling(defaults.max_new_tokens))
        filled = {"lr": lr, "sampling": sampling, "val_sampling": val_sampling.inheriting(sampling), **own}
        for name, value in filled.items():
            if name not in self._filled or getattr(self, name) == self._filled[name]:
                setattr(self, name, value)
        self._filled = filled

    @property
    def reserved_tokens(self) -> int:
        """The positions that every prompt must leave. They are a whole turn's, unless its length is the default."""
        start = self.began_with
        lengths = self.sampling.max_new_tokens, self.val_sampling.max_new_tokens
        return max(start.reserved_tokens if length == start.max_new_tokens else length for length in lengths)

    def importance_cap_for(self, dtype: torch.dtype, recorded: bool) -> float | None:
        """Return the cap on importance weights for a policy that computes in this type, or None for no weights."""
        if self.objective.against_sampler:
            return None
        if self.importance_cap is not None:
            return self.importance_cap or None
        # An engine reports its probabilities after top-p and top-k, and LocalSampler before them.
        rounded = isinstance(self.sampler, Engine) and dtype.itemsize == 2 and not self.sampling.truncates
        coarse_cache = getattr(self.sampler, "cache_dtype", None) == "float8"
        return IMPORTANCE_CAP if recorded or self.max_staleness or rounded or coarse_cache else None

    @property
    def teaching(self) -> list[LossTerm]:
        """The terms that train without a reward."""
        return [term for term in self.losses if term.teaches and term.weight]

    @property
    def imitates(self) -> bool:
        """Whether the training data gives the replies, as demonstrations or as pairs, so that none are sampled."""
        return any(isinstance(term, Supervised | PairLoss) for term in self.teaching)

    @property
    def pair_loss(self) -> PairLoss | None:
        return next((term for term in self.teaching if isinstance(term, PairLoss)), None)

    @property
    def classifies(self) -> bool:
        """Whether the model that trains is a reward model."""
        return isinstance(self.pair_loss, BradleyTerry)

    def check_without_rewards(self) -> None:
        require(
            not self.advantage.needs_values,
            "Nothing rewards the training episodes, so a critic has nothing to predict. Use GRPO instead of PPO.",
        )
        require(
            not self.spare_prompts and not (self.kl_coef and self.kl_in == "reward"),
            "Nothing rewards the training episodes, and spare_prompts and kl_in='reward' both act through rewards. "
            "Set spare_prompts to 0, and kl_in to 'loss'.",
        )

    def check_credit(self, several_turns: bool) -> None:
        credit = self.advantage.credit
        require(
            not self.objective.sequence_level or credit == "episode" or (credit == "turn" and not several_turns),
            f"{_name(self.objective)} gives a whole episode one gradient, which erases {_name(self.advantage)}'s "
            f"credit for each {credit}. Use another objective, or GroupNormalized(credit='episode').",
        )

    def check_sampler(self) -> None:
        require(
            not self.max_staleness or isinstance(self.sampler, LocalSampler | RemoteSampler),
            f"max_staleness keeps turns under way through the update, which {_name(self.sampler)} can't. "
            "Set sampler to a LocalSampler or a VLLMServer, or max_staleness to 0.",
        )
        corrected = self.max_staleness or self.importance_cap or self.max_token_ratio or self.max_sequence_ratio
        truncated = self.sampling.truncates and isinstance(self.sampler, Engine)
        require(
            not (truncated and (corrected or self.objective.against_sampler)),
            "vLLM reports probabilities after top_p and top_k, which would bias the importance weights that "
            "max_staleness, importance_cap, the two ratios and DPPO use. Set sampling.top_p to 1 and top_k to 0.",
        )

    def _check_kinds(self) -> None:
        parts: list[tuple[str, Any, type]] = [
            ("objective", self.objective, Objective),
            ("advantage", self.advantage, Advantage),
            ("aggregation", self.aggregation, Aggregation),
            ("sampler", self.sampler, Sampler),
            *(("Each of losses", term, LossTerm) for term in self.losses),
        ]
        for name, given, kind in parts:
            require(isinstance(given, kind), f"{name} must be an instance of a class in {kind.__module__}: {given!r}.")
        for name, metric in self.metrics.items():
            require(isinstance(metric, Metric), f"metrics[{name!r}] must be a torchmetrics Metric, not {metric!r}.")
        names = [*OWN_TERMS, *(term.name for term in self.losses)]
        for term in self.losses:
            require(names.count(term.name) == 1, f"Two loss terms are named {term.name!r}. Give one another `name`.")

    def _check_numbers(self) -> None:
        for name in ("group_size", "val_samples"):
            require(getattr(self, name) >= 1, f"{name} must be at least 1, not {getattr(self, name)}.")
        for name in ("spare_prompts", "warmup_steps", "max_staleness", "seed"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more, not {getattr(self, name)}.")
        for name in ("max_grad_norm", "cache_gb"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"{name} must be above 0, or None.")
        for name in ("micro_batch_tokens", "max_token_ratio", "max_sequence_ratio"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, f"{name} must be at least 1, or None.")
        require(not self.importance_cap or self.importance_cap >= 1, "importance_cap must be at least 1, or 0 (off).")
        require(self.epochs >= 1 and self.minibatches >= 1, "epochs and minibatches must each be at least 1.")
        require(self.lr >= 0 and self.kl_coef >= 0, "lr and kl_coef must be 0 or more.")
        require(
            0 < self.top_entropy_fraction <= 1,
            f"top_entropy_fraction must be above 0 and at most 1 (off), not {self.top_entropy_fraction}.",
        )
        require(
            callable(self.lr_schedule) or self.lr_schedule in SCHEDULES,
            f"lr_schedule must be one of {', '.join(SCHEDULES)} or a function of the step, not {self.lr_schedule!r}.",
        )
        require(
            self.sampling.temperature > 0,
            "Training can't explore at temperature 0. Raise sampling.temperature; val_sampling may be greedy.",
        )
        require(
            self.val_samples == 1 or self.val_sampling.temperature > 0,
            "Greedy samples are all the same. Raise val_sampling.temperature, or set val_samples to 1.",
        )

    def _check_algorithm(self) -> None:
        require(self.kl_in in ("loss", "reward"), f"kl_in must be 'loss' or 'reward', not {self.kl_in!r}.")
        require(
            canonical_kl(self.kl_estimator) != "kl" or self.kl_in == "reward",
            "In the loss, the 'kl' estimator has no expected gradient. Use 'low_var_kl' or 'mse', or kl_in='reward'.",
        )
        require(
            self.advantage.uses_token_rewards or self.kl_in == "loss",
            f"{_name(self.advantage)} would not see a KL penalty in the reward. Set kl_in='loss'.",
        )
        require(
            not (self.objective.against_sampler and self.importance_cap),
            f"{_name(self.objective)}'s ratio is already against the sampler, so importance_cap would correct for it "
            "twice. Unset importance_cap, and bound the ratio in the objective, as with DPPO(cap=2).",
        )
        offline = [_name(term) for term in self.teaching if isinstance(term, Supervised | PairLoss)]
        require(
            self.pair_loss is None or len(offline) == 1,
            f"{' and '.join(offline)} each read the training rows in their own way. Train on them in separate runs.",
        )
        taught_alone = bool(self.teaching) and not self.rewards
        require(
            self.group_size > 1 or not self.advantage.needs_groups or self.imitates or taught_alone,
            f"{_name(self.advantage)} compares a prompt's episodes, so a group of 1 learns nothing. Set group_size "
            "to 2 or more.",
        )
        require(
            self.group_size > 1 or not self.spare_prompts,
            "spare_prompts replace groups of equal rewards, and a group of 1 always is one. Raise group_size.",
        )
        self.check_credit(several_turns=False)


def _as(kind: type, name: str, given: Any) -> Any:
    """Return an instance of the class, for which a dict may stand, as in a config."""
    try:
        made = kind(**given) if isinstance(given, Mapping) else given
    except TypeError as error:
        raise LitRLError(f"{name} takes the settings of lit_rl.{kind.__name__}, but {error}.") from None
    require(isinstance(made, kind), f"{name} must be a lit_rl.{kind.__name__}(...) or a dict, not {given!r}.")
    return made


def _name(choice: object) -> str:
    return type(choice).__name__
