"""The processes of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from lit_rl.errors import LitRLError, RolloutAbandoned

T = TypeVar("T")

# A rank that has played its share waits for the others' sampling, environments and rewards. NCCL would abort the run
# after 30 minutes, so that wait is on the host. A rank that dies still ends it at once, by closing its connections.
PATIENCE = timedelta(days=7)
_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_alone = ContextVar("alone", default=False)


@dataclass(frozen=True)
class Ranks:
    """This process's place among all. The methods are collectives: every rank must call them, in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of_process(cls) -> Self:
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() and not _alone.get() else cls()

    def gather(self, item: T) -> list[T]:
        """Return every rank's item, however long the last one takes to arrive."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, _host_group())
        return items

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If any rank fails inside, all raise, so that together they can still save a checkpoint."""
        try:
            yield
        except (LitRLError, RolloutAbandoned) as error:
            self.gather(error)
            raise
        if failure := next(filter(None, self.gather(None)), None):
            raise failure

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor


def send_to_first(item: object) -> None:
    dist.send_object_list([item], dst=0, group=_host_group())


def receive_from(rank: int) -> Any:
    box = [None]
    dist.recv_object_list(box, src=rank, group=_host_group())
    return box[0]


def _host_group() -> Any:
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=PATIENCE)
    return _host_groups[dist.group.WORLD]


@contextmanager
def alone() -> Iterator[None]:
    """Make `Ranks.of_process` give this process as the only one, for when the others can't be reached."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)
