"""Whether a config fits a GPU's memory, and which settings would. No weights are read."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import product

from lightning import Trainer

from lit_rl.cli.doctor.checks import Finding
from lit_rl.data import RLDataModule
from lit_rl.models.memory import USABLE
from lit_rl.models.saving import Saving
from lit_rl.models.vision import can_see
from lit_rl.modules.base import RLModule
from lit_rl.modules.sizing import Choice, Sizing

DEVICE_COUNTS = 2, 4, 8, 16
BASE_TYPES = {"bfloat16": ["peft"], "nf4": ["peft", "bitsandbytes"]}  # Each needs these packages.
FLAGS = (  # There is one for each field of a `Choice`.
    "--trainer.devices {}",
    "-c configs/fsdp2.yaml",
    "--model.lora.base_dtype {}",
    "--model.activation_checkpointing null",
    "--model.micro_batch_tokens null",
    "--model.cache_gb null",
)


def memory_findings(module: RLModule, data: RLDataModule, trainer: Trainer, memory: float) -> Iterator[Finding]:
    sizing = Sizing(module.settings, module.origins, data, trainer, memory)
    needs, plan = sizing.foresee(sizing.given)
    sampling, update = needs.peaks(plan, sizing.longest)
    _, saving = plan.largest_pass(sizing.longest)
    weights = sum(x.numel() * (1 if x.is_floating_point() else 2) for x in sizing.outlines(None)[0].parameters())
    yield Finding(f"{module.origin.name} has {weights / 1e9:.2f}B weights. Reward models are not counted")
    prompt = "the longest prompt has" if sizing.prompt == sizing.measured_prompt else "a prompt is assumed to have"
    yield Finding(
        f"On each of {sizing.given.ranks} device(s), for episodes of up to {sizing.longest:,} tokens, as {prompt} "
        f"{sizing.prompt:,}:"
    )
    yield Finding(f"{needs.resident / 1e9:6.1f} GB for weights, reference and optimizer")
    yield Finding(f"{sampling / 1e9:6.1f} GB while sampling, at cache_gb {plan.cache_bytes / 1e9:g}")
    yield Finding(
        f"{update / 1e9:6.1f} GB in an update, at micro_batch_tokens {plan.micro_batch_tokens}, "
        f"{'with' if plan.recompute else 'without'} activation_checkpointing"
    )
    if tower := needs.tower.weights:
        waiting = needs.tower.features * sizing.prompt * data.batch_size * (1 + module.settings.max_staleness)
        yield Finding(
            f"Those include {tower / 1e9:.1f} GB for the vision tower, and {needs.tower.passing / 1e9:.1f} GB for its "
            f"pass over the largest picture. The prompts' features take up to {waiting / 1e9:.1f} GB on the host"
        )
    elif module.settings.environment and can_see(module.origin.config):
        yield Finding("The vision tower is not counted. It takes spare memory if the environment gives a picture")
    if saving >= Saving.SLICE:
        host = needs.on_host(plan, sizing.longest) / 1e9
        offload = f", and keep {host:.1f} GB of activations in the host's memory" if saving > Saving.SLICE else ""
        yield Finding(f"The longest passes run each MLP in slices{offload}")
    if not memory:
        yield Finding("That is the least that a GPU would need. To size for a card, give its --memory_gb")
        return
    fits = sizing.fits(sizing.given)
    card = f"{memory / 1e9:.1f} GB, with {1 - USABLE:.0%} kept spare"
    yield Finding(f"It {'fits' if fits else 'does not fit'} in {card}", fits)
    if not fits:
        cures = [f"It would with: {flags}" for flags in _cures(sizing)]
        yield from map(Finding, cures or ["No setting would do. Use a smaller model or shorter episodes"])
        if not find_spec("peft"):
            yield Finding("LoRA was not tried, as it needs the lora extra")


def _cures(sizing: Sizing) -> Iterator[str]:
    """Yield each set of flags that makes the run fit, and of which none could be left out."""
    given = sizing.given
    found: list[set[int]] = []
    counts = [given.ranks, *(count for count in DEVICE_COUNTS if count > given.ranks)]
    types = [None, *(name for name, needs in BASE_TYPES.items() if all(map(find_spec, needs)))]
    memory = ([each, None] for each in given[3:])
    for choice in map(Choice._make, product(counts, [given.sharded, True], types, *memory)):
        changed = {field for field in range(len(given)) if choice[field] != given[field]}
        if not any(fewer <= changed for fewer in found) and sizing.fits(choice):
            found.append(changed)
            yield " ".join(FLAGS[field].format(choice[field]) for field in sorted(changed, reverse=True))
