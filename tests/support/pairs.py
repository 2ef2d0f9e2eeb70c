"""Preference pairs, and the two modules that train on them."""

from lit_rl import GRPO, RewardModel, RLDataModule
from lit_rl.losses import DPO
from lit_rl.rewards import Classifier
from tests.support.runs import TOKENIZER, Run, tiny


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


TEXTS = [
    {"prompt": "ab", "chosen": " cab a", "rejected": " d"},
    {"prompt": "cde fgh a", "chosen": " a", "rejected": " hhg fed"},
    {"prompt": "f", "chosen": " bad", "rejected": " bag"},
    {"prompt": "gh a", "chosen": " c<pad>a<eos>b", "rejected": " e<pad>"},
    {"prompt": "hh", "chosen": " abc<eos>", "rejected": ""},
]
CHATS = [
    {"prompt": [user(row["prompt"])], "chosen": [assistant(row["chosen"])], "rejected": [assistant(row["rejected"])]}
    for row in TEXTS[:3]
]
CHATS += [
    {
        "prompt": [user("a"), assistant("b"), user("c")],
        "chosen": [assistant("d"), user("e"), assistant("f")],
        "rejected": [assistant("gg")],
    }
]


def with_margins(rows):
    return [row | {"margin": 0.3 * place} for place, row in enumerate(rows)]


def pairs(rows=TEXTS, **settings):
    return RLDataModule(**{"train": rows, "batch_size": len(rows), "shuffle": False} | settings)


def reward_model(model=None, **settings):
    return RewardModel(tiny() if model is None else model, **{"tokenizer": TOKENIZER, "lr": 1e-2, "seed": 0} | settings)


def dpo(model=None, **settings):
    defaults = {"tokenizer": TOKENIZER, "lr": 1e-2, "seed": 0, "losses": [DPO(beta=0.3)]}
    return GRPO(tiny() if model is None else model, **defaults | settings)


class Scored(Run):
    """Keeps what the model made of each validated side."""

    def on_validation_batch_end(self, trainer, module, outputs, *_):
        self.scores = [episode.score for episode in outputs["rollout"].episodes]


def classified(folder, rows):
    sides = [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    return Classifier(str(folder))(*zip(*sides, strict=True))
