"""The contracts of integration/attaching.py with Lightning. A failure says what has changed."""

import torch
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from lit_rl.integration import attaching
from tests.integration.plain import Plain, run
from tests.support.runs import make_trainer


def test_a_modules_trainer():
    trainer, module = run()
    assert (attaching.trainer_of(Plain()), attaching.trainer_of(module)) == (None, trainer), "`_trainer` has moved"


def test_a_compiled_module_is_marked():
    seen = []
    module = torch.compile(Plain(), backend="eager")
    watch = LambdaCallback(setup=lambda _, inner, stage: seen.extend(attaching.undo_compile(inner) for _ in range(2)))
    make_trainer(watch, max_steps=1).fit(module, range(1))
    assert seen == [True, False], "`_compiler_ctx` no longer marks a compiled module"


def test_the_root_folder_can_be_set(tmp_path):
    attaching.set_root_dir(trainer := make_trainer(), tmp_path)
    assert trainer.default_root_dir == str(tmp_path), "`_default_root_dir` has moved"


def test_loaders_can_be_kept_whole():
    def is_split():
        return isinstance(
            trainer._data_connector._prepare_dataloader(DataLoader([0]), False, None).sampler, DistributedSampler
        )

    trainer = make_trainer(strategy="ddp", devices=2)
    assert is_split()
    attaching.keep_loaders_whole(trainer)
    assert not is_split(), "`use_distributed_sampler` is no longer read from `_accelerator_connector`"


def test_the_trainers_own_checkpoint_callback_is_known():
    added, given = (make_trainer(*own, enable_checkpointing=True) for own in ([], [ModelCheckpoint()]))
    found = list(map(attaching.take_stock_checkpoint, (added, given, added)))
    assert found == [added.checkpoint_callback, None, None], "`_pending_litmodels_tip` no longer marks it"


def test_a_module_is_told_of_its_trainer_before_any_hook():
    class Told(attaching.Attachable, Plain):
        def _attach(self, trainer):
            attaching.set_callbacks(trainer, [LambdaCallback(setup=lambda *_, **__: self.events.append("setup"))])

        def configure_callbacks(self):
            self.events.append(f"{len(attaching.callbacks_of(self.trainer))} callback")

    make_trainer(Callback(), Callback(), max_steps=1).fit(module := Told(), range(1))
    assert module.events[:2] == ["1 callback", "setup"], "the Trainer no longer sets `trainer` before its hooks"
