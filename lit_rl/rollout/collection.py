"""Rewarded episodes, with the numbers that arose while they were played and rewarded."""

from dataclasses import dataclass, field

from lit_rl.errors import LitRLError
from lit_rl.types import Episode


@dataclass
class Collection:
    """What the scheduler returns.

    Attributes:
        episodes: The episodes, in the order of their prompts.
        dropped: The episodes of groups whose equal rewards made them give way to spare prompts.
        metrics: The values that reward functions asked to have logged, by name.
        failures: For each reward, how many episodes it failed on.
        errors: The environments' tracebacks, also those of dropped episodes.
        tokens: How many tokens the sampler drew.
        passes: The forward passes that it took for them, summed over rows, or 0 if it doesn't say.
    """

    episodes: list[Episode] = field(default_factory=list)
    dropped: list[Episode] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    tokens: int = 0
    passes: int = 0

    def add(self, other: "Collection") -> None:
        self.episodes += other.episodes
        self.errors += other.errors
        self.tokens += other.tokens
        self.passes += other.passes
        for name, values in other.metrics.items():
            self.metrics.setdefault(name, []).extend(values)
        for name, count in other.failures.items():
            self.failures[name] = self.failures.get(name, 0) + count

    def drop(self, groups: set[int]) -> None:
        self.dropped += [episode for episode in self.episodes if episode.group in groups]
        self.episodes = [episode for episode in self.episodes if episode.group not in groups]

    def require_mostly_sound(self, played: int) -> None:
        if 2 * len(self.errors) > played:
            count = f"{len(self.errors)} of {played}"
            raise LitRLError(f"The environment failed in {count} episodes. First:\n{self.errors[0]}")
