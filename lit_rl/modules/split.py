"""How a rollout's episodes are split into minibatches, over ranks, and into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np
from torch import Tensor

from lit_rl.backends.transfer import to_device
from lit_rl.keys import Key, generator
from lit_rl.models.packing import Pack, fill_micro_batches
from lit_rl.ranks import Ranks
from lit_rl.types import Episode, Rollout, Sample, Step

# What a rank runs when it has nothing left: DDP and FSDP wait for every rank in every pass.
IDLE = Episode(Sample(0, ""), 0, "", (0,), (Step(0, action_ids=(0,)),))


def minibatches(rollout: Rollout, count: int, key: Key) -> list[Tensor]:
    """`[episodes]` masks that partition the groups at random."""
    groups = rollout.group_ids.unique()
    parts = np.array_split(generator(key).permutation(len(groups)), count)
    return [(rollout.group_ids[:, None] == groups[part.tolist()]).any(dim=1) for part in parts]


class Part:
    """Some rows of a rollout, which run as one micro-batch. Nothing here waits for the device.

    Attributes:
        rows: Their places among the rollout's episodes.
        pack: The episodes to run, or `IDLE` if there are none.
    """

    def __init__(self, rollout: Rollout, rows: Sequence[int]) -> None:
        self.rows, self._episodes = list(rows), [rollout.episodes[row] for row in rows]
        self.pack = Pack(self._episodes or [IDLE])
        self._width, self._device = rollout.mask.shape[1], rollout.mask.device

    @cached_property
    def index(self) -> Tensor:
        """`rows`, on the device."""
        return to_device(self.rows, self._device)

    def spread(self, values: Tensor) -> Tensor:
        """Lay its flat scores out as rows of the rollout."""
        table = values.new_zeros(len(self.rows) * self._width)
        return table.index_copy(0, self._cells, values[: len(self._cells)]).view(len(self.rows), self._width)

    @cached_property
    def _cells(self) -> Tensor:
        lengths = np.array([sum(len(step.action_ids) for step in episode.steps) for episode in self._episodes])
        return to_device(np.flatnonzero(np.arange(self._width) < lengths[:, None]), self._device)


@dataclass
class Splitter:
    """Deals whole groups to ranks, and fills each rank's micro-batches by token budget.

    It remembers its last parts, so the frozen models, the old policy and each epoch pack the same rows only once.
    """

    ranks: Ranks
    budget: int
    packed: bool
    unit: int = 1  # a packed micro-batch is padded to a multiple of this
    _episodes: Sequence[Episode] = field(default=(), init=False)
    _parts: dict[tuple[int, ...], Part] = field(default_factory=dict, init=False)

    def __call__(self, rollout: Rollout, chosen: Tensor) -> list[Part]:
        """This rank's micro-batches of the chosen episodes. Every rank gets equally many, and at least one."""
        episodes = rollout.episodes
        shares = _deal(episodes, chosen.nonzero()[:, 0].tolist(), self.ranks.size)
        plans = [fill_micro_batches(episodes, share, self.budget, self.packed, self.unit) for share in shares]
        own = [*map(tuple, plans[self.ranks.rank])]
        own += [()] * (max(1, *map(len, plans)) - len(own))
        known = self._parts if episodes is self._episodes else {}
        self._episodes, self._parts = episodes, {rows: known.get(rows) or Part(rollout, rows) for rows in own}
        return [self._parts[rows] for rows in own]

    def forget(self) -> None:
        """Free the rollout's parts."""
        self._episodes, self._parts = (), {}


def _deal(episodes: Sequence[Episode], rows: list[int], ranks: int) -> list[list[int]]:
    """The largest group first, each to the rank with the least work so far."""

    def tokens(group: list[int]) -> int:
        return len(episodes[group[0]].prompt_ids) + sum(len(episodes[row].context_ids) for row in group)

    groups = [list(group) for _, group in groupby(rows, key=lambda row: episodes[row].group)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for group in sorted(groups, key=tokens, reverse=True):
        rank = loads.index(min(loads))
        shares[rank] += group
        loads[rank] += tokens(group)
    return shares
