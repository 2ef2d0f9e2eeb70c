"""Whether a config fits a GPU's memory, and which settings would. Only the models' configs are read."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

from lightning import Trainer

from lit_rl.cli.doctor.checks import Finding
from lit_rl.data import RLDataModule
from lit_rl.models import LoRA
from lit_rl.models.check import plain_by_design
from lit_rl.models.memory import USABLE, footprint
from lit_rl.modules import strategies
from lit_rl.modules.base import RLModule

USUAL_PROMPT_TOKENS = 512
DEVICE_COUNTS = 2, 4, 8, 16


class Choice(NamedTuple):
    """The settings that decide the memory, from the gravest to change to the slightest. `None` follows the card."""

    ranks: int
    sharded: bool
    bf16_lora: bool
    recompute: bool
    cache_gb: float | None
    micro_batch_tokens: int | None


FLAGS = (  # for each of its fields
    "--trainer.devices {}",
    "-c configs/fsdp2.yaml",
    "--model.lora.base_dtype bfloat16",
    "--model.activation_checkpointing true",
    "--model.cache_gb null",
    "--model.micro_batch_tokens null",
)


class Estimate(NamedTuple):
    resident: float
    sampling: float
    update: float
    cache_bytes: float
    micro_batch_tokens: int


class Sizing:
    def __init__(self, module: RLModule, data: RLDataModule, trainer: Trainer, memory: float) -> None:
        self._module, self._memory = module, memory
        self._autocast, self._longest = strategies.autocast_dtype(trainer), _longest_episode(module, data)
        self._outlines = cache(self._outline)
        sizes = module.activation_checkpointing, module.cache_gb, module._micro_batch_tokens
        self._given = Choice(trainer.world_size, strategies.shards(trainer), False, *sizes)

    def findings(self) -> Iterator[Finding]:
        needs, fits = self._estimate(self._given), self._fits(self._given)
        weights = sum(weight.numel() for weight in self._outlines(False)[0].parameters())
        yield Finding(f"{self._module.source.name} has {weights / 1e9:.2f}B weights. Reward models are not counted")
        yield Finding(f"On each of {self._given.ranks} device(s), for episodes of up to {self._longest:,} tokens:")
        yield Finding(f"{needs.resident / 1e9:6.1f} GB for weights, reference and optimizer")
        yield Finding(f"{needs.sampling / 1e9:6.1f} GB while sampling, at cache_gb {needs.cache_bytes / 1e9:g}")
        yield Finding(f"{needs.update / 1e9:6.1f} GB in an update, at micro_batch_tokens {needs.micro_batch_tokens}")
        if not self._memory:
            yield Finding("That is the least that a GPU would need. To size for a card, give its --memory_gb")
            return
        card = f"{self._memory / 1e9:.1f} GB, with {1 - USABLE:.0%} kept spare"
        yield Finding(f"It {'fits' if fits else 'does not fit'} in {card}", fits)
        if not fits:
            cures = [f"It would with: {flags}" for flags in self._cures()]
            yield from map(Finding, cures or ["No setting would do. Use a smaller model or shorter episodes"])
            if not find_spec("peft"):
                yield Finding("LoRA was not tried, as it needs the lora extra")

    def _cures(self) -> Iterator[str]:
        """Flags that make it fit, and of which none could be left out."""
        given, found = self._given, list[set[int]]()
        counts = [given.ranks, *(count for count in DEVICE_COUNTS if count > given.ranks)]
        others = True, bool(find_spec("peft")), True, None, None
        for choice in map(Choice._make, product(counts, *zip(given[1:], others, strict=True))):
            changed = {field for field in range(len(given)) if choice[field] != given[field]}
            if not any(fewer <= changed for fewer in found) and self._fits(choice):
                found.append(changed)
                yield " ".join(FLAGS[field].format(choice[field]) for field in sorted(changed, reverse=True))

    def _fits(self, choice: Choice) -> bool:
        needs = self._estimate(choice)
        return max(needs.sampling, needs.update) <= USABLE * self._memory

    def _estimate(self, choice: Choice) -> Estimate:
        models = self._outlines(choice.bf16_lora)
        needs = footprint(
            *models,
            autocast=self._autocast,
            reference=self._module.kl_coef > 0,
            recompute=choice.recompute,
            tuned=not (self._module.plain or any(map(plain_by_design, models))),
            ranks=choice.ranks,
            sharded=choice.sharded,
        )
        tokens = choice.micro_batch_tokens or needs.micro_batch_tokens(self._memory)
        cache_bytes = 1e9 * choice.cache_gb if choice.cache_gb else needs.cache_bytes(self._memory)
        # The longest episode runs whole, whatever the settings.
        peaks = needs.peaks(max(tokens, self._longest), max(cache_bytes, self._longest * needs.cached))
        return Estimate(needs.resident, *peaks, cache_bytes, tokens)

    def _outline(self, bf16_lora: bool) -> list:
        lora = replace(self._module.lora or LoRA(), base_dtype="bfloat16") if bf16_lora else self._module.lora
        sources = self._module.source, getattr(self._module, "critic_source", None)
        return [source.outline(lora, self._autocast) for source in sources if source]


def _longest_episode(module: RLModule, data: RLDataModule) -> int:
    turns, limit = module.limits.max_turns if module.has_environment else 1, module.limits.max_tokens
    usual = (data.max_prompt_tokens or USUAL_PROMPT_TOKENS) + turns * module.sampling.max_new_tokens
    return min(filter(None, [limit if limit and turns > 1 else usual, limit, module.source.positions]))
