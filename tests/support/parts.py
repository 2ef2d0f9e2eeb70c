"""Small parts that a user might write, which runs on one process and on two share."""

import pytest
from lightning.pytorch.loggers import Logger
from torchmetrics import SumMetric

from lit_rl import RLDataModule
from lit_rl.callbacks import AdaptiveKLController
from lit_rl.data import DataSource
from lit_rl.losses import LossTerm
from tests.support.runs import PROMPTS, early_letters, make_data, make_module

SUMS = [{"question": text, "answer": place} for place, text in enumerate(["a", "ab", "abc"])]
WORDS = ["d", "de", "def", "defg", "defgh"]


def by_answer(completion_ids, answer, sources):
    assert set(sources) == {"sums"}
    return [number + sum(ids) / 100 for ids, number in zip(completion_ids, answer, strict=True)]


def mixture(weight=2, **settings):
    sums = DataSource(
        SUMS, weight=weight, prompt_template="h {question}", rewards={"own": by_answer}, reward_weights=[3]
    )
    return RLDataModule(**{"train": {"sums": sums, "words": WORDS}, "batch_size": 3} | settings)


class History(Logger):
    name = version = "history"

    def __init__(self):
        super().__init__()
        self.points, self.settings = {}, {}

    def log_metrics(self, metrics, step):
        for name, value in metrics.items():
            self.points.setdefault(name, []).append((step, pytest.approx(value)))

    def log_hyperparams(self, params):
        self.settings |= params


class Between(LossTerm):
    """Uses all that a term can ask for."""

    needs = "entropy", "reference"

    def __init__(self, teacher, weight=0.5):
        self.models, self.weight = {"teacher": teacher}, weight

    def __call__(self, batch):
        gap = batch.logprobs - batch.frozen("teacher")
        return gap**2 + batch.entropy * batch.frozen("reference"), {"gap": gap}


class Tokens(SumMetric):
    def update(self, mask):
        super().update(mask.sum().float())


def controller():
    return AdaptiveKLController(target_kl=0.01, horizon=20)


def recorded():
    def row(prompt, reply):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        return {"messages": turns, "evaluation_result": {"score": early_letters([reply])[0]}}

    rows = [row(prompt, reply) for prompt in PROMPTS for reply in ("abc", "hh", "a dg")]
    return make_module(rewards=None, top_entropy_fraction=0.5), make_data(train=rows)
