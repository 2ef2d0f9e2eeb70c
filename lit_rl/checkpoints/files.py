"""A checkpoint on disk: one file, or a folder with a shard for each rank. Either appears whole or not at all.

Every file is written by `torch.save` and loads with `weights_only`, which torch's own sharded format doesn't.
"""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map, tree_map_only

from lit_rl.checkpoints.migrations import upgrade
from lit_rl.errors import LitRLError, require
from lit_rl.ranks import Ranks, receive_from, send_to_first
from lit_rl.runs import atomic, store
from lit_rl.runs.store import INDEX

PLACE = "place_in_shards"


@dataclass(frozen=True)
class Pieces:
    """A tensor's slices along its first dimension. They stay on disk until `join` is called."""

    pieces: list[Tensor]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([sum(len(piece) for piece in self.pieces), *self.pieces[0].shape[1:]])


def join(saved: Tensor | Pieces) -> Tensor:
    """Return a saved tensor, whole and in memory of its own."""
    return torch.cat(saved.pieces) if isinstance(saved, Pieces) else saved.clone()


def read_rows(saved: Tensor | Pieces, rows: slice) -> Tensor:
    """Return a slice of a saved tensor along its first dimension. The rest stays on disk."""
    pieces = saved.pieces if isinstance(saved, Pieces) else [saved]
    starts = accumulate(map(len, pieces), initial=0)
    pairs = zip(pieces, starts, strict=False)
    return torch.cat([piece[max(0, rows.start - start) : max(0, rows.stop - start)] for piece, start in pairs])


def write(checkpoint: dict[str, Any], path: Path) -> None:
    """Write one file, from one process."""
    _check_replaceable(path)
    _save(checkpoint, path)


def write_sharded(checkpoint: dict[str, Any], path: Path, far: bool = False) -> None:
    """Write a folder, from every rank. Its shards have new names, and count only once the index names them.

    A rank that is `far` can't reach the first rank's disk, and has that rank write its shard.
    """
    shard: list[Tensor] = []

    def set_aside(tensor: DTensor) -> Tensor | dict[str, int]:
        if tensor.placements != (Shard(0),):
            return tensor.full_tensor()
        shard.append(tensor.to_local())
        return {PLACE: len(shard) - 1}

    index = tree_map_only(DTensor, set_aside, checkpoint)
    folder = path if atomic.is_folder(path) else atomic.partial_path(path)
    told = Ranks.of_process().gather((path, folder, uuid4().hex[:8], far))
    path, folder, prefix, _ = told[0]
    names = index["shards"] = [f"shard-{prefix}-{rank}.pt" for rank in range(dist.get_world_size())]

    def commit() -> None:
        require(set(names) <= {file.name for file in folder.iterdir()}, "it needs a folder that every node shares")
        write(index, folder / INDEX)
        for file in {*folder.glob("shard-*.pt"), *folder.glob(".shard-*.partial")} - {folder / name for name in names}:
            file.unlink()
        if folder != path:
            atomic.replace(folder, path)

    try:
        with _together(path):
            if dist.get_rank() == 0:
                _receive({rank: folder / names[rank] for rank, (*_, is_far) in enumerate(told) if is_far})
            _check_replaceable(path)
            _send(shard) if far else _save(shard, folder / names[dist.get_rank()])
    except LitRLError:
        atomic.remove(folder / names[dist.get_rank()] if folder == path else folder)
        raise
    on_first_rank(commit, path)


def _send(shard: list[Tensor]) -> None:
    torch.save(shard, SimpleNamespace(write=lambda data: send_to_first(bytes(data)), flush=lambda: None))
    send_to_first(None)


def _receive(paths: dict[int, Path]) -> None:
    streams = {path: iter(partial(receive_from, rank), None) for rank, path in paths.items()}
    try:
        for path, stream in streams.items():
            with atomic.writing(path) as file:
                file.writelines(stream)
    finally:  # After a failure the others must still get rid of their shards.
        for stream in streams.values():
            deque(stream, maxlen=0)


def on_first_rank(action: Callable[[], None], path: Path) -> None:
    """Do a part of a save on the first rank alone. Every rank must call it, and raises if that part fails."""
    with _together(path):
        if Ranks.of_process().rank == 0:
            action()


@contextmanager
def _together(path: Path) -> Iterator[None]:
    """Do this rank's part of a save. If any part fails, every rank raises."""
    with Ranks.of_process().failing_together():
        try:
            yield
        except (OSError, RuntimeError, LitRLError) as error:
            # torch reports a full disk as a fault of its zip writer.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise LitRLError(
                f"Can't save the checkpoint {path}: {cause}. Earlier checkpoints are untouched. Free some space or "
                "choose another folder, and resume."
            ) from None


def read(place: str | Path, weights_only: bool = True) -> dict[str, Any]:
    """Return a checkpoint in today's format. Its tensors are mapped from disk, and sharded ones are `Pieces`."""
    path = store.outline(place)
    require(path.exists(), f"There is no checkpoint at {path}.")
    store.fill([*path.glob("shard-*.pt"), path / INDEX] if (path / INDEX).exists() else [path])
    return upgrade(_load_sharded(path, weights_only) if path.is_dir() else _load(path, weights_only), path)


def read_any(place: Any, weights_only: bool) -> dict[str, Any]:
    """Return a checkpoint as `read` does, and keep no download of it. It may also be an open file."""
    if not isinstance(place, str | Path):
        return upgrade(torch.load(place, "cpu", weights_only=weights_only), place)
    checkpoint = read(place, weights_only)
    store.evict(store.local(place))
    return checkpoint


def peek(path: Path) -> dict[str, Any]:
    """Return a checkpoint for all but its tensors, which are not downloaded."""
    file = (path / INDEX if path.is_dir() else path).resolve()
    if not store.is_placeholder(file):
        return read(path)
    with store.opened(file) as opened:
        contents = torch.load(opened, "meta", weights_only=True)
    return upgrade(contents, path)


def _load_sharded(path: Path, weights_only: bool) -> dict[str, Any]:
    require((path / INDEX).exists(), f"{path} is not a checkpoint: a sharded one would hold {INDEX}. Name another.")
    index = _load(path / INDEX, weights_only)
    shards = [_load(path / name, weights_only) for name in index.pop("shards", [])]

    def is_place(node: Any) -> bool:
        return isinstance(node, dict) and PLACE in node

    return tree_map(
        lambda node: Pieces([shard[node[PLACE]] for shard in shards]) if is_place(node) else node,
        index,
        is_leaf=is_place,
    )


def _check_replaceable(path: Path) -> None:
    require(not atomic.is_folder(path) or (path / INDEX).exists(), "a folder that is no checkpoint has that name")


def _save(contents: Any, path: Path) -> None:
    with atomic.writing(path) as file:
        torch.save(contents, file)


def _load(path: Path, weights_only: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
    except pickle.UnpicklingError as error:
        raise LitRLError(
            f"{path} holds objects that are not safe to load, perhaps as a callback's state. If you trust it, allow "
            "their classes with torch.serialization.add_safe_globals."
        ) from error
    except PermissionError:
        raise
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        raise LitRLError(
            f"{path} is truncated, damaged or not a checkpoint. Copy it again, or delete it and use an earlier one."
        ) from error
