"""The runs behind this folder's data. They use only the public API, so that every version can make them.

Commit d2d37a8 wrote the data, and it must never be made again by a later one. From its checkout, with tests/support/:

    PYTHONPATH=. python path/to/runs.py /tmp/lit-rl    # a neutral folder, as checkpoints name their model's

Then copy `model`, `*.ckpt` and `*.json` here. `run` is the folder that its `lit-rl fit` wrote for `run/config.yaml`,
less the checkpoints and TensorBoard's events.
"""

import json
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import ModelParallelStrategy
from transformers import AutoModelForCausalLM

from lit_rl import GRPO, PPO, EvaluateResult, LoRA, RLDataModule, Sampling, StepOutput
from lit_rl.advantages import GAE
from lit_rl.callbacks import AdaptiveKLController, Checkpoints
from lit_rl.checkpoints import export
from lit_rl.envs import StepResult
from lit_rl.rewards import Reward
from tests.support.tiny import FEW_CHARACTERS, make_tokenizer, save_model

HERE = Path(__file__).parent
ROWS = [{"prompt": prompt} for prompt in ["ab", "cde f", "g", "hah bed", "fad"]]
SAVED_AT = 2


def letters(completions, log_metric):
    for text in completions:
        log_metric("spaces", text.count(" "))
    return [sum(letter in "abc" for letter in text) - 0.1 * len(text) for text in completions]


def picky(completions):
    """Fails on some completions, and rewards a second turn, which not every episode has."""
    if any(text.startswith("d") for text in completions):
        raise ValueError("no d")
    return [EvaluateResult(0.25 * text.count("e"), [StepOutput(1, 0.5)]) for text in completions]


def length(completions):
    return [len(text) for text in completions]


class Echo:
    """Repeats each turn back, for a number of turns that depends on the row, and fails on some."""

    def reset(self, row, seed):
        self.turns_left = 1 + len(row["prompt"]) % 3

    def step(self, text):
        if text.startswith("h"):
            raise ConnectionError("no h")  # which every version leaves unscored
        self.turns_left -= 1
        return StepResult(f" {text[:2]} ", 0.5 * text.count("f"), done=not self.turns_left)


def grpo(**common):
    rewards = {"letters": letters, "picky": Reward(picky, weight=0.5, on_failure="unscored")}
    settings = {"environment": Echo, "val_samples": 4, "val_metrics": {"length": length}, "epochs": 2, "minibatches": 2}
    settings["pass_reward"] = 1.0  # the first release's default, and now what asks for the total's pass@k
    return GRPO(rewards=rewards, entropy_coef=0.01, top_entropy_fraction=0.5, **settings, **common), []


def ppo(**common):
    module = PPO(rewards=letters, epochs=2, lr_schedule="linear", warmup_steps=2, **common)
    return module, [AdaptiveKLController(target_kl=0.01, horizon=20)]


def lora(**common):
    return GRPO(rewards=letters, lora=LoRA(rank=2), **common), []


def sharded(**common):
    return GRPO(rewards=letters, **common), []


class Values(Logger):
    """Each name's steps and values, but for the timings."""

    name, version = "values", 0

    def __init__(self):
        super().__init__()
        self.logged = defaultdict(list)

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            if not name.startswith("time/"):
                self.logged[name].append([step, float(f"{float(value):.7g}")])


def play(run, folder, data=HERE, ckpt_path=None, strategy="auto", devices=1):
    """What four steps log, with a validation after every second one. A run from the start is tested afterwards."""
    sampling = Sampling(max_new_tokens=5, temperature=0.9)
    common = {"sampling": sampling, "group_size": 4, "kl_coef": 0.1, "lr": 5e-3, "seed": 0}
    if run is ppo and ckpt_path is None and hasattr(PPO, "center_values"):  # A resumed run must find these itself.
        common |= {"advantage": GAE(lam=0.95, critic_lam=0.95), "value_head_lr": 1e-3, "center_values": False}
    module, callbacks = run(policy=str(data / "model"), **common)
    trainer = Trainer(
        accelerator="cpu",
        strategy=ModelParallelStrategy() if strategy == "fsdp2" else strategy,
        devices=devices,
        max_steps=4,
        val_check_interval=2,
        check_val_every_n_epoch=None,
        logger=(values := Values()),
        callbacks=[*callbacks, Checkpoints(SAVED_AT)],
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    datamodule = RLDataModule(ROWS, ROWS, ROWS[:2], batch_size=3, val_batch_size=3)
    trainer.fit(module, datamodule, ckpt_path=ckpt_path)
    if ckpt_path is None:
        trainer.test(module, datamodule, verbose=False)
    return dict(values.logged)


def resume(run, folder, data=HERE, **trainer):
    return play(run, folder, data, data / f"{run.__name__}.ckpt", **trainer)


def exported_logits(run, folder, data=HERE):
    export(data / f"{run.__name__}.ckpt", folder, base=data / "model")
    return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[5, 9, 6, 11, 7]])).logits[0, -1].tolist()


def assert_logs(found, record, but=()):
    """Every value in a record was logged, at its step, `but` for names that begin so. There may be other names too."""
    expected = {name: series for name, series in read(record).items() if not name.startswith(but)}
    assert not expected.keys() - found.keys()
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(found.get("train/lr"), expected.get("train/lr"), rtol=1e-4, atol=0)  # it may be tiny


def read(record):
    return json.loads((HERE / f"{record}.json").read_text())


def write(data, record, values):
    lines = [f"{json.dumps(name)}: {json.dumps(series)}" for name, series in sorted(values.items())]
    (data / f"{record}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def keep_checkpoint(run, folder, data):
    saved = folder / "checkpoints" / f"step-{SAVED_AT:06}.ckpt"
    (shutil.copytree if saved.is_dir() else shutil.copyfile)(saved, data / f"{run.__name__}.ckpt")


def make_on_two(rank, data):
    os.environ["LOCAL_RANK"] = str(rank)  # so that Lightning starts no processes of its own
    dist.init_process_group("gloo", store=dist.FileStore(str(data / "store"), 2), rank=rank, world_size=2)
    logs = {run: play(run, data / "two" / run.__name__, data, strategy="ddp", devices=2) for run in (grpo, ppo)}
    play(sharded, data / "sharded", data, strategy="fsdp2", devices=2)
    if rank == 0:
        keep_checkpoint(sharded, data / "sharded", data)
        for run, logged in logs.items():
            write(data, f"{run.__name__}-on-two", logged)
    dist.destroy_process_group()


def make(data):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_model(data / "model", "llama", make_tokenizer(FEW_CHARACTERS), num_hidden_layers=1, **sizes)
    torch.multiprocessing.start_processes(make_on_two, (data,), nprocs=2, start_method="fork")
    for run in (grpo, ppo):
        write(data, run.__name__, play(run, data / run.__name__, data))
    play(lora, data / "lora", data)
    for run in (ppo, lora):
        keep_checkpoint(run, data / run.__name__, data)
    saved = (ppo, lora, sharded)
    for run in saved:
        write(data, f"{run.__name__}-resumed", resume(run, data / "resumed" / run.__name__, data))
    write(data, "logits", {run.__name__: exported_logits(run, data / "exports" / run.__name__, data) for run in saved})


if __name__ == "__main__":
    make(Path(sys.argv[1]))
