"""The one way to fit a tiny model: a module, its data and a Trainer, with a record of what they did.

`make_module` has a KL term and a temperature, so that `fit` passes through most of a step. `simple_module` has neither,
and `trace` takes one step on `ROWS` in their order, so that a test can work out the expected numbers itself.
"""

from copy import deepcopy

import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.tensor import DTensor

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.envs import StepResult
from tests.support.naive import gradients
from tests.support.tiny import FEW_CHARACTERS, make_model, make_tokenizer

TOKENIZER = make_tokenizer(FEW_CHARACTERS)
PROMPTS = ["ab", "cde f", "g", "hah bed", "fad"]
ROWS = [{"prompt": prompt} for prompt in ("ab", "cde fgh a", "f", "gh a")]
SAVING = {"enable_checkpointing": True, "default_root_dir": "."}
LAST = "checkpoints/last.ckpt"


def tiny(family="llama", **overrides):
    return make_model(family, TOKENIZER, **overrides)


def early_letters(completions):
    return [sum(letter in "abc" for letter in text) - 0.1 * len(text) for text in completions]


def letters(completions):
    return [(2 * text.count("a") + text.count("c") - text.count("d")) / 4 for text in completions]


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


def simple_module(algorithm=GRPO, family="llama", **settings):
    defaults = {"rewards": letters, "group_size": 3, "sampling": Sampling(max_new_tokens=6), "lr": 1e-2, "seed": 0}
    return algorithm(tiny(family), tokenizer=TOKENIZER, **defaults | settings)


def make_data(prompts=PROMPTS, validate=False, **settings):
    rows = [{"prompt": prompt} for prompt in prompts]
    return RLDataModule(**{"train": rows, "val": rows if validate else None, "batch_size": 3} | settings)


def make_trainer(*callbacks, strategy="auto", **settings):
    settings["strategy"] = ModelParallelStrategy() if strategy == "fsdp2" else strategy
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet |= {"enable_model_summary": False, "num_sanity_val_steps": 0, "check_val_every_n_epoch": None}
    return Trainer(callbacks=list(callbacks), **quiet | {"accelerator": "cpu", "devices": 1, "max_steps": 3} | settings)


class Run(Callback):
    """Records what a run did. Pickling keeps all but the Trainer, the module and the rollouts.

    Attributes:
        samples: Each step's prompts, with the tokens that followed them.
        metrics: Each step's metrics that repeat from run to run. `timings` has those under time/ and perf/.
        gradients: Each update's gradients by name, after clipping.
        validated: The samples of all validations, whose metrics are in `evaluations`.
    """

    def __init__(self):
        self.rollouts, self.samples, self.metrics, self.timings, self.kl_coefs = [], [], [], [], []
        self.gradients, self.validated, self.evaluations = [], [], []

    def __getstate__(self):
        left_out = "trainer", "module", "rollouts", "log", "log_dict"  # Lightning adds the module's last two
        return {name: value for name, value in vars(self).items() if name not in left_out}

    @property
    def episodes(self):
        return [episode for rollout in self.rollouts for episode in rollout.episodes]

    @property
    def tokens(self):
        return [episode.prompt_ids + episode.context_ids for episode in self.episodes]

    def logged(self, name):
        return [metrics[f"train/{name}"] for metrics in self.metrics]

    def on_train_start(self, trainer, module):
        def keep_gradients(*_):
            found = {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
            self.gradients.append({name: on_host(gradient) for name, gradient in found.items()})

        self.trainer, self.module = trainer, module
        trainer.optimizers[0].register_step_post_hook(keep_gradients)

    def on_train_batch_end(self, trainer, module, outputs, *_):
        timings = {name: value for name, value in outputs["metrics"].items() if name.startswith(("time/", "perf/"))}
        self.rollouts.append(outputs["rollout"])
        self.samples.append(samples(outputs["rollout"].episodes))
        self.metrics.append({name: value for name, value in outputs["metrics"].items() if name not in timings})
        self.timings.append(timings)
        self.kl_coefs.append(module.kl_coef)

    def on_validation_batch_end(self, trainer, module, outputs, *_):
        self.validated += samples(outputs["rollout"].episodes)

    def on_validation_end(self, trainer, module):
        logged = {name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("val/")}
        self.evaluations.append(logged)


class Trace(Run):
    """Also records the weights, which takes whole networks in one process.

    Attributes:
        nudge: The size of the noise that moves the policy off its reference and the values off 0, as in mid-run.
        start: A copy of the policy, the critic and the value head as training began.
        weights: All weights in one vector, as training began and after each step.
        raw_gradients: Each update's gradients in one vector, before clipping.
    """

    def __init__(self, nudge=0.0):
        super().__init__()
        self.nudge = nudge
        self.weights, self.raw_gradients = [], []

    def on_train_start(self, trainer, module):
        super().on_train_start(trainer, module)
        rng = torch.Generator().manual_seed(0)
        for weight in module.parameters():
            if self.nudge and weight.requires_grad:
                weight.data += self.nudge * torch.randn(weight.shape, generator=rng)
        networks = module.networks
        self.start = deepcopy((networks.policy.model, networks.critic and networks.critic.model, networks.value_head))
        self.weights.append(weights_of(module))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.raw_gradients.append(gradients(module))

    def on_train_batch_end(self, trainer, module, *args):
        super().on_train_batch_end(trainer, module, *args)
        self.weights.append(weights_of(module))


def fit(module, data=None, *callbacks, run=None, ckpt_path=None, **settings):
    """Fit with these callbacks and settings of the Trainer, and return the record."""
    run = run or Run()
    make_trainer(*callbacks, run, **settings).fit(module, data or make_data(), ckpt_path=ckpt_path)
    return run


def trace(module, data=None, *callbacks, nudge=0.0, max_steps=1, **settings):
    data = data or RLDataModule(train=ROWS, batch_size=4, shuffle=False)
    return fit(module, data, *callbacks, run=Trace(nudge), max_steps=max_steps, **settings)


def validate(module, data=None, ckpt_path=None, **settings):
    (metrics,) = make_trainer(**settings).validate(module, data or make_data(validate=True), ckpt_path, verbose=False)
    return metrics


def samples(episodes):
    return [(episode.sample.prompt, episode.context_ids) for episode in episodes]


def on_host(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def weights_of(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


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
