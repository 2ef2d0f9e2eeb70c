"""The arguments that GRPO and PPO share, and the combinations that are refused."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lit_rl.advantages import Advantage
from lit_rl.aggregations import Aggregation, TokenMean
from lit_rl.envs import EnvironmentFactory, EpisodeLimits
from lit_rl.errors import LitRLError, require
from lit_rl.functional import KLKind, canonical_kl
from lit_rl.losses import LossTerm, Supervised
from lit_rl.models.lora import LoRA, from_peft
from lit_rl.modules.defaults import Defaults
from lit_rl.objectives import Clipped, Objective
from lit_rl.rewards import Rewards
from lit_rl.samplers import LocalSampler, RemoteSampler, Sampler
from lit_rl.samplers.engines.engine import Engine
from lit_rl.types import Sampling

SCHEDULES = "constant", "linear", "cosine"
OWN_TERMS = "policy", "kl", "entropy", "value"
IMPORTANCE_CAP = 2.0


@dataclass(eq=False)
class Arguments:
    """A module's signature. The algorithms' own add to it, and give it defaults.

    Args:
        policy: The language model: a hub id, a folder, a trained LoRA adapter's folder, or a model object.
        revision: The branch, tag or commit to load, where the policy is a hub id.
        tokenizer: A hub id, a folder or a tokenizer object. By default, the policy's.
        rewards: A reward function, a list of them, or a dict of them by name.
        reward_weights: The rewards' weights, by name or in order. By default, 1 each.
        environment: Makes an environment for each episode. Without one, an episode is a single turn.
        limits: Bounds on an episode's turns and tokens, and on its environment's calls.
        sampling: How training episodes are drawn.
        group_size: Episodes for each prompt.
        spare_prompts: How many of a batch's prompts only replace groups of equal rewards (dynamic sampling).
        advantage: Turns rewards into advantages. By default, GroupNormalized in GRPO and GAE in PPO.
        objective: Turns advantages into token losses. By default, Clipped.
        aggregation: Turns token losses into one. By default, TokenMean.
        losses: More terms for the loss. With Distillation or Supervised among them, no reward is needed.
        kl_coef: The weight of the KL term. At 0 there is no reference model, unless a term or a metric needs one.
        reference: What KL is measured against, given like `policy`. By default, the policy as the run starts.
        kl_in: Whether the KL term is added to the loss or subtracted from each token's reward.
        kl_estimator: How KL is estimated. By default, "kl" in the reward and "low_var_kl" in the loss.
        entropy_coef: The weight of the entropy bonus.
        top_entropy_fraction: Only this share of tokens, those of highest entropy, keep their policy term. 1 is off.
        mask_truncated: Leave episodes that a token limit cut off out of the loss. They still count in baselines.
        importance_cap: Weigh each token by the trainer's probability over the sampler's, up to this. 0 is off. By
            default it is 2 wherever the two are known to differ: with `max_staleness`, for recorded episodes, with a
            float8 cache, and with vLLM in 16 bits unless top-p or top-k is on.
        max_token_ratio: A token loses its policy term if those two probabilities differ by more than this factor.
        max_sequence_ratio: So does a whole episode, if they do in their geometric mean.
        epochs: Passes over each rollout.
        minibatches: Updates in each pass.
        lr: The policy's learning rate, which overrides that of `optimizer`. By default, 1e-6, or 1e-5 for LoRA.
        lr_schedule: How learning rates decay towards the run's end, or their factor as a function of the step.
        warmup_steps: Rollouts over which learning rates rise from near 0.
        optimizer: Makes an optimizer from parameter groups. By default, fused AdamW without weight decay.
        max_grad_norm: Gradients are clipped to this norm. None is off.
        val_sampling: How validation, test and predict draw. Fields that it doesn't set come from `sampling`. Without
            it, they draw like `sampling`, but greedily if `val_samples` is 1.
        val_samples: Episodes for each prompt in validation, test and predict. More than 1 gives pass@k.
        val_metrics: Functions like `rewards`, which validation and test log but nothing trains on.
        pass_reward: The total reward at which an episode counts as correct for pass@k. By default it is 1 for a single
            reward. Several, of which an environment is one, have no pass@k of their total unless this is a number.
            Each of them passes at 1, or at its value in a dict.
        metrics: torchmetrics by name, whose `update` gets the rollout's tensors that it names.
        lora: Train low-rank adapters instead of all the weights. It may also be a dict, or peft's LoraConfig.
        activation_checkpointing: Recompute activations in backward, for less memory and more time. By default, only
            where a GPU would not hold a long episode otherwise.
        micro_batch_tokens: The most tokens in one forward pass on a device. It changes speed and memory only.
            By default, what fits a GPU's memory, up to 16,384. It is 1,536 on a CPU, and 4,096 on other devices.
        cache_gb: The memory for keys, values and logits while sampling, on each device. By default, what the models
            leave of a GPU's memory, and 4 elsewhere.
        sampler: What draws the turns: a LocalSampler (the default), VLLM or VLLMServer.
        max_staleness: How many rollouts may be begun ahead of the one that trains. Above 0, VLLM is refused.
        compile: Use the device's fast paths, which are compiled at start-up. Without them, steps run in plain torch.
        plain: Use padded batches and the model's own forward, which is slower and gives the same results.
        trust_remote_code: Let a model on the hub run its own code.
        seed: Keys every random draw. By default, the seed given to `seed_everything`, or 0.
    """

    policy: str | Path | nn.Module
    _: KW_ONLY
    revision: str | None = None
    tokenizer: Any = None
    rewards: Rewards | None = None
    reward_weights: dict[str, float] | list[float] | None = None
    environment: EnvironmentFactory | None = None
    limits: EpisodeLimits = EpisodeLimits()
    sampling: Sampling = Sampling(temperature=1.0, top_p=1.0, top_k=0, stop=None)  # which a saved config then lists
    group_size: int
    spare_prompts: int = 0
    advantage: Advantage | None
    objective: Objective | None = None
    aggregation: Aggregation | None = None
    losses: list[LossTerm] | None = None
    kl_coef: float
    reference: str | Path | nn.Module | None = None
    kl_in: Literal["loss", "reward"]
    kl_estimator: KLKind | None = None
    entropy_coef: float = 0.0
    top_entropy_fraction: float = 1.0
    mask_truncated: bool = False
    importance_cap: float | None = None
    max_token_ratio: float | None = None
    max_sequence_ratio: float | None = None
    epochs: int = 1
    minibatches: int = 1
    lr: float | None = None
    lr_schedule: Literal["constant", "linear", "cosine"] | Callable[[int], float] = "constant"
    warmup_steps: int = 0
    optimizer: Callable[[Iterable], Optimizer] | None = None
    max_grad_norm: float | None = 1.0
    val_sampling: Sampling | None = None
    val_samples: int = 1
    val_metrics: Rewards | None = None
    pass_reward: float | dict[str, float] | None = None
    metrics: dict[str, Metric] | None = None
    lora: LoRA | None = None
    activation_checkpointing: bool | None = None
    micro_batch_tokens: int | None = None
    cache_gb: float | None = None
    sampler: Sampler | None = None
    max_staleness: int = 0
    compile: bool = True
    plain: bool = False
    trust_remote_code: bool = False
    seed: int | None = None


class Settings(Arguments):
    """A module's arguments, checked, with the defaults filled in. Its parts read them at each step."""

    advantage: Advantage
    objective: Objective
    aggregation: Aggregation
    losses: list[LossTerm]
    kl_estimator: KLKind
    lr: float
    val_sampling: Sampling
    metrics: dict[str, Metric]
    sampler: Sampler
    seed: int

    def __init__(self, given: Arguments, advantage: Advantage | None) -> None:
        vars(self).update(vars(given))
        self.lora = from_peft(given.lora)
        for name, kind in {
            "sampling": Sampling,
            "val_sampling": Sampling,
            "limits": EpisodeLimits,
            "lora": LoRA,
        }.items():
            if getattr(self, name) is not None or name in ("sampling", "limits"):
                setattr(self, name, _as(kind, name, getattr(self, name)))
        self.advantage = given.advantage or advantage  # type: ignore[assignment]
        self.objective, self.aggregation = given.objective or Clipped(), given.aggregation or TokenMean()
        self.kl_estimator = given.kl_estimator or ("kl" if self.kl_in == "reward" else "low_var_kl")
        usual = Sampling(temperature=0.0) if self.val_samples == 1 else Sampling()
        self._given = given.lr, self.sampling, self.val_sampling or usual
        self._filled: dict[str, Any] = {}
        self.fill(Defaults.of_models(adapters=bool(self.lora)))
        self.sampler = given.sampler or LocalSampler()
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if given.seed is None else given.seed
        require(isinstance(given.losses, Sequence | None), "losses must be a list of lit_rl.losses.LossTerm objects.")
        require(given.metrics is None or hasattr(given.metrics, "items"), "metrics must be a dict of Metrics by name.")
        self.losses, self.metrics = list(given.losses or ()), dict(given.metrics.items()) if given.metrics else {}
        self._check_kinds()
        self._check_numbers()
        self._check_algorithm()
        self.check_sampler()

    def fill(self, defaults: Defaults) -> None:
        """Supply the rate and the lengths that were not given. A setting that has been changed since stays."""
        lr, sampling, val_sampling = self._given
        lr = defaults.lr if lr is None else lr
        if (length := vars(sampling).get("max_new_tokens")) is not None:
            defaults = replace(defaults, max_new_tokens=length, reserved_tokens=length)
        self.began_with = replace(defaults, lr=lr)  # for a checkpoint to hand to the run that resumes from it
        sampling = sampling.inheriting(Sampling(defaults.max_new_tokens))
        filled = {"lr": lr, "sampling": sampling, "val_sampling": val_sampling.inheriting(sampling)}
        for name, value in filled.items():
            if name not in self._filled or getattr(self, name) == self._filled[name]:
                setattr(self, name, value)
        self._filled = filled

    @property
    def reserved_tokens(self) -> int:
        """The positions that every prompt must leave: a whole turn's, unless its length is the default."""
        start, lengths = self.began_with, (self.sampling.max_new_tokens, self.val_sampling.max_new_tokens)
        return max(start.reserved_tokens if length == start.max_new_tokens else length for length in lengths)

    def importance_cap_for(self, dtype: torch.dtype, recorded: bool) -> float | None:
        """The cap on importance weights for a policy that computes in this type, or None for no weights."""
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
        return any(isinstance(term, Supervised) for term in self.teaching)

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
        require(
            not (corrected and self.sampling.truncates and isinstance(self.sampler, Engine)),
            "vLLM reports probabilities after top_p and top_k, which would bias the importance weights that "
            "max_staleness, importance_cap and the two ratios use. Set sampling.top_p to 1 and top_k to 0.",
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
        for name, least in {
            "group_size": 1,
            "val_samples": 1,
            "spare_prompts": 0,
            "warmup_steps": 0,
            "max_staleness": 0,
            "seed": 0,
        }.items():
            value = getattr(self, name)
            require(value >= least, f"{name} must be {'at least 1' if least else '0 or more'}, not {value}.")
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
            self.group_size > 1 or not self.advantage.needs_groups or self.imitates or self._taught_alone,
            f"{_name(self.advantage)} compares a prompt's episodes, so a group of 1 learns nothing. Set group_size "
            "to 2 or more.",
        )
        require(
            self.group_size > 1 or not self.spare_prompts,
            "spare_prompts replace groups of equal rewards, and a group of 1 always is one. Raise group_size.",
        )
        self.check_credit(several_turns=False)

    @property
    def _taught_alone(self) -> bool:
        return bool(self.teaching) and not self.rewards


def _as(kind: type, name: str, given: Any) -> Any:
    """A dict stands for the class, as in a config."""
    try:
        made = kind(**given) if isinstance(given, Mapping) else given
    except TypeError as error:
        raise LitRLError(f"{name} takes the settings of lit_rl.{kind.__name__}, but {error}.") from None
    require(isinstance(made, kind), f"{name} must be a lit_rl.{kind.__name__}(...) or a dict, not {given!r}.")
    return made


def _name(choice: object) -> str:
    return type(choice).__name__
