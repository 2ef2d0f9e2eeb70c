"""A short run of a tiny random model, which needs no download."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, Self

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import Strategy
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from lit_rl.data import RLDataModule
from lit_rl.envs import StepResult
from lit_rl.models.layers import Heads
from lit_rl.models.sharding import whole
from lit_rl.modules import GRPO, PPO
from lit_rl.types import Sampling

QUIET: dict[str, Any] = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)
STEPS, WORDS = 2, 4096
HEADS = Heads(queries=4, keys=2, key_size=64, value_size=64)
PROMPT_TOKENS = 5, 40, 135, 150  # Some span two pages of a cache, and two blocks of attention's mask.


@dataclass(frozen=True)
class Machine:
    devices: Sequence[torch.device]
    precision: Any
    compile: bool

    @classmethod
    def of(cls, trainer: Trainer, compile: bool) -> Self:
        devices = getattr(trainer.strategy, "parallel_devices", None) or [trainer.strategy.root_device]
        return cls(devices, trainer.precision, compile)

    def trainer(self, callback: Callback, strategy: Strategy | None) -> Trainer:
        """Make a Trainer on the first device, or with a strategy on all."""
        indices = [device.index for device in (self.devices if strategy else self.devices[:1])]
        return Trainer(
            accelerator=self.devices[0].type,
            devices=len(indices) if None in indices else indices,
            strategy=strategy or "auto",
            precision=self.precision,
            plugins=[LightningEnvironment()],  # SLURM has no say here.
            callbacks=[callback],
            max_steps=STEPS,
            **QUIET,
        )


@dataclass
class Trial:
    """What a run did. `moved` is the change of all weights since it began or resumed, after each step."""

    tokens: list[list[tuple[int, ...]]] = field(default_factory=list)
    metrics: list[dict[str, float]] = field(default_factory=list)
    moved: list[Tensor] = field(default_factory=list)
    paths: dict[str, str | None] = field(default_factory=dict)  # This says why each fast path is off, if it is.

    @property
    def logprob_gap(self) -> float:
        return max(metrics["train/logprob_gap"] for metrics in self.metrics)


class Watcher(Callback):
    """Fills a `Trial` in, and may save after the first step."""

    def __init__(self, save: Path | None) -> None:
        self.trial = Trial()
        self._save = save

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._start = _weights(module)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        trial, backend = self.trial, module.networks.backend
        trial.tokens.append([episode.context_ids for episode in outputs["rollout"].episodes])
        trial.metrics.append(outputs["metrics"])
        trial.moved.append(_weights(module) - self._start)
        trial.paths = {path: backend.off.get(path) for path in (*backend.scoring_paths, *backend.decoding_paths)}
        if self._save and trainer.global_step == 1:
            trainer.save_checkpoint(self._save)


def train(
    algorithm: type[GRPO | PPO],
    machine: Machine,
    *,
    save: Path | None = None,
    resume: Path | None = None,
    strategy: Strategy | None = None,
    heads: Heads = HEADS,
    **settings: Any,
) -> Trial:
    core = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": WORDS}
    sizes |= {"num_attention_heads": heads.queries, "num_key_value_heads": heads.keys, "head_dim": heads.key_size}
    config = Qwen3Config.from_dict(sizes | {"initializer_range": 0.08, "eos_token_id": [*range(WORDS // 16)]})
    torch.manual_seed(0)
    module = algorithm(
        Qwen3ForCausalLM(config),
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=core),
        environment=TwoTurns,
        kl_coef=0.1,
        # Adam would blow the rounding of small gradients up to whole steps.
        optimizer=lambda groups: torch.optim.SGD(groups, momentum=0.9),
        lr=0.05,
        group_size=4,
        sampling=Sampling(max_new_tokens=16, temperature=0.9),
        # These are so small that few shapes compile, and that episodes wait for their place.
        micro_batch_tokens=256,
        cache_gb=0.008 * max(1, heads.cached_numbers / HEADS.cached_numbers),
        compile=machine.compile,
        seed=0,
        **settings,
    )
    prompts = [" ".join(map(str, Random(length).choices(range(WORDS), k=length))) for length in PROMPT_TOKENS]
    watcher = Watcher(save)
    machine.trainer(watcher, strategy).fit(module, RLDataModule(prompts, batch_size=len(prompts)), ckpt_path=resume)
    return watcher.trial


class TwoTurns:
    def reset(self, row: dict[str, Any], seed: int) -> None:
        self._turns = 0

    def step(self, text: str) -> StepResult:
        self._turns += 1
        return StepResult(" 300 301 ", reward=text.count("1") / 4, done=self._turns == 2)


def _weights(module: LightningModule) -> Tensor:
    return torch.cat([whole(weight.detach()).flatten().float().cpu() for weight in module.parameters()])
