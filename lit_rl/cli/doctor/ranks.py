"""The trial on several devices, each in a process of its own, so that a hang can be ended."""

import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from time import monotonic

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lit_rl.backends import hardware
from lit_rl.cli.doctor.replay import Replay, Turns
from lit_rl.cli.doctor.trial import Machine, Trial, train
from lit_rl.cli.noise import quiet_libraries
from lit_rl.errors import require
from lit_rl.modules import GRPO

PATIENCE_SECONDS = 300
SUMMED_BYTES = 2**26


def on_all_devices(machine: Machine, turns: Turns, folder: Path) -> Iterator[tuple[str, float | Trial]]:
    """Yield the bytes a second of an all-reduce, and then each strategy's run, as each becomes known."""
    deadline = monotonic() + PATIENCE_SECONDS
    context = torch.multiprocessing.spawn(_work, (machine, turns, folder), nprocs=len(machine.devices), join=False)
    try:
        for name in ["all-reduce", *_strategies(machine)]:
            while not (folder / name).exists() and not context.join(timeout=1):
                require(
                    monotonic() < deadline,
                    f"{name} had not ended after {PATIENCE_SECONDS} s. Run again with NCCL_DEBUG=INFO, and try "
                    "NCCL_P2P_DISABLE=1.",
                )
            yield name, pickle.loads((folder / name).read_bytes())
    finally:
        for process in context.processes:
            process.kill()
            process.join()


def _strategies(machine: Machine) -> dict[str, type]:
    """Return the strategies to try. Lightning refuses 16-mixed under FSDP2."""
    return {"DDP": DDPStrategy} | ({} if machine.precision == "16-mixed" else {"FSDP2": ModelParallelStrategy})


def _work(rank: int, machine: Machine, turns: Turns, folder: Path) -> None:
    def report(name: str, result: float | Trial) -> None:
        if rank == 0:
            (folder / "partial").write_bytes(pickle.dumps(result))
            (folder / "partial").rename(folder / name)

    os.environ["LOCAL_RANK"] = str(rank)  # Then Lightning starts no processes of its own.
    device, size = machine.devices[rank], len(machine.devices)
    if device.index is not None:
        torch.accelerator.set_device_index(device)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(dist.get_default_backend_for_device(device), store=store, rank=rank, world_size=size)
    zeros = torch.zeros(SUMMED_BYTES // 4, device=device)
    report("all-reduce", SUMMED_BYTES / hardware.fastest(lambda: dist.all_reduce(zeros), device))
    with quiet_libraries():
        for name, strategy in _strategies(machine).items():
            report(name, train(GRPO, machine, strategy=strategy(), sampler=Replay(turns)))
