"""A reward model, trained on preference pairs."""

import inspect
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NoReturn

from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from lit_rl.advantages import GroupNormalized
from lit_rl.envs import EpisodeLimits
from lit_rl.errors import LitRLError
from lit_rl.losses import BradleyTerry, LossTerm
from lit_rl.models.lora import LoRA
from lit_rl.modules.base import RLModule
from lit_rl.modules.grpo import GRPO
from lit_rl.trl_names import answering_trl


class RewardModel(RLModule):
    """Learns to score the chosen reply of each preference pair above the rejected one, by the Bradley-Terry loss.

    `RLDataModule` reads the pairs, and its `batch_size` counts them. A step is one update. Training and validation log
    `accuracy`, `margin`, `chosen_reward` and `rejected_reward`, and the best checkpoint is that of `val/accuracy`.

    `save_pretrained` and `lit-rl export` write a model for `AutoModelForSequenceClassification`, with any adapter
    merged. It trains on the very tokens that `lit_rl.rewards.Classifier` gives it: a chat as its template writes it,
    without tools' schemas or `chat_template_kwargs`, or else the prompt, the reply and EOS. As in transformers, the
    score is read at the last token that is not the pad token. A tokenizer without a pad token pads with EOS.

    Args:
        model: A decoder: a hub id, a folder or a model object. A language model gets a head that starts at zero. A
            sequence classifier with one output keeps its head.
        revision: The branch, tag or commit to load, where the model is a hub id.
        tokenizer: A hub id, a folder or a tokenizer object. By default, the model's.
        lr: The learning rate, which overrides that of `optimizer`. By default, 1e-5, or 1e-4 for adapters, or a
            resumed run's own.
        lr_schedule: How the learning rate decays towards the run's end, or its factor as a function of the step.
        warmup_steps: Steps over which the learning rate rises from near 0.
        optimizer: Makes an optimizer from parameter groups. By default, fused AdamW without weight decay.
        max_grad_norm: Gradients are clipped to this norm. None is off.
        centering: The weight of a penalty on the square of a pair's summed rewards, which keeps rewards around 0. It is
            TRL's `center_rewards_coefficient`.
        max_tokens: The most tokens in a prompt with one reply. It is never more than the model takes. The data's
            `overlong` says whether a longer pair is refused or dropped.
        lora: Train low-rank adapters and the head, instead of all the weights. It may also be a dict.
        activation_checkpointing: Recompute activations in backward, for less memory and more time. By default, only
            where a GPU would not hold a long pair otherwise.
        micro_batch_tokens: The most tokens in one forward pass on a device, unless one pair has more. It changes speed
            and memory only. By default, what fits a GPU's memory.
        compile: Use the device's fast paths, which are compiled at start-up.
        plain: Use padded batches and the model's own forward, which runs a prompt twice and gives the same results.
        trust_remote_code: Let a model on the hub run its own code.
        seed: Keys the order of the pairs. By default, the seed given to `seed_everything`, or 0.
    """

    model_argument = "model"

    @answering_trl
    def __init__(
        self,
        model: str | Path | nn.Module,
        *,
        revision: str | None = None,
        tokenizer: str | Path | PreTrainedTokenizerBase | None = None,
        lr: float | None = None,
        lr_schedule: Literal["constant", "linear", "cosine"] | Callable[[int], float] = "constant",
        warmup_steps: int = 0,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        max_grad_norm: float | None = 1.0,
        centering: float = 0.0,
        max_tokens: int | None = None,
        lora: LoRA | None = None,
        activation_checkpointing: bool | None = None,
        micro_batch_tokens: int | None = None,
        compile: bool = True,
        plain: bool = False,
        trust_remote_code: bool = False,
        seed: int | None = None,
    ) -> None:
        given = dict(locals())
        unused = {name: each.default for name, each in inspect.signature(GRPO).parameters.items() if name not in given}
        implied: dict[str, Any] = {
            "policy": model,
            "losses": [BradleyTerry(centering)],
            "limits": EpisodeLimits(max_tokens=max_tokens),
        }
        super().__init__(given, GroupNormalized(), **unused | implied)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer, with the pad token that a classifier needs to find a text's end."""
        tokenizer = deepcopy(super().tokenizer)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise, since a reward model writes nothing."""
        raise LitRLError("A reward model writes no text. To score some, export it, and use lit_rl.rewards.Classifier.")

    predict_step = generate

    def _terms(self, recorded: bool = False) -> list[LossTerm]:
        return self.settings.losses
