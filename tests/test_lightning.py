"""A contract for each of Lightning's private names that lit_rl uses. A failure says what has changed."""

import ast
import re
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader, DistributedSampler

from lit_rl.integration import internals
from tests.support.parts import History
from tests.support.runs import make_trainer

PACKAGE = Path(internals.__file__).parents[1]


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


def test_no_other_file_uses_a_private_name_of_lightnings():
    theirs = "".join(path.read_text(encoding="utf-8") for path in Path(lightning.__file__).parent.rglob("*.py"))
    private = set(re.findall(r"(?:self\.|def )(_[a-z]\w+)", theirs)) - set(dir(torch.nn.Module()))
    paths = [path for path in PACKAGE.rglob("*.py") if path.name != "internals.py"]
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    own = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {
        n.attr
        for _, n in nodes
        if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"
    }
    used = {(path.name, node.attr) for path, node in nodes if isinstance(node, ast.Attribute)}
    assert not {(file, name) for file, name in used if name in (private - own) | {"fit_loop", "epoch_loop"}}


def test_lightning_is_bounded_at_the_minor_version_that_is_tested():
    major, minor = map(int, lightning.__version__.split(".")[:2])
    assert re.search(rf'"lightning>=[\d.]+,<{major}\.{minor + 1}"', (PACKAGE.parent / "pyproject.toml").read_text())


def test_a_modules_trainer():
    trainer, module = run()
    assert (internals.trainer_of(Plain()), internals.trainer_of(module)) == (None, trainer), "`_trainer` has moved"


def test_a_compiled_module_is_marked():
    seen = []
    module = torch.compile(Plain(), backend="eager")
    watch = LambdaCallback(setup=lambda _, inner, stage: seen.extend(internals.undo_compile(inner) for _ in range(2)))
    make_trainer(watch, max_steps=1).fit(module, range(1))
    assert seen == [True, False], "`_compiler_ctx` no longer marks a compiled module"


def test_strategies_options():
    for static in (True, False):
        assert internals.has_static_graph(make_trainer(strategy=DDPStrategy(static_graph=static))) == static, (
            "`_ddp_kwargs`"
        )
        strategy = ModelParallelStrategy(save_distributed_checkpoint=static)
        assert internals.saves_shards(strategy) == static, "`_save_distributed_checkpoint` has moved"


def test_the_cluster_and_the_launchers_processes():
    trainer = make_trainer(plugins=[cluster := LightningEnvironment()], strategy="ddp", devices=2)
    assert internals.cluster_of(trainer) is cluster, "`_accelerator_connector` no longer has the cluster"
    assert internals.launched_processes(trainer) is trainer.strategy.launcher.procs, "the launcher's `procs` has moved"


def test_the_signal_connector_can_be_replaced():
    class Connector:
        received_sigterm = False
        register_signal_handlers = teardown = staticmethod(lambda: calls.append(1))

    calls = []
    run(prepare=lambda trainer: internals.set_signal_connector(trainer, Connector()))
    assert len(calls) == 2, "the Trainer no longer sets `_signal_connector` up and tears it down"


def test_the_root_folder_can_be_set(tmp_path):
    internals.set_root_dir(trainer := make_trainer(), tmp_path)
    assert trainer.default_root_dir == str(tmp_path), "`_default_root_dir` has moved"


def test_loaders_can_be_kept_whole():
    def is_split():
        return isinstance(
            trainer._data_connector._prepare_dataloader(DataLoader([0]), False, None).sampler, DistributedSampler
        )

    trainer = make_trainer(strategy="ddp", devices=2)
    assert is_split()
    internals.keep_loaders_whole(trainer)
    assert not is_split(), "`use_distributed_sampler` is no longer read from `_accelerator_connector`"


def test_the_trainers_own_checkpoint_callback_is_known():
    added, given = (make_trainer(*own, enable_checkpointing=True) for own in ([], [ModelCheckpoint()]))
    found = list(map(internals.take_stock_checkpoint, (added, given, added)))
    assert found == [added.checkpoint_callback, None, None], "`_pending_litmodels_tip` no longer marks it"


def test_the_step_of_what_is_logged_can_be_set():
    run(
        LambdaCallback(on_train_start=lambda trainer, _: internals.set_log_step(trainer, 7)),
        logger=(logger := History()),
    )
    assert [step for step, _ in logger.points["loss"]] == [7, 8, 9], "loggers no longer get `_batches_that_stepped`"
    assert [step for step, _ in logger.points["size"]] == [8], "a validation no longer comes before the count goes up"


def test_the_batch_size_of_what_is_logged_can_be_set():
    tell = LambdaCallback(
        on_validation_batch_start=lambda trainer, _, batch, *__: internals.set_log_batch_size(trainer, batch)
    )
    (metrics,) = make_trainer(tell).validate(Plain(), range(1, 4), verbose=False)
    assert metrics["size"] == pytest.approx(14 / 6), "`self.log` no longer reads `_results.batch_size`"


