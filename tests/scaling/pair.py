"""Two gloo processes that run many jobs in turn: `python -m tests.scaling.pair FOLDER JOB...`.

A job is a scenario or one of the functions below. It runs under each strategy, and every rank saves what it returns.
"""

import os
import subprocess
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from lit_rl import PPO, EpisodeLimits, LitRLError, LoRA, Sampling
from lit_rl.backends.portable import Portable
from lit_rl.checkpoints import find_last_checkpoint, tensors
from lit_rl.errors import RolloutAbandoned
from lit_rl.losses import Distillation
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.ranks import Ranks
from lit_rl.samplers import VLLM, VLLMServer
from tests.released import runs as released
from tests.scaling.scenarios import SCENARIOS
from tests.support import families, pairs, vision
from tests.support.backends import use_backend
from tests.support.engines import ON_ENGINES, SMALL, save_policy
from tests.support.parts import Between
from tests.support.processes import started
from tests.support.runs import (
    TOKENIZER,
    Echo,
    early_letters,
    fit,
    logits,
    make_data,
    make_module,
    make_trainer,
    samples,
    tiny,
)
from tests.support.stand_in import StandIn
from tests.support.tiny import as_reward_model, save_model

STRATEGIES = ["ddp", "fsdp2"]
TIMEOUT = timedelta(seconds=60)


def play(name, folder=None, **trainer):
    return fit(*SCENARIOS[name](), **trainer)


def shares_held(folder, **trainer):
    """The share of each network's numbers, and of the optimizer's, that this rank holds after a step."""

    def share(tensors):
        tensors = list(tensors)
        return sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors) / sum(
            map(torch.numel, tensors)
        )

    module = make_module(PPO, critic=tiny(seed=1), losses=[Distillation(tiny(seed=2))])
    fit(module, max_steps=1, **trainer)
    networks = module.networks
    with networks.reference.scorer(module.device, None) as reference:
        held = {"policy": networks.policy, "critic": networks.critic, "reference": reference}
    held["teacher"] = networks.frozen["teacher"].copy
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


def by_name(folder, **trainer):
    """Runs that load by name and resume, how often this rank read weights, and the share it read of a checkpoint."""
    ranks, reads, shares = Ranks.of_process(), [], []
    name = ranks.gather(save_model(folder / f"base{ranks.rank}", "llama", TOKENIZER, tie_word_embeddings=True))[0]

    def read_rows(saved, rows, usual=tensors.read_rows):
        shares.append(len(own := usual(saved, rows)) / saved.shape[0])
        return own

    def from_pretrained(*args, usual=AutoModelForCausalLM.from_pretrained, **kwargs):
        reads.append(args)
        return usual(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "read_rows", read_rows)
        patch.setattr(AutoModelForCausalLM, "from_pretrained", from_pretrained)
        records = []
        for lora in (None, LoRA(rank=4)):
            module = make_module(policy=name, lora=lora, losses=[Between(name)])
            records.append(fit(module, max_steps=1, **trainer))
            module.trainer.save_checkpoint(folder / "run.ckpt")
            records.append(
                fit(make_module(policy=name, lora=lora), max_steps=2, ckpt_path=folder / "run.ckpt", **trainer)
            )
    return records, len(reads), max(shares, default=1)


def critic_by_name(folder, **trainer):
    """Runs whose critic is a reward model that only the first rank may have read, and which resume."""
    ranks, records = Ranks.of_process(), []
    as_reward_model(tiny()).save_pretrained(own := folder / f"reward{ranks.rank}")
    name = ranks.gather(own)[0]
    for lora in (None, LoRA(rank=2)):
        for steps, checkpoint in [(1, None), (2, folder / "run.ckpt")]:
            module = make_module(PPO, critic=name, lora=lora)
            records.append(fit(module, max_steps=steps, ckpt_path=checkpoint, **trainer))
            module.trainer.save_checkpoint(folder / "run.ckpt")
    return records


