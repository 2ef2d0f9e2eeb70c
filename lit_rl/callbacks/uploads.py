"""A Trainer's run whose folder, checkpoints or outputs lie in a store."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_rl.checkpoints.resuming import locate
from lit_rl.errors import LitRLError, RolloutAbandoned, require, warn
from lit_rl.integration.attaching import set_root_dir
from lit_rl.integration.running import file_loggers, move_logger
from lit_rl.ranks import Ranks
from lit_rl.runs import mirror, store
from lit_rl.runs.folder import RunFolder


class TakenOver(LitRLError, RolloutAbandoned):
    """Ends a run on every rank, once another process writes its folder."""


class Uploads:
    """Puts local working folders in place of the Trainer's URLs for one run, and sees that they are uploaded."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._root = trainer.default_root_dir
        self._checkpoint = Path()
        self._outer = set(store.RUNNING)  # A callback of another run may have started this one.

    def open(self, ckpt_path: Any) -> Any:
        trainer = self._trainer
        if store.is_remote(self._root):
            set_root_dir(trainer, mirror.mirrored(self._root))
        for logger in file_loggers(trainer):
            if store.is_remote(folder := store.address(Path(logger.save_dir))):
                move_logger(logger, mirror.mirrored(folder))
        if ckpt_path and store.is_remote(ckpt_path) and type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            ckpt_path = locate(ckpt_path)
        self._checkpoint = Path(ckpt_path or "")
        return ckpt_path

    def fetch_logs(self) -> None:
        """Fetch the files that the run will add to, once it is known in which folder it goes on."""
        if not self._mirrors():
            return
        chosen = set(Ranks.of_process().gather(store.address(self._checkpoint)))
        require(len(chosen) == 1, f"The ranks found different checkpoints, {chosen}, as one arrived. Start again.")
        if self._trainer.is_global_zero:
            for folder in (self._trainer.default_root_dir, *(each.log_dir for each in file_loggers(self._trainer))):
                RunFolder(folder).fetch()

    def free_disk(self) -> None:
        """Delete the download of the checkpoint that has been restored."""
        store.evict(self._checkpoint)

    def check(self) -> None:
        """Stop if another run has taken this one's folder. Every rank must call it."""
        if mirrors := self._mirrors():
            with Ranks.of_process().failing_together():
                for error in filter(None, (each.superseded for each in mirrors)):
                    raise TakenOver(f"{error} So this run stops.")

    def wind_down(self) -> None:
        self.free_disk()
        if self._trainer.interrupted:
            try:
                self._close_mirrors()
            except store.StoreError as error:  # It must not hide why the run ends.
                warn(str(error))
        elif self._mirrors():
            with Ranks.of_process().failing_together(), suppress(store.StoreError):  # `close` tries once more.
                mirror.flush_all()

    def close(self) -> None:
        if self._mirrors():
            with Ranks.of_process().failing_together():
                self._close_mirrors()

    def _close_mirrors(self) -> None:
        if store.is_remote(self._root):
            set_root_dir(self._trainer, self._root)
        with ExitStack() as closing:
            for each in reversed(self._mirrors()):  # One that lies inside another began first, and must end first.
                closing.callback(each.close)

    def _mirrors(self) -> list[mirror.Mirror]:
        return [each for root, each in store.RUNNING.items() if root not in self._outer]
