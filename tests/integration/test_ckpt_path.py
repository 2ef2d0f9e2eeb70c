"""The contracts of integration/ckpt_path.py with Lightning. A failure says what has changed."""

from pathlib import Path

from lightning.pytorch.callbacks import LambdaCallback

from lit_rl.integration.ckpt_path import LastFinder, coming_checkpoint, note_checkpoints
from tests.integration.plain import run


def test_a_finder_can_choose_a_fits_checkpoint():
    run()[0].save_checkpoint("elsewhere.ckpt")
    finder = type("Finder", (LastFinder,), {"find_requeued": lambda *_: "elsewhere.ckpt"})(save_top_k=0)
    trainer, _ = run(finder, prepare=note_checkpoints, enable_checkpointing=True)
    assert trainer.ckpt_path == "elsewhere.ckpt", "a fit no longer takes its checkpoint through `_run`"


def test_ckpt_path_last_asks_a_finder():
    run()[0].save_checkpoint("elsewhere.ckpt")
    finder = type("Finder", (LastFinder,), {"find_last": lambda *_: Path("elsewhere.ckpt")})(save_top_k=0)
    trainer, _ = run(finder, ckpt_path="last", enable_checkpointing=True)
    assert trainer.ckpt_path == "elsewhere.ckpt", "`_find_last_checkpoints` is no longer asked"


def test_ckpt_path_best_asks_a_finder():
    run()[0].save_checkpoint("elsewhere.ckpt")
    finder = type("Finder", (LastFinder,), {"find_best": lambda *_: Path("elsewhere.ckpt")})(save_top_k=0)
    trainer, _ = run(finder, ckpt_path="best", prepare=note_checkpoints, enable_checkpointing=True)
    assert trainer.ckpt_path == "elsewhere.ckpt", "`_parse_ckpt_path` no longer looks the name up"


def test_the_coming_checkpoint_is_known_during_setup():
    run(max_steps=2)[0].save_checkpoint("saved.ckpt")
    steps = []
    look = LambdaCallback(setup=lambda trainer, *_, **__: steps.append(coming_checkpoint(trainer)["global_step"]))
    run(look, prepare=note_checkpoints, ckpt_path="saved.ckpt")
    assert steps == [2], "`setup` no longer comes inside `_run`"