def with_tower(folder, **trainer):
    """Runs by name that resume, the last of which is exported both ways."""
    ranks, records = Ranks.of_process(), []
    name = ranks.gather(families.save_model(folder / f"base{ranks.rank}", "Gemma 3", TOKENIZER))[0]
    for kind, lora in {"whole": None, "lora": LoRA(rank=2)}.items():
        for steps, checkpoint in [(1, None), (2, folder / f"{kind}.ckpt")]:
            module = make_module(
                policy=name, lora=lora, reference=lora and families.make_model("Gemma 3", TOKENIZER, 1)
            )
            records.append(fit(module, max_steps=steps, ckpt_path=checkpoint, **trainer))
            module.trainer.save_checkpoint(folder / f"{kind}{'-resumed' * bool(checkpoint)}.ckpt")
        module.save_pretrained(folder / kind)
    return records


def with_pictures(folder, **trainer):
    """Runs by name that resume. In the first step only the second rank samples a picture, and in the next nobody."""
    ranks, records = Ranks.of_process(), []
    name = ranks.gather(vision.saved("Gemma 3", folder / f"base{ranks.rank}"))[0]
    rows = [vision.TEXT, vision.question(0), vision.TEXT, vision.TEXT, vision.question(1), vision.TEXT]
    for settings in [{"critic": name}, {"lora": LoRA(rank=2), "environment": vision.Shows}]:
        for steps, checkpoint in [(2, None), (3, folder / "run.ckpt")]:
            module = vision.seeing_module(PPO, "Gemma 3", name, **settings)
            data = vision.data(rows, batch_size=2, val=rows[:2])
            records.append(fit(module, data, max_steps=steps, ckpt_path=checkpoint, val_check_interval=3, **trainer))
            module.trainer.save_checkpoint(folder / "run.ckpt")
    return records


def reward_model_saved(folder, **trainer):
    """Reward models by name that resume and are saved, and what they made of the validation pairs."""
    ranks, scores = Ranks.of_process(), {}
    name = ranks.gather(save_model(folder / f"base{ranks.rank}", "llama", TOKENIZER))[0]
    for kind, lora in {"whole": None, "lora": LoRA(rank=2)}.items():
        for steps, checkpoint in [(1, None), (2, folder / f"{kind}-1.ckpt")]:
            module, data = pairs.reward_model(name, lora=lora), pairs.pairs(val=pairs.TEXTS)
            limits = {"max_steps": steps, "val_check_interval": 1, "ckpt_path": checkpoint}
            scores[kind] = fit(module, data, run=pairs.Scored(), **limits, **trainer).scores
            module.trainer.save_checkpoint(folder / f"{kind}-{steps}.ckpt")
        module.save_pretrained(folder / kind)
    return scores


def in_4_bits(folder, **trainer):
    ranks = Ranks.of_process()
    name = ranks.gather(save_model(folder / f"base{ranks.rank}", "llama", TOKENIZER))[0]
    try:
        return [fit(make_module(policy=name, lora=LoRA(rank=2, base_dtype="nf4"), lr=1e-2), max_steps=2, **trainer)]
    except LitRLError as refusal:
        return [str(refusal)]


def late_rank(folder, **trainer):
    """One rank's reward takes longer than a collective on the devices may."""

    def slowly(completions):
        time.sleep(3 * dist.get_rank())
        return early_letters(completions)

    module = make_module(rewards={"early_letters": slowly})
    module.on_train_start = lambda: dist.barrier() or dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    try:
        return fit(module, max_steps=1, **trainer)
    finally:
        dist.distributed_c10d._set_pg_timeout(TIMEOUT)


def unequal_cards(folder, **trainer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Portable, "memory", lambda _: [80e9, 1e9][dist.get_rank()])
        module, caches = make_module(), []
        module.on_train_start = lambda: caches.append(module._run.sampled_policy.cache_bytes)
        fit(module, max_steps=1, **trainer)
    return module.networks.backend.micro_batch_tokens, *caches


