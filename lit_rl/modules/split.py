"""How a rollout's episodes are split into minibatches, over ranks, and into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from lit_rl.functional.spans import Spans
from lit_rl.keys import Key, generator
from lit_rl.models.packing import Pack, fill_micro_batches, fill_tables
from lit_rl.ranks import Ranks
from lit_rl.types import Episode, Rollout, Sample, Step

# What a rank runs when it has nothing left: DDP and FSDP wait for every rank in every pass.
IDLE = Episode(Sample(0, ""), 0, "", (0,), (Step(0, action_ids=(0,)),))
TABLE_CELLS = 2**19  # the most in a table of the loss, so that a long episode pads few others


def minibatches(rollout: Rollout, count: int, key: Key) -> list[Tensor]:
    """Return `[episodes]` masks that partition the groups at random."""
    groups = rollout.group_ids.unique()
    parts = np.array_split(generator(key).permutation(len(groups)), count)
    return [torch.isin(rollout.group_ids, groups[part.tolist()]) for part in parts]


class PackedRows:
    """Some rows of a rollout, which run as one micro-batch. Once it is made, nothing here waits for the device."""

    def __init__(self, rollout: Rollout, rows: Sequence[int]) -> None:
        self.rows = list(rows)  # their places among the rollout's episodes
        self.spans = rollout.spans.select(rows)  # where their tokens lie in the rollout
        self.pack = Pack([rollout.episodes[row] for row in rows] or [IDLE])
        # The same rows and spans are cut into runs that can be padded within `TABLE_CELLS`.
        runs = fill_tables({row: [rollout.spans.sizes[row]] for row in rows}, TABLE_CELLS)
        self.tables: list[tuple[list[int], Spans]] = [(run, rollout.spans.select(run)) for run in runs]

    def put(self, scores: Tensor, flat: Tensor) -> None:
        """Copy the pack's scores to their places in a flat tensor of the whole rollout."""
        flat[self.spans.places()] = scores.detach()[: self.spans.total]


@dataclass
class Splitter:
    """Deals whole groups to ranks, and fills each rank's micro-batches by token budget.

    It remembers its last parts, so the frozen models, the old policy and each epoch pack the same rows only once.
    """

    ranks: Ranks
    budget: int
    packed: bool
    unit: int = 1  # a packed micro-batch is padded to a multiple of this
    pairs: bool = False  # whether the episodes come in twos, which a loss must see together
    _episodes: Sequence[Episode] = field(default=(), init=False)
    _parts: dict[tuple[int, ...], PackedRows] = field(default_factory=dict, init=False)

    def __call__(self, rollout: Rollout, chosen: Tensor) -> list[PackedRows]:
        """Return this rank's micro-batches of the chosen episodes. Every rank gets equally many, and at least one."""
        episodes = rollout.episodes
        shares = _deal(episodes, chosen.nonzero()[:, 0].tolist(), self.ranks.size)
        plans = [self._fill(episodes, share) for share in shares]
        own = [*map(tuple, plans[self.ranks.rank])]
        own += [()] * (max(1, *map(len, plans)) - len(own))
        known = self._parts if episodes is self._episodes else {}
        self._episodes = episodes
        self._parts = {rows: known.get(rows) or PackedRows(rollout, rows) for rows in own}
        return [self._parts[rows] for rows in own]

    def forget(self) -> None:
        """Free the rollout's parts."""
        self._episodes = ()
        self._parts = {}

    def _fill(self, episodes: Sequence[Episode], rows: list[int]) -> list[list[int]]:
        if not self.pairs:
            return fill_micro_batches(episodes, rows, self.budget, self.packed, self.unit)
        # A pair is as large as one episode with the turns of both. Padded, it takes two rows of at most that length.
        joined = [replace(episodes[row], steps=episodes[row].steps + episodes[row + 1].steps) for row in rows[::2]]
        budget = self.budget if self.packed else self.budget // 2
        batches = fill_micro_batches(joined, range(len(joined)), budget, self.packed, self.unit)
        return [[rows[2 * pair + side] for pair in batch for side in (0, 1)] for batch in batches]


def _deal(episodes: Sequence[Episode], rows: list[int], ranks: int) -> list[list[int]]:
    """Give each group, from the largest down, to the rank with the least work so far."""

    def tokens(group: list[int]) -> int:
        return len(episodes[group[0]].prompt_ids) + sum(episodes[row].context_length for row in group)

    groups = [list(group) for _, group in groupby(rows, key=lambda row: episodes[row].group)]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for group in sorted(groups, key=tokens, reverse=True):
        rank = loads.index(min(loads))
        shares[rank] += group
        loads[rank] += tokens(group)
    return shares
