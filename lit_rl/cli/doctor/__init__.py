"""`lit-rl doctor`: whether this machine trains correctly and a config's task is sound, as text for a bug report."""

import logging
import os
import platform
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning import Trainer

from lit_rl import backends
from lit_rl.backends import hardware
from lit_rl.cli.doctor.checks import Checks, Finding
from lit_rl.cli.doctor.memory import memory_findings
from lit_rl.cli.doctor.rewards import reward_findings
from lit_rl.cli.doctor.task import data_findings
from lit_rl.cli.doctor.trial import QUIET, Machine
from lit_rl.cli.noise import quiet_libraries
from lit_rl.cli.training import parse
from lit_rl.credentials import hide
from lit_rl.errors import NOTES, LitRLError, printable, require, summarise

PACKAGES = "lit-rl", "torch", "triton", "lightning", "transformers", "torchmetrics", "peft", "bitsandbytes", "numpy"
VARIABLES = "CUDA_", "NCCL_", "GLOO_", "TORCH", "PYTORCH_", "OMP_", "CXX"  # Their names begin like this.


def examine(arguments: list[str], memory_gb: float | None, reward_rows: int | None, task_only: bool) -> None:
    """Print the report. `arguments` are those of `fit`, if any. Their Trainer has the devices and precision to try."""
    require(memory_gb is None or (arguments and memory_gb > 0), "--memory_gb must be above 0, and needs -c CONFIG.")
    require(
        reward_rows is None or (arguments and reward_rows >= 0), "--reward_rows must be 0 or more, and needs -c CONFIG."
    )
    require(arguments or not task_only, "--task_only needs -c CONFIG.")
    with quiet_libraries(), TemporaryDirectory() as folder:
        NOTES.setLevel(logging.WARNING)  # A run's notes would stand among the findings.
        cli = parse("doctor", "", arguments) if arguments else None
        trainer = cli.trainer if cli else Trainer(precision=hardware.default_precision(), **QUIET)
        machine = Machine.of(trainer, compile=cli is None or cli.model.settings.compile)
        sections: dict[str, Callable[[], Iterator[Finding]]] = {
            "Versions": _versions,
            "Devices": lambda: _devices(machine),
        }
        if cli:
            sections["Data"] = partial(data_findings, cli.model, cli.datamodule, trainer)
            sections["Rewards"] = partial(reward_findings, cli.model, cli.datamodule, trainer.max_steps, reward_rows)
            memory = memory_gb * 1e9 if memory_gb else backends.choose(machine.devices[0]).memory()
            sections["Memory, estimated"] = partial(memory_findings, cli.model, cli.datamodule, trainer, memory or 0)
        warnings.filterwarnings("ignore", "The fast path")  # A section lists them.
        warnings.filterwarnings("ignore", "for .*: copying from a non-meta")  # An adapter loads into an outline.
        if not task_only:
            sections |= Checks(machine, Path(folder), cli.model if cli else None).sections()
        shown = {title: _show(title, section) for title, section in sections.items()}
    faulty, skipped = ([title for title, marks in shown.items() if mark in marks] for mark in ("FAULT", "skip"))
    require(not faulty, f"There are faults under: {'; '.join(faulty)}. If one is a bug, report all of this output.")
    print("No faults." + f" Some checks were skipped under: {'; '.join(skipped)}." * bool(skipped))


def _show(title: str, section: Callable[[], Iterator[Finding]]) -> set[str]:
    """Print a section as it goes, since a hang or a crash must show where it was. Return its findings' marks."""
    print(title, flush=True)
    marks = set()
    for finding in _guarded(section):
        print(printable(f"  {finding.mark:<6}{finding.text}").replace("\n", "\n" + " " * 8), flush=True)
        marks.add(finding.mark)
    print()
    return marks


def _guarded(section: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from section()
    except LitRLError as error:
        yield Finding(str(error), sound=False)
    except Exception as error:
        yield Finding(f"{summarise(error)}\n{traceback.format_exc().strip()}", sound=False)


def _versions() -> Iterator[Finding]:
    installed = {package.name: package.version for package in distributions()}
    yield Finding(f"Python {platform.python_version()} on {platform.platform()}")
    yield Finding(", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed))
    if variables := hide({name: value for name, value in os.environ.items() if name.startswith(VARIABLES)}):
        yield Finding(" ".join(f"{name}={value}" for name, value in sorted(variables.items())))


def _devices(machine: Machine) -> Iterator[Finding]:
    for device in dict.fromkeys(machine.devices):
        yield Finding(f"{device}: {hardware.describe(device)}")
    yield Finding(f"Checking {len(machine.devices)} of them in {machine.precision}")
