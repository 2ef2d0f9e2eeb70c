"""The groups that are under way. A group is all the episodes of one prompt in one rollout."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

from lit_rl.envs.pool import EnvironmentPool
from lit_rl.keys import Key
from lit_rl.rollout.collection import Collection
from lit_rl.rollout.plan import RolloutPlan
from lit_rl.types import Episode


class GroupState(Enum):
    """The scheduler adds a waiting group. The dispatcher then has it, until it is played or has failed."""

    WAITING = auto()
    PLAYING = auto()
    PLAYED = auto()
    FAILED = auto()


@dataclass(eq=False)
class Group:
    """The episodes of one prompt.

    Attributes:
        id: It lasts from the step that begins the group to the one that trains on it, and keys its random numbers.
        plan: The rollout that the group belongs to.
        place: The prompt's place in the plan's batch.
        episodes: The episodes that have ended, by their place in the group.
        pool: Holds the environments, which stay open for the rewards. Groups that began together share one.
        early: What the rewards logged that ran as its episodes ended.
        error: Why it failed.
    """

    id: Key
    plan: RolloutPlan
    place: int
    state: GroupState = GroupState.WAITING
    episodes: dict[int, Episode] = field(default_factory=dict)
    pool: EnvironmentPool | None = None
    early: Collection = field(default_factory=Collection)
    error: BaseException | None = None

    @property
    def under_way(self) -> bool:
        return self.state in (GroupState.WAITING, GroupState.PLAYING)


class Buffer:
    """This rank's groups by id, oldest first. The dispatcher may read it from another thread."""

    def __init__(self) -> None:
        self._groups: dict[Key, Group] = {}

    def __iter__(self) -> Iterator[Group]:
        return iter(list(self._groups.values()))

    def add(self, plan: RolloutPlan, places: Sequence[int]) -> list[Group]:
        """Return the groups of these prompts, and add those that an earlier step has not begun."""
        groups = [Group(plan.group_id(place), plan, place) for place in places]
        # They come in at once, so that the dispatcher begins them together.
        self._groups.update({group.id: group for group in groups if group.id not in self._groups})
        return [self._groups[group.id] for group in groups]

    @contextmanager
    def removing(self, groups: Sequence[Group]) -> Iterator[None]:
        """Take groups out, and close their environments at the end of the block."""
        pools = dict.fromkeys(group.pool for group in groups if group.pool)
        with ExitStack() as closing:
            for pool in pools:
                closing.push(pool)
            for pool in pools:  # All give up their calls first, or one's `close` could queue behind another's steps.
                closing.callback(pool.close_all)
            for group in groups:
                del self._groups[group.id]
            yield
