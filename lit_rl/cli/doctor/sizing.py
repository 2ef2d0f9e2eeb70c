"""Whether a config fits a GPU's memory, and which settings would. Only the models' configs are read."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

from lightning import Trainer

from lit_rl.cli.doctor.checks import Finding
from lit_rl.data import RLDataModule
from lit_rl.models import LoRA
from lit_rl.models.check import plain_by_design
from lit_rl.models.memory import USABLE, Footprint, Plan, footprint
from lit_rl.models.saving import Saving
from lit_rl.modules import strategies
from lit_rl.modules.base import RLModule
from lit_rl.modules.sizing import asked, long_episode, most_cached, with_sampler

DEVICE_COUNTS = 2, 4, 8, 16
BASE_TYPES = {"bfloat16": ["peft"], "nf4": ["peft", "bitsandbytes"]}  # and what each needs


class Choice(NamedTuple):
    """The settings that decide the memory, from the gravest to change to the slightest."""

    ranks: int
    sharded: bool
    base_dtype: Any  # LoRA's, or None for the config's own
    recompute: bool | None
    micro_batch_tokens: int | None
    cache_bytes: float | None


FLAGS = (  # for each of its fields
    "--trainer.devices {}",
    "-c configs/fsdp2.yaml",
    "--model.lora.base_dtype {}",
    "--model.activation_checkpointing null",
    "--model.micro_batch_tokens null",
    "--model.cache_gb null",
)


class Sizing:
    def __init__(self, module: RLModule, data: RLDataModule, trainer: Trainer, memory: float) -> None:
        self._module, self._memory = module, memory
        self._autocast, self._longest = (
            strategies.autocast_dtype(trainer),
            long_episode(module.settings, data, module.origins.positions),
        )
        self._most_cached = partial(most_cached, module.settings, data, module.origins.positions)
        self._outlines = cache(self._outline)
        self._given = Choice(trainer.world_size, strategies.shards(trainer), None, *asked(module.settings))

    def findings(self) -> Iterator[Finding]:
        (needs, plan), fits = self._estimate(self._given), self._fits(self._given)
        (sampling, update), saving = needs.peaks(plan, self._longest), plan.largest_pass(self._longest)[1]
        weights = sum(x.numel() * (1 if x.is_floating_point() else 2) for x in self._outlines(None)[0].parameters())
        yield Finding(f"{self._module.origin.name} has {weights / 1e9:.2f}B weights. Reward models are not counted")
        yield Finding(f"On each of {self._given.ranks} device(s), for episodes of up to {self._longest:,} tokens:")
        yield Finding(f"{needs.resident / 1e9:6.1f} GB for weights, reference and optimizer")
        yield Finding(f"{sampling / 1e9:6.1f} GB while sampling, at cache_gb {plan.cache_bytes / 1e9:g}")
        yield Finding(
            f"{update / 1e9:6.1f} GB in an update, at micro_batch_tokens {plan.micro_batch_tokens}, "
            f"{'with' if plan.recompute else 'without'} activation_checkpointing"
        )
        if saving >= Saving.SLICE:
            host = needs.on_host(plan, self._longest) / 1e9
            offload = f", and keep {host:.1f} GB of activations in the host's memory" if saving > Saving.SLICE else ""
            yield Finding(f"The longest passes run each MLP in slices{offload}")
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
        types = [None, *(name for name, needs in BASE_TYPES.items() if all(map(find_spec, needs)))]
        memory = ([each, None] for each in given[3:])
        for choice in map(Choice._make, product(counts, [given.sharded, True], types, *memory)):
            changed = {field for field in range(len(given)) if choice[field] != given[field]}
            if not any(fewer <= changed for fewer in found) and self._fits(choice):
                found.append(changed)
                yield " ".join(FLAGS[field].format(choice[field]) for field in sorted(changed, reverse=True))

    def _fits(self, choice: Choice) -> bool:
        if choice.sharded and self._module.origin.is_quantized(self._lora(choice.base_dtype)):
            return False
        needs, plan = self._estimate(choice)
        return max(needs.peaks(plan, self._longest)) <= USABLE * self._memory

    def _estimate(self, choice: Choice) -> tuple[Footprint, Plan]:
        """What a run would need, and the plan that it would settle on."""
        models = self._outlines(choice.base_dtype)
        needs = footprint(
            *models,
            autocast=self._autocast,
            frozen=[
                origin.outline(None, None)
                for origin in self._module.origins.copies.values()
                if isinstance(origin.given, str)
            ],
            reference=self._module.origins.needs_reference and not self._module.origins.reference,
            tuned=not (self._module.settings.plain or any(map(plain_by_design, models))),
            ranks=choice.ranks,
            sharded=choice.sharded,
        )
        needs = with_sampler(needs, self._module.settings, models[0], self._autocast)
        return needs, needs.fill(choice[3:], self._memory, self._longest, self._most_cached(choice.ranks))

    def _lora(self, base_dtype: Any) -> LoRA | None:
        return (
            replace(self._module.settings.lora or LoRA(), base_dtype=base_dtype)
            if base_dtype
            else self._module.settings.lora
        )

    def _outline(self, base_dtype: str | None) -> list:
        origins = self._module.origin, self._module.origins.critic
        return [origin.outline(self._lora(base_dtype), self._autocast) for origin in origins if origin]
