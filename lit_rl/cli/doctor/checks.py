"""The doctor's verdicts on its trials."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from lit_rl.backends import hardware
from lit_rl.cli.doctor.ranks import on_all_devices
from lit_rl.cli.doctor.replay import Recording, Replay, Turns
from lit_rl.cli.doctor.trial import STEPS, Machine, Trial, train
from lit_rl.errors import require
from lit_rl.models.check import rounding
from lit_rl.models.layers import attention_heads
from lit_rl.modules import GRPO, PPO
from lit_rl.modules.base import RLModule
from lit_rl.samplers import LocalSampler
from lit_rl.samplers.check import FLOAT8_NATS


class Finding(NamedTuple):
    """A line of the report. A plain fact is neither sound nor faulty, and nor is a check that was skipped."""

    text: str
    sound: bool | None = None
    skipped: bool = False

    @property
    def mark(self) -> str:
        return "skip" if self.skipped else {None: "", True: "ok", False: "FAULT"}[self.sound]


class Checks:
    """Runs the trials on a machine, and judges them. `module` is that of a config, if one was given."""

    def __init__(self, machine: Machine, folder: Path, module: RLModule | None) -> None:
        self._machine, self._folder, self._module = machine, folder, module
        self._checkpoint = folder / "trial.ckpt"
        self._dtype = {"bf16": torch.bfloat16, "16": torch.float16}.get(machine.precision.partition("-")[0])
        self._runs: dict[type, tuple[Trial, Turns, float]] = {}

    def sections(self) -> dict[str, Callable[[], Iterator[Finding]]]:
        several = {"Several devices against one": self._collectives} if len(self._machine.devices) > 1 else {}
        own = {"Kernels at the policy's head sizes": partial(self._own_heads, self._module)} if self._module else {}
        return {
            "GRPO against the plain path": partial(self._against_plain, GRPO),
            "PPO against the plain path": partial(self._against_plain, PPO),
            "Resuming": self._resuming,
            "Fast paths": self._fast_paths,
            **own,
            **several,
            "Speed": self._speed,
        }

    def _against_plain(self, algorithm: type[GRPO | PPO]) -> Iterator[Finding]:
        machine, sampler = self._machine, Recording()
        start = perf_counter()
        trial = train(algorithm, machine, save=self._checkpoint if algorithm is GRPO else None, sampler=sampler)
        self._runs[algorithm] = trial, sampler.turns, perf_counter() - start
        plain = train(algorithm, machine, sampler=Replay(sampler.turns), plain=True)
        # `rounding` bounds the worst token, and this is their mean.
        gap, most = plain.logprob_gap, rounding(self._dtype) / 10
        yield Finding(f"Sampled log-probabilities differ by {gap:.1e} nats (at most {most:.0e})", gap <= most)
        yield self._same_updates(f"{STEPS} updates", trial.moved[-1], plain.moved[-1])

    def _resuming(self) -> Iterator[Finding]:
        unbroken, _, _ = self._run(GRPO)
        resumed = train(GRPO, self._machine, resume=self._checkpoint)
        same = resumed.tokens == unbroken.tokens[1:]
        yield Finding(f"The resumed run draws {'the same' if same else 'other'} tokens", same)
        yield self._same_updates("Its updates", resumed.moved[-1], unbroken.moved[-1] - unbroken.moved[0])

    def _fast_paths(self) -> Iterator[Finding]:
        trials = [self._run(algorithm)[0] for algorithm in self._runs or [GRPO]]
        for path in trials[0].paths:
            reason = next(filter(None, (trial.paths[path] for trial in trials)), None)
            yield Finding(f"{path}: {f'off, as {reason}' if reason else 'on'}")
        if not trials[0].paths:
            yield Finding("This kind of device has none, and runs in plain torch")

    def _own_heads(self, module: RLModule) -> Iterator[Finding]:
        """Try the policy's heads and the sampler's settings, which decide whether a kernel fits a card and is right."""
        config, given = module.origin.config, module.settings.sampler
        local = given if isinstance(given, LocalSampler) else LocalSampler()
        most = (FLOAT8_NATS if local.cache_dtype else rounding(self._dtype)) / 10
        distinct = () if config.is_encoder_decoder else dict.fromkeys(attention_heads(config))
        for heads in distinct:
            trial = train(GRPO, self._machine, heads=heads, sampler=LocalSampler(local.draft_tokens, local.cache_dtype))
            gap = trial.logprob_gap
            yield Finding(
                f"{heads.queries} heads of {heads.key_size}, {heads.keys} of them with keys: sampled and scored "
                f"log-probabilities differ by {gap:.1e} nats (at most {most:.0e})",
                gap <= most,
            )
            off = [f"{path}: off, as {reason}" for path, reason in trial.paths.items() if reason]
            yield from map(Finding, off or ["No fast path is off"])
        if not distinct:
            yield Finding("It takes the plain path, which has no kernels of ours")

    def _collectives(self) -> Iterator[Finding]:
        alone, turns, _ = self._run(GRPO)
        for name, result in on_all_devices(self._machine, turns, self._folder):
            if isinstance(result, Trial):
                yield self._same_updates(f"{name}'s updates", result.moved[-1], alone.moved[-1])
                for path, reason in result.paths.items():
                    if reason and not alone.paths[path]:
                        yield Finding(f"Under {name}, {path} is off, as {reason}")
            else:
                yield Finding(f"An {name} sums {result / 1e9:.1f} GB a second")

    def _speed(self) -> Iterator[Finding]:
        device, dtype = self._machine.devices[0], self._dtype or torch.float32
        rate, bandwidth = hardware.matmul_rate(device, dtype), hardware.bandwidth(device)
        yield Finding(f"Matrix products: {rate / 1e12:.3g} TFLOP/s. Reading memory: {bandwidth / 1e9:,.0f} GB/s")
        trial, _, seconds = self._run(GRPO)
        last = trial.metrics[-1]
        yield Finding(
            f"The tiny model: {seconds - STEPS * last['time/step']:.0f} s to start and compile, then "
            f"{last['time/step']:.2f} s a step, at {last['perf/tokens_per_second']:,.0f} tokens a second"
        )

    def _run(self, algorithm: type) -> tuple[Trial, Turns, float]:
        require(algorithm in self._runs, f"This needs the {algorithm.__name__} run, which failed.")
        return self._runs[algorithm]

    def _same_updates(self, what: str, found: Tensor, expected: Tensor) -> Finding:
        error = ((found - expected).norm() / expected.norm()).item()
        most = rounding(self._dtype) / 5
        most *= 4 if self._machine.precision.endswith("16-true") else 1  # That rounds the weights themselves.
        return Finding(f"{what} differ by {error:.1e} of their size (at most {most:.2g})", error <= most)