def test_weight_averaging_takes_its_function_late():
    def prepare(trainer):
        internals.spare_unchanged_weights(callback)

    run(callback := EMAWeightAveraging(decay=0.9), prepare=prepare)
    trainer = make_trainer(callback)
    assert [type(each) for each in internals.averaged_modules(trainer)] == [Plain], "`_average_model` has moved"
    same = torch.linspace(1, 2, 99).bfloat16()
    assert torch.equal(callback._average_model.avg_fn(same, same, 1), same), "`avg_fn` no longer comes from `_kwargs`"


def test_weight_averagings_swaps_can_be_noted_and_undone():
    def look(trainer, module):
        averaged = module.weight.item()
        internals.swap_back(averaging, module)
        internals.swap_back(averaging, module)
        seen.append((averaged, module.weight.item()))

    seen, averaging = [], EMAWeightAveraging(decay=0.5, update_starting_at_step=0)
    internals.note_swaps(averaging)
    run(averaging, LambdaCallback(on_validation_epoch_start=look), max_steps=2)
    assert seen == [pytest.approx((0.85, 0.8))], "validation no longer goes through `_swap_models`"


def test_a_finder_can_choose_a_fits_checkpoint():
    run()[0].save_checkpoint("elsewhere.ckpt")
    finder = type("Finder", (internals.LastFinder,), {"find_requeued": lambda *_: "elsewhere.ckpt"})(save_top_k=0)
    trainer, _ = run(finder, prepare=internals.note_checkpoints, enable_checkpointing=True)
    assert trainer.ckpt_path == "elsewhere.ckpt", "a fit no longer takes its checkpoint through `_run`"


def test_ckpt_path_last_asks_a_finder():
    run()[0].save_checkpoint("elsewhere.ckpt")
    finder = type("Finder", (internals.LastFinder,), {"find_last": lambda *_: Path("elsewhere.ckpt")})(save_top_k=0)
    trainer, _ = run(finder, ckpt_path="last", enable_checkpointing=True)
    assert trainer.ckpt_path == "elsewhere.ckpt", "`_find_last_checkpoints` is no longer asked"


def test_tensorboards_writer_is_made_late_from_its_options():
    logger = internals.LazyTensorBoard("logs")
    logger.writer_options["max_queue"] = 5
    assert (logger.opened, logger.experiment.max_queue, logger.opened) == (False, 5, True), "`_kwargs` or `_experiment`"
    logger.finalize("success")


def test_the_position_is_the_same_from_every_hook():
    def note(trainer, *_):
        seen.append((trainer.global_step, *internals.finished(trainer), internals.validation_due(trainer)))

    seen, hooks = (
        [],
        ("on_train_batch_end", "on_validation_start", "on_validation_end", "on_train_epoch_end", "on_train_end"),
    )
    run(LambdaCallback(**dict.fromkeys(hooks, note)))
    due, done, last = (2, 1, 0, True), (2, 1, 0, False), (3, 1, 1, False)
    assert seen == [(1, 0, 1, False), due, due, done, done, last, last, last], "the fit loop counts in another way"


@pytest.mark.parametrize(
    ("position", "owed", "events"),
    [
        ((1, 0, 1), False, ["train 0.1", "val 0", "train 1.0"]),
        ((2, 1, 0), False, ["train 1.0"]),
        ((2, 1, 0), True, ["val 0", "train 1.0"]),
    ],
)
def test_a_fit_goes_on_from_the_position_that_it_is_given(position, owed, events):
    class Resume(Callback):
        def on_load_checkpoint(self, trainer, module, checkpoint):
            internals.set_position(checkpoint, *position)
            internals.recount_log_step(trainer)
            if owed:
                internals.validate_first(trainer, ended_epoch=True)

        def on_train_start(self, trainer, module):
            internals.set_log_step(trainer, trainer.global_step + 1)

    run(max_steps=position[0])[0].save_checkpoint("saved.ckpt")
    _, module = run(Resume(), ckpt_path="saved.ckpt", logger=(logger := History()))
    assert module.events == events, "the fit loop resumes from its counters in another way"
    assert logger.points["loss"][-1][0] == 3, "`on_advance_end` no longer counts the step"


class Sized(Plain):
    def __init__(self, size: int = 0):
        super().__init__()


@pytest.mark.parametrize(("keys", "size"), [({}, 1), ({"lit_rl": {}}, 2)])
def test_the_command_line_takes_settings_only_from_other_packages_checkpoints(monkeypatch, keys, size):
    torch.save({"hyper_parameters": {"size": 1}} | keys, "saved.ckpt")
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", "--model.size=2", "--ckpt_path=saved.ckpt"])
    monkeypatch.setattr(LightningCLI, "_run_subcommand", lambda *_: None)
    assert LightningCLI(Sized, seed_everything_default=False).config.fit.model.size == size
