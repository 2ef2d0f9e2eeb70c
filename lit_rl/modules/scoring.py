"""Which rewards score which source's episodes."""

from collections.abc import Iterator, Sequence
from typing import Any

from lit_rl.data import RLDataModule
from lit_rl.data.datamodule import Stage
from lit_rl.data.mixture import Name
from lit_rl.errors import require
from lit_rl.modules.settings import Settings
from lit_rl.rewards import RewardSet
from lit_rl.rollout.agent_play import AGENT
from lit_rl.rollout.play import ENVIRONMENT
from lit_rl.types import Episode

SPLITS: dict[str, list[Stage]] = {
    "fit": ["train", "val"],
    "validate": ["val"],
    "test": ["test"],
    "predict": ["predict"],
}


class Scoring:
    """The rewards of one run, checked against its data.

    Attributes:
        rewards: For each split, those of each source. `None` stands for all other rows.
        measures: Functions that evaluation only logs.
    """

    def __init__(
        self, usual: RewardSet, measures: RewardSet, data: RLDataModule | None, stage: str, settings: Settings
    ) -> None:
        plays, predicting = settings.environment is not None, stage == "predict"
        recorded = not predicting and data is not None and data.recorded
        self.measures = RewardSet(None) if predicting and data else measures
        self.rewards: dict[Stage, dict[Name, RewardSet]] = {}
        made: dict[tuple[int, int], RewardSet] = {}  # so that splits share workers and reward models
        for split in SPLITS[stage]:
            found = self.rewards[split] = {}
            for name, source in data.sources(split).items() if data else ():
                assert data is not None
                key, columns = (id(source.rewards), id(source.reward_weights)), data.columns(split, name)
                own = source.rewards is not None
                rewards = made.setdefault(key, RewardSet(source.rewards, source.reward_weights)) if own else usual
                found[name] = rewards.where_possible(columns, plays) if predicting else rewards
                for functions in (found[name], *[self.measures] * (split != "train")):
                    functions.check_columns(columns, plays)
            for name, rewards in (found or ({None: usual} if split == SPLITS[stage][0] else {})).items():
                require(
                    predicting or rewards.terms or plays or recorded or settings.teaching,
                    f"Nothing gives a reward{f' to the source {name!r}' if name else ''}. Pass `rewards`, or an "
                    "`environment`, or train on recorded episodes, or put Distillation or Supervised in `losses`.",
                )
            found.setdefault(None, RewardSet(None) if predicting and found else usual)
        if isinstance(settings.pass_reward, dict) and not (recorded or predicting):
            known = sorted({name for each in self._all[:-1] for name in each.terms} | {AGENT, ENVIRONMENT})
            for reward in settings.pass_reward:
                require(reward in known, f"pass_reward names {reward!r}, which is no reward. Use one of {known}.")
        if stage == "fit" and settings.teaching and not recorded:
            if settings.imitates:  # the rewards are for validation
                self.rewards["train"] = {None: RewardSet(None)}
            if settings.imitates or not (plays or self.weights):
                settings.check_without_rewards()
        if stage == "fit" and not settings.advantage.uses_token_rewards:  # it weighs the rewards by their names
            for name, weight in self._weights():
                require(
                    self.weights[name] == weight,
                    f"Two sources weigh a reward named {name!r} differently, and "
                    f"{type(settings.advantage).__name__} knows it by its name alone. Rename one.",
                )

    @property
    def weights(self) -> dict[str, float]:
        """In training, by name."""
        return dict(self._weights())

    def setup(self, device: Any, offload: bool) -> None:
        for functions in self._all:
            functions.setup(device, offload)

    def close(self) -> None:
        for functions in self._all:
            functions.close()

    @property
    def _all(self) -> list[RewardSet]:
        return [*dict.fromkeys(each for split in self.rewards.values() for each in split.values()), self.measures]

    def _weights(self) -> Iterator[tuple[str, float]]:
        return ((name, term.weight) for each in self.rewards["train"].values() for name, term in each.terms.items())


def counted(episodes: Sequence[Episode], settings: Settings) -> list[bool]:
    """Which episodes count: the scored ones, and under a term that teaches, the groups that nothing means to reward.

    An episode whose reward failed stays out, and so does an unscored one that would lower its group's baseline.
    """
    scored = {episode.group for episode in episodes if episode.score is not None}

    def taught(episode: Episode) -> bool:
        return episode.group not in scored and episode.error is None and episode.rewards.keys() <= {AGENT}

    return [episode.score is not None or bool(settings.teaching and taught(episode)) for episode in episodes]
