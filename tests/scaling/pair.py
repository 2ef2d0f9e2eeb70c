"""Two gloo processes that run many jobs in turn: `python -m tests.scaling.pair FOLDER JOB...`.

A job is a scenario or one of the functions below. It runs under each strategy, and every rank saves what it returns.
"""

import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from lit_rl import PPO, LitRLError, LoRA
from lit_rl.models.policy_copy import PolicyCopy
from tests.scaling.runs import fit, logits, make_data, make_module, make_trainer, samples, tiny
from tests.scaling.scenarios import SCENARIOS

STRATEGIES = ["ddp", "fsdp2"]


def play(name, folder=None, **trainer):
    return fit(*SCENARIOS[name](), **trainer)


def shares_held(folder, **trainer):
    """The share of each network's numbers, and of the optimizer's, that this rank holds after a step."""

    def share(tensors):
        tensors = list(tensors)
        return sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors) / sum(
            map(torch.numel, tensors)
        )

    module = make_module(PPO, critic=tiny(seed=1))
    fit(module, max_steps=1, **trainer)
    networks = module.networks
    with networks.reference.scorer(module.device, None) as reference:
        held = {"policy": networks.policy, "critic": networks.critic, "reference": reference}
    shares = {name: share(network.parameters()) for name, network in held.items()}
    return shares | {"optimizer": share(state["exp_avg"] for state in module.trainer.optimizers[0].state.values())}


def saved(folder, **trainer):
    """Writes a model with tied embeddings, and an adapter both merged and alone."""
    module = make_module(policy=tiny("gpt2"), lr=1e-2)
    fit(module, max_steps=1, **trainer)
    module.save_pretrained(folder / "whole")
    module = make_module(lora=LoRA(rank=3), lr=1e-2)
    fit(module, max_steps=1, **trainer)
    module.save_pretrained(folder / "merged")
    module.save_pretrained(folder / "adapter", adapter=True)
    return logits(module.networks.blueprint.snapshot())


def evaluated(folder, **settings):
    """Validation and prediction after a fit, in inference mode, which Lightning uses on NCCL but not on gloo."""
    module, data, trainer = make_module(), make_data(validate=True, val_batch_size=2), make_trainer(**settings)
    trainer.fit(module, data)
    with torch.inference_mode():
        for dtype in (None, torch.bfloat16):
            PolicyCopy(module.networks.blueprint, module.networks.backend, dtype, True, 1e6).refresh()
    (metrics,) = trainer.validate(module, data, verbose=False)
    return metrics, [samples(batch) for batch in trainer.predict(module, data)]


def mixed(folder, **trainer):
    modules = [
        make_module(PPO, tiny("gpt2"), critic=tiny("gpt2", seed=1), epochs=2),
        make_module(lora=LoRA(rank=3, base_dtype="bfloat16"), activation_checkpointing=True, epochs=2, lr=1e-2),
        make_module(policy=tiny("t5"), epochs=2),
    ]
    return [fit(module, max_steps=2, precision="bf16-mixed", **trainer) for module in modules]


def refusals(folder, **trainer):
    """What every rank is told when only one rank's reward fails, and when their seeds differ."""
    messages = []
    for settings in [
        {"rewards": lambda completions: [1 / (1 - dist.get_rank())] * len(completions)},
        {"seed": dist.get_rank()},
    ]:
        with pytest.raises(LitRLError) as caught:
            fit(make_module(**settings), **trainer)
        messages.append(str(caught.value))
    return messages


JOBS = {job.__name__: job for job in (shares_held, saved, evaluated, mixed, refusals)}
JOBS |= {name: partial(play, name) for name in SCENARIOS}


class Pair:
    """Starts the processes, and reads their results. A hang ends at the time-out and fails the jobs that are left."""

    def __init__(self, folder, jobs, timeout):
        self.folder = folder
        command = [sys.executable, "-m", "tests.scaling.pair", str(folder), *jobs]
        with (folder / "log.txt").open("w") as log:
            process = subprocess.Popen(
                command, cwd=Path(__file__).parents[2], stdout=log, stderr=log, start_new_session=True
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def results(self, job, strategy):
        """One for each rank."""
        files = [self.folder / job / strategy / f"{rank}.pt" for rank in range(2)]
        assert all(map(Path.exists, files)), f"{job} did not finish.\n{(self.folder / 'log.txt').read_text()[-3000:]}"
        results = [torch.load(file, weights_only=False) for file in files]
        for result in results:
            if isinstance(result, str):
                pytest.fail(result, pytrace=False)
        return results


def work(rank, root, jobs):
    os.environ["LOCAL_RANK"] = str(rank)  # so that Lightning starts no processes of its own
    store = dist.FileStore(str(root / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    for job in jobs:
        for strategy in STRATEGIES:
            folder = root / job / strategy
            folder.mkdir(parents=True, exist_ok=True)
            try:
                result = JOBS[job](folder, strategy=strategy, devices=2, default_root_dir=folder)
            except Exception:
                result = traceback.format_exc()
            torch.save(result, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    import peft  # noqa: F401  # once, before the fork

    torch.multiprocessing.start_processes(work, (Path(sys.argv[1]), sys.argv[2:]), nprocs=2, start_method="fork")