def served(folder, **trainer):
    """Runs on rank 0's server, of which one samples ahead, and one in which it fails. None may copy the policy."""
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).delattr(PolicyCopy, "refresh")
        server = None if dist.get_rank() else stack.enter_context(StandIn(save_policy(folder / "policy")))
        name, url = Ranks.of_process().gather(server and (server.name, server.url))[0]
        records = [fit(*run(name, VLLMServer(url)), max_steps=2, val_check_interval=2, **trainer) for run in ON_ENGINES]
        if server:
            server.fault = lambda path, body: path == "/collective_rpc" and len(server.bodies(path)) > 1 and (400, {})
            server.calls.clear()
        with pytest.raises(LitRLError, match="refused /collective_rpc"):
            fit(
                make_module(policy=name, sampler=VLLMServer(url), max_staleness=1), enable_checkpointing=True, **trainer
            )
        return records, find_last_checkpoint(folder).resolve().stem


def ahead_locally(folder, lr=0.0, by=2, **trainer):
    """Runs with 3 prompts a step, with spares under `max_open`, and with a rank that gets no prompt."""
    closing = {"environment": Echo, "limits": EpisodeLimits(max_open=3), "spare_prompts": 1}
    records = []
    for batch_size, settings in [(3, {}), (3, closing), (1, {})]:
        module = make_module(max_staleness=by, lr=lr, group_size=2, sampling=Sampling(20), kl_coef=0, **settings)
        data = make_data(batch_size=batch_size, validate=True)
        records.append(fit(module, data, max_steps=4, val_check_interval=3, **trainer))
    return records


def ahead_while_learning(folder, **trainer):
    return ahead_locally(folder, lr=0.02, **trainer)


def signal_before_validation(folder, **trainer):
    """Rank 0 gets a signal while validation finishes its rollout ahead. Rank 1 holds no prompt, and hears of none."""
    alive = set()

    class Counted(Echo):
        def __init__(self):
            alive.add(self)

        def close(self):
            alive.remove(self)

    def poll():
        if module.trainer.validating and not dist.get_rank():
            raise RolloutAbandoned

    module = make_module(max_staleness=1, environment=Counted, limits=EpisodeLimits(max_open=1))
    module.poll.append(poll)
    with pytest.raises(RolloutAbandoned) as caught:
        fit(module, make_data(batch_size=1, validate=True), val_check_interval=1, enable_checkpointing=True, **trainer)
    return [entry.name for entry in caught.traceback], find_last_checkpoint(folder).resolve().stem, len(alive)


def colocated(folder, **trainer):
    name = Ranks.of_process().gather(None if dist.get_rank() else save_policy(folder / "policy"))[0]
    return [fit(*run(name, VLLM(SMALL)), max_steps=2, val_check_interval=2, **trainer) for run in ON_ENGINES[:2]]


def on_cuda_code(folder, **trainer):
    with pytest.MonkeyPatch.context() as patch:
        use_backend(patch, "cuda")
        module = make_module(PPO, tiny(tie_word_embeddings=True), activation_checkpointing=True, micro_batch_tokens=32)
        return fit(module, max_steps=2, **trainer), set(module.networks.backend.off)


def as_released(folder, strategy, devices, **_):
    """What the first release's runs log, by the name of their record."""
    trainer = {"strategy": strategy, "devices": devices}
    runs = [released.grpo, released.ppo] if strategy == "ddp" else []  # the scenarios hold FSDP2 to the same values
    logs = {f"{run.__name__}-on-two": released.play(run, folder / run.__name__, **trainer) for run in runs}
    return logs | {"sharded-resumed": released.resume(released.sharded, folder / "sharded", **trainer)}


JOBS = [shares_held, saved, evaluated, mixed, refusals, by_name, late_rank, unequal_cards, on_cuda_code, as_released]
JOBS += [with_tower, in_4_bits, served, colocated, ahead_locally, ahead_while_learning, signal_before_validation]
JOBS += [with_pictures, critic_by_name, reward_model_saved]
JOBS = {job.__name__: job for job in JOBS}
JOBS |= {name: partial(play, name) for name in SCENARIOS}


class Pair:
    """Starts the processes, and reads their results. A hang ends at the time-out and fails the jobs that are left."""

    def __init__(self, folder, jobs, timeout):
        self.folder = folder
        pair = started("-m", "tests.scaling.pair", folder, *jobs, log=folder / "log.txt")
        with pair as process, suppress(subprocess.TimeoutExpired):
            process.wait(timeout)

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
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=TIMEOUT)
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
