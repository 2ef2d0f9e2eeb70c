"""One way to save and load under every strategy, for `Trainer.save_checkpoint` and every callback that calls it."""

from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lit_rl.checkpoints import files, tensors
from lit_rl.checkpoints.migrations import upgrade
from lit_rl.errors import LitRLError, require
from lit_rl.integration.strategy import replace_methods, saves_shards
from lit_rl.ranks import Ranks
from lit_rl.runs import mirror, store


class Storage:
    """Stands in for the `Strategy` methods of the same names, on whichever strategy the user chose.

    A `CheckpointIO` plugin wouldn't do: `ModelParallelStrategy` bypasses it, and has a layout of its own that holds
    frozen weights and that no other strategy reads. Nor would a callback, which a save of weights alone passes over.
    """

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def install(self) -> None:
        names = [name for name in vars(Storage) if name in vars(Strategy) and not name.startswith("_")]
        replace_methods(self._strategy, **{name: getattr(self, name) for name in names})

    def lightning_module_state_dict(self) -> dict[str, Tensor]:
        weights = tensors.module_tensors(self._strategy.lightning_module)
        return {name: tensor.detach() for name, tensor in weights.items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return tensors.optimizer_state(optimizer, self._strategy.lightning_module)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._strategy.optimizers, checkpoint["optimizer_states"], strict=True):
            tensors.restore_optimizer(optimizer, self._strategy.lightning_module, saved)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        strategy = self._strategy
        path = store.local(filepath)
        require(
            not (storage_options and store.url_of(path)) or self._has_plugin,
            "storage_options don't reach a store. Set them in fsspec's variables, such as FSSPEC_S3_ENDPOINT_URL.",
        )
        strategy.lightning_module.contents.add_to(checkpoint)
        _require_finite(checkpoint, strategy.lightning_module)
        with mirror.STEADY:
            if saves_shards(strategy):
                files.write_sharded(checkpoint, path, far=bool(store.url_of(path) and strategy.node_rank))
            else:
                checkpoint = tree_map_only(DTensor, self._gather, checkpoint)
                write = partial(files.write, checkpoint, path)
                if self._has_plugin:
                    write = partial(strategy.checkpoint_io.save_checkpoint, checkpoint, filepath, storage_options)
                files.on_first_rank(write, path)
        # A run's working folder is uploaded in the background. Whoever names a URL expects the file there at once.
        if store.is_remote(filepath) or (store.url_of(path) and not store.mirror_of(path)):
            with Ranks.of_process().failing_together():
                if Ranks.of_process().rank == 0 and path.exists():
                    mirror.publish(path)

    def load_checkpoint(self, checkpoint_path: str | Path, weights_only: bool | None = None) -> dict[str, Any]:
        path = store.local(checkpoint_path)
        if self._has_plugin and not path.is_dir():
            store.fill([path])
            checkpoint = self._strategy.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)
            return upgrade(checkpoint, checkpoint_path)
        return files.read(path, weights_only=weights_only is not False)

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        self._strategy.lightning_module.contents.restore(checkpoint)

    def _gather(self, tensor: DTensor) -> Tensor | None:
        whole = tensor.full_tensor()
        return whole.cpu() if self._strategy.is_global_zero else None

    @property
    def _has_plugin(self) -> bool:
        """Whether the user gave a `CheckpointIO`."""
        return type(self._strategy.checkpoint_io) is not TorchCheckpointIO


def _require_finite(checkpoint: dict[str, Any], module: tensors.SavedModule) -> None:
    """Refuse weights that are not finite, whose checkpoint would push the sound ones out. Every rank must call it."""
    weights = {name for name, tensor in tensors.module_tensors(module).items() if isinstance(tensor, nn.Parameter)}
    ruined = [
        name
        for state in (checkpoint["state_dict"], checkpoint.get("current_model_state", {}))
        for name, saved in state.items()
        if name in weights and not saved.is_meta  # Under FSDP2, only the first rank holds a vision tower.
        if not (saved.to_local() if isinstance(saved, DTensor) else saved).isfinite().all()
    ]
    if ruined := next(filter(None, Ranks.of_process().gather(ruined)), []):
        raise LitRLError(
            f"At step {checkpoint['global_step']}, {ruined[0]} is no longer finite, so the weights are not saved. "
            "Earlier checkpoints are untouched. Lower lr, or check any optimizer or callback of your own, and resume."
        )
