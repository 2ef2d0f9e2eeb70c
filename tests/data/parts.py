"""A module that only reads its batches, and rows for it to read."""

import lightning as L
import torch

from lit_rl import RLDataModule
from lit_rl.data.needs import DataNeeds
from tests.support.runs import make_trainer
from tests.support.tiny import make_tokenizer

TOKENIZER = make_tokenizer()


def alone(train=None, **options):
    data = RLDataModule(train, **{"tokenizer": TOKENIZER, "shuffle": False, "batch_size": 1} | options)
    data.setup()
    return data


def ids(batches):
    return [sample.id for batch in batches for sample in batch.samples]


class Reader(L.LightningModule):
    """Takes one step a batch as GRPO and PPO do, and notes the rows that it trained on."""

    def __init__(self, seed=0, has_environment=False, max_prompt_tokens=None, abandon=()):
        super().__init__()
        self.automatic_optimization = False
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.seed, self.data_state = seed, None
        self.needs = DataNeeds(TOKENIZER, max_prompt_tokens, has_environment=has_environment)
        self.abandon, self.trained, self.validated = list(abandon), [], []

    def data_needs(self):
        return self.needs

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def training_step(self, batch):
        if self.global_step in self.abandon:
            self.abandon.remove(self.global_step)
            return
        self.trained.append(batch)
        self.optimizers().step()

    def validation_step(self, batch):
        self.validated.append(batch)


def fit(module, data, steps, ckpt_path=None, callbacks=()):
    trainer = make_trainer(*callbacks, max_steps=steps, enable_checkpointing=bool(callbacks), check_val_every_n_epoch=1)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer


def sharegpt(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]
