"""Real Trainer runs on tiny models, watched from outside."""

from copy import deepcopy

import torch
from lightning import Callback, Trainer

from lit_rl import GRPO, RLDataModule, Sampling
from tests.support.naive import gradients
from tests.support.sampling import TOKENIZER
from tests.support.tiny import make_model

ROWS = [{"prompt": prompt} for prompt in ("ab", "cde fgh a", "f", "gh a")]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def letters(completions):
    return [(2 * text.count("a") + text.count("c") - text.count("d")) / 4 for text in completions]


def make_module(algorithm=GRPO, family="llama", **settings):
    defaults = {"rewards": letters, "group_size": 3, "sampling": Sampling(max_new_tokens=6), "lr": 1e-2, "seed": 0}
    return algorithm(make_model(family, TOKENIZER), tokenizer=TOKENIZER, **defaults | settings)


def make_trainer(steps=1, callbacks=(), **options):
    return Trainer(max_steps=steps, callbacks=list(callbacks), **QUIET | {"accelerator": "cpu"} | options)


def weights_of(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


class Run(Callback):
    """What a run did.

    Attributes:
        start: A copy of the policy, the critic and the value head as training began.
        weights: All weights as training began, and after each step.
        gradients: Each update's, before clipping.
    """

    def __init__(self, nudge=0.0):
        self.nudge, self.rollouts, self.metrics, self.gradients = nudge, [], [], []

    def on_train_start(self, trainer, module):
        # A nudge moves the policy off its reference and the values off 0, as in the middle of a run.
        rng, networks = torch.Generator().manual_seed(0), module.networks
        for weight in module.parameters() if self.nudge else ():
            weight.data += self.nudge * torch.randn(weight.shape, generator=rng)
        self.trainer, self.module, self.weights = trainer, module, [weights_of(module)]
        self.start = deepcopy((networks.policy.model, networks.critic and networks.critic.model, networks.value_head))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients.append(gradients(module))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.rollouts.append(outputs["rollout"])
        self.metrics.append(outputs["metrics"])
        self.weights.append(weights_of(module))

    raw_gradients = property(lambda self: self.gradients)

    def logged(self, name):
        return [metrics.get(f"train/{name}") for metrics in self.metrics]

    @property
    def episodes(self):
        return [episode for rollout in self.rollouts for episode in rollout.episodes]

    @property
    def tokens(self):
        return [episode.prompt_ids + episode.context_ids for episode in self.episodes]


def fit(module, steps=1, callbacks=(), data=None, nudge=0.0, ckpt_path=None, **options):
    run = Run(nudge)
    data = data or RLDataModule(train=ROWS, batch_size=4, shuffle=False)
    make_trainer(steps, [run, *callbacks], **options).fit(module, data, ckpt_path=ckpt_path)
    return run
