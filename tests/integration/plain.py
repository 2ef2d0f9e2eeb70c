"""A LightningModule with nothing of lit_rl in it, on which to try each patch."""

import torch
from lightning import LightningModule

from tests.support.runs import make_trainer


class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.events = torch.nn.Parameter(torch.ones(1)), []

    def training_step(self, batch, batch_idx):
        self.events.append(f"train {self.current_epoch}.{batch_idx}")
        self.log("loss", 1.0)
        return self.weight.sum()

    def validation_step(self, batch, batch_idx):
        self.events.append(f"val {self.current_epoch}")
        self.log("size", float(batch), batch_size=None if self.trainer.state.fn == "validate" else 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def run(*callbacks, ckpt_path=None, prepare=lambda trainer: None, **settings):
    trainer, module = make_trainer(*callbacks, **{"val_check_interval": 2, "log_every_n_steps": 1} | settings), Plain()
    prepare(trainer)
    trainer.fit(module, range(2), range(1), ckpt_path=ckpt_path)
    return trainer, module
