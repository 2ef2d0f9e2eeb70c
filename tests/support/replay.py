"""A module that replays step reports made in advance, so that callbacks meet chosen numbers under a real Trainer."""

from dataclasses import replace

import lightning as L
import torch

from lit_rl.types import Episode, Rollout, Sample, Step
from tests.support.runs import make_trainer
from tests.support.tiny import make_tokenizer

TOKENIZER = make_tokenizer()


def make_step(text, place=0, **fields):
    ids = tuple(TOKENIZER.encode(text))
    entropies = tuple(0.5 * (column + 1) for column in range(len(ids)))
    defaults = {"action_ids": ids, "logprobs": (-1.0,) * len(ids), "entropies": entropies}
    return Step(system_index=place, turn_index=place, action=text, **(defaults | fields))


def make_episode(text="ab", score=0.0, group=0, prompt="Go", **fields):
    defaults = {"sample": Sample(group, prompt), "steps": (make_step(text),), "rewards": {"correct": score}}
    return Episode(group=group, prompt=prompt, prompt_ids=(5,), score=score, **(defaults | fields))


def make_report(episodes, metrics=None, **rollout_fields):
    return {"rollout": replace(Rollout.from_episodes(episodes), **rollout_fields), "metrics": metrics or {}}


class Replay(L.LightningModule):
    def __init__(self, reports):
        super().__init__()
        self.automatic_optimization = False
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.reports = reports
        self.tokenizer = TOKENIZER

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)

    def training_step(self, batch):
        report = self.reports[self.global_step]
        self.optimizers().step()
        self.log_dict({**report["metrics"], "step": float(self.global_step)}, batch_size=1)
        return report

    def validation_step(self, batch):
        return self.reports[0]


def replay(reports, *callbacks, ckpt_path=None, **settings):
    trainer = make_trainer(
        *callbacks,
        max_steps=len(reports),
        **{"log_every_n_steps": 1, "limit_val_batches": 0, "num_sanity_val_steps": 2} | settings,
    )
    trainer.fit(Replay(reports), range(1000), range(2), ckpt_path=ckpt_path)
    return trainer
