"""Group relative policy optimisation."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer
from torchmetrics import Metric
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from lit_rl.advantages import Advantage, GroupNormalized
from lit_rl.aggregations import Aggregation
from lit_rl.envs import EnvironmentFactory, EpisodeLimits
from lit_rl.errors import require
from lit_rl.functional.kl import KLKind
from lit_rl.losses import LossTerm
from lit_rl.models.lora import LoRA
from lit_rl.modules.base import RLModule
from lit_rl.modules.settings import USUAL_SAMPLING
from lit_rl.objectives import Objective
from lit_rl.rewards.reward import Rewards
from lit_rl.samplers import Sampler
from lit_rl.trl_names import answering_trl
from lit_rl.types import Sampling


class GRPO(RLModule):
    """Learns by comparing several episodes of each prompt, with no critic.

    Args:
        policy: The language model: a hub id, a folder, a trained LoRA adapter's folder, or a model object.
        revision: The branch, tag or commit to load, where the policy is a hub id.
        tokenizer: A hub id, a folder or a tokenizer object. By default, the policy's.
        processor: What prepares pictures: a hub id, a folder or a processor object, which then also gives the default
            tokenizer. By default, the policy's. It loads only in a run with pictures.
        processor_kwargs: Settings for it as it loads, such as `max_pixels` for Qwen or `do_image_splitting` for
            SmolVLM. They decide how many tokens a picture takes, and exports keep them.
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
        group_size: int = 8,
        spare_prompts: int = 0,
        advantage: Advantage | None = None,
        objective: Objective | None = None,
        aggregation: Aggregation | None = None,
        losses: list[LossTerm] | None = None,
        kl_coef: float = 0.0,
        reference: str | Path | nn.Module | None = None,
        kl_in: Literal["loss", "reward"] = "loss",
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
    ) -> None:
        super().__init__(locals(), default_advantage=GroupNormalized())
        require(
            not self.settings.advantage.needs_values,
            f"{type(advantage).__name__} needs a critic, and GRPO has none. Use PPO.",
        )
