"""What to play: a batch of prompts, and the settings that its episodes follow."""

from dataclasses import dataclass, field
from math import inf

from lit_rl.data import RecordedBatch
from lit_rl.envs import EnvironmentFactory, EpisodeLimits
from lit_rl.keys import Key
from lit_rl.observation import Observation
from lit_rl.rewards.arguments import TrainerState
from lit_rl.rollout.rewarding import Rewarder
from lit_rl.types import Sampling

Batch = Observation | RecordedBatch


@dataclass(frozen=True, eq=False)
class RolloutPlan:
    """The plan of one training step's rollout, or of one batch of evaluation.

    Attributes:
        batch: The prompts, or episodes that were recorded and need only their rewards.
        key: Names the rollout's random numbers.
        sampling: How turns are drawn.
        group_size: The episodes for each prompt.
        rewarder: Scores the episodes.
        state: Where training stands. Its step is the version of the weights, and reward functions can ask for it.
        environment: Makes an environment for each episode. Without it, an episode is a single turn.
        limits: The limits on episodes and their environments.
        positions: The models' limit on an episode's tokens.
        spares: How many of the batch's last prompts are played only to replace groups of equal rewards.
        first: The place of the batch's first prompt in its whole set, so that draws don't follow the batch size.
        overlaps: Whether other rollouts may be played beside this one.
    """

    batch: Batch
    key: Key
    sampling: Sampling
    group_size: int = 1
    rewarder: Rewarder = field(default_factory=Rewarder)
    state: TrainerState = field(default_factory=lambda: TrainerState(0, 0, 0))
    environment: EnvironmentFactory | None = None
    limits: EpisodeLimits = field(default_factory=EpisodeLimits)
    positions: int | None = None
    spares: int = 0
    first: int = 0
    overlaps: bool = False

    @property
    def observation(self) -> Observation:
        assert isinstance(self.batch, Observation), "recorded episodes are never played"
        return self.batch

    @property
    def places(self) -> range:
        """The places of the prompts that are not spares."""
        return range(len(self.batch) - self.spares)

    @property
    def max_tokens(self) -> float:
        """The most tokens in an episode, with its prompt."""
        return min(self.limits.max_tokens or inf, self.positions or inf)

    @property
    def closes_early(self) -> bool:
        """Whether environments close as their episodes end, so that rewards which look into them can't wait."""
        return self.environment is not None and bool(self.limits.max_open)

    def group_id(self, place: int) -> Key:
        return (*self.key, self.first + place)

    def plays_like(self, other: "RolloutPlan") -> bool:
        """Whether the two ask for the same episodes."""

        def prompts(batch: Observation) -> list[tuple]:
            return [(sample.source, sample.id, batch.prompt_input(row)) for row, sample in enumerate(batch.samples)]

        same_sizes = (self.group_size, self.spares) == (other.group_size, other.spares)
        return same_sizes and prompts(self.observation) == prompts(other.observation)
