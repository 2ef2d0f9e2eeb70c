"""Short runs of tiny models that record all that a device count or a memory setting must not change."""

from dataclasses import dataclass, field

import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor import DTensor

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.envs import StepResult
from tests.support.tiny import FEW_CHARACTERS, make_model, make_tokenizer

TOKENIZER = make_tokenizer(FEW_CHARACTERS)
PROMPTS = ["ab", "cde f", "g", "hah bed", "fad"]


def tiny(family="llama", **overrides):
    return make_model(family, TOKENIZER, **overrides)


def early_letters(completions):
    return [sum(letter in "abc" for letter in text) - 0.1 * len(text) for text in completions]


class Echo:
    """Repeats each turn back, for a number of turns that depends on the row."""

    def reset(self, row, seed):
        self.turns_left = 1 + len(row["prompt"]) % 3

    def step(self, text):
        self.turns_left -= 1
        return StepResult(f" {text[:2]} ", early_letters([text])[0], done=not self.turns_left)


def make_module(algorithm=GRPO, policy=None, **settings):
    defaults = {"rewards": early_letters, "sampling": Sampling(max_new_tokens=5, temperature=0.9), "lr": 1e-3}
    defaults |= {"tokenizer": TOKENIZER, "group_size": 4, "kl_coef": 0.1, "seed": 0}
    return algorithm(tiny() if policy is None else policy, **defaults | settings)


def make_data(prompts=PROMPTS, validate=False, **settings):
    rows = [{"prompt": prompt} for prompt in prompts]
    return RLDataModule(**{"train": rows, "val": rows if validate else None, "batch_size": 3} | settings)


def make_trainer(*callbacks, strategy="auto", **settings):
    settings["strategy"] = ModelParallelStrategy() if strategy == "fsdp2" else strategy
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False, "num_sanity_val_steps": 0, "check_val_every_n_epoch": None}
    return Trainer(callbacks=list(callbacks), **quiet | {"accelerator": "cpu", "devices": 1, "max_steps": 3} | settings)


@dataclass
class Record:
    """`samples`, `metrics` and `kl_coefs` have an entry a rollout, and `gradients` one an update, after clipping."""

    samples: list = field(default_factory=list)
    metrics: list = field(default_factory=list)
    kl_coefs: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    validated: list = field(default_factory=list)
    evaluations: list = field(default_factory=list)


class Recorder(Callback):
    def __init__(self):
        self.record = Record()

    def on_train_start(self, trainer, module):
        def keep_gradients(*_):
            gradients = {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
            self.record.gradients.append({name: on_host(gradient) for name, gradient in gradients.items()})

        trainer.optimizers[0].register_step_post_hook(keep_gradients)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.record.samples.append(samples(outputs["rollout"].episodes))
        self.record.metrics.append(
            {k: v for k, v in outputs["metrics"].items() if not k.startswith(("time/", "perf/"))}
        )
        self.record.kl_coefs.append(module.kl_coef)

    def on_validation_batch_end(self, trainer, module, outputs, *_):
        self.record.validated += samples(outputs["rollout"].episodes)

    def on_validation_end(self, trainer, module):
        logged = {name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("val/")}
        self.record.evaluations.append(logged)


def samples(episodes):
    return [(episode.sample.prompt, episode.context_ids) for episode in episodes]


def on_host(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def fit(module, data=None, *callbacks, ckpt_path=None, **settings):
    recorder = Recorder()
    make_trainer(*callbacks, recorder, **settings).fit(module, data or make_data(), ckpt_path=ckpt_path)
    return recorder.record


def assert_same(found, expected, tolerance=1e-4):
    assert found.samples == expected.samples
    assert found.validated == expected.validated
    for name in ("metrics", "kl_coefs", "evaluations"):
        close = {"rtol": tolerance, "atol": tolerance / 10, "equal_nan": True}
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), **close)
    for ours, theirs in zip(found.gradients, expected.gradients, strict=True):
        largest = max((gradient.abs().max().item() for gradient in theirs.values()), default=0)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * largest)


def logits(model):
    ids = torch.tensor([[5, 9, 6, 11, 7]], device=model.device)
    with torch.no_grad():
        inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        return model(input_ids=ids, **inputs).logits.float().cpu()
