"""How a rollout's episodes are split into minibatches, over ranks, and into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from torch import Tensor

from lit_rl.keys import Key, generator
from lit_rl.models.packing import fill_micro_batches
from lit_rl.ranks import Ranks
from lit_rl.types import Episode, Rollout, Sample, Step

# What a rank runs when it has nothing left: DDP and FSDP wait for every rank in every pass.
IDLE = Episode(Sample(0, ""), 0, "", (0,), (Step(0, action_ids=(0,)),))


def minibatches(rollout: Rollout, count: int, key: Key) -> list[Tensor]:
    """`[episodes]` masks that partition the groups at random."""
    groups = rollout.group_ids.unique()
    parts = np.array_split(generator(key).permutation(len(groups)), count)
    return [(rollout.group_ids[:, None] == groups[part.tolist()]).any(dim=1) for part in parts]


@dataclass(frozen=True)
class Splitter:
    """Deals whole groups to ranks, and fills each rank's micro-batches by token budget."""

    ranks: Ranks
    budget: int
    packed: bool
    unit: int = 1  # a packed micro-batch is padded to a multiple of this

    def __call__(self, rollout: Rollout, chosen: Tensor) -> list[tuple[list[int], list[Episode]]]:
        """This rank's micro-batches of the chosen episodes, as their rows and the episodes to run.

        Every rank gets equally many, and at least one. The spare ones have no rows, and run `IDLE`.
        """
        episodes = rollout.episodes
        shares = _deal(episodes, chosen.nonzero()[:, 0].tolist(), self.ranks.size)
        plans = [fill_micro_batches(episodes, share, self.budget, self.packed, self.unit) for share in shares]
        own = plans[self.ranks.rank]
        own += [[]] * (max(1, *map(len, plans)) - len(own))
        return [(rows, [episodes[row] for row in rows] or [IDLE]) for rows in own]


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


def spread(values: Tensor, mask: Tensor) -> Tensor:
    """Lay a micro-batch's flat scores out in its rows of the rollout."""
    return values.new_zeros(mask.shape).masked_scatter(mask, values)
