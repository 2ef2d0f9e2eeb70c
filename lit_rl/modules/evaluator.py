"""Validation, testing and prediction."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import nan
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_rl.data import RecordedBatch
from lit_rl.losses import PairLoss, Supervised
from lit_rl.models.networks import Networks
from lit_rl.modules.credit import score_held_out
from lit_rl.modules.phases import Phases
from lit_rl.modules.planner import Planner
from lit_rl.modules.ranking import Ranking
from lit_rl.modules.statistics import EvaluationStatistics
from lit_rl.rollout.collection import Collection
from lit_rl.rollout.episode import finished
from lit_rl.rollout.floor import Floor
from lit_rl.rollout.plan import Batch, RolloutPlan
from lit_rl.rollout.rewarding import Rewarder, counted
from lit_rl.rollout.scheduler import Scheduler
from lit_rl.runs.outcomes import PromptOutcome
from lit_rl.types import Episode, Rollout


class _Tally(NamedTuple):
    """The numbers of a whole stage, or of one of its loaders. `prefix` opens their logged names."""

    prefix: str
    statistics: EvaluationStatistics
    ranking: Ranking


class Evaluator:
    """Makes one pass over the loaders of a stage.

    Args:
        statistics: The module's metrics by stage. With several loaders, each gets its own there, beside the stage's.

    Attributes:
        on_final: A function that gets each batch's episodes once their rewards are final, in the order of `outcomes`.
    """

    def __init__(self, planner: Planner, scheduler: Scheduler, networks: Networks, statistics: nn.ModuleDict) -> None:
        self._planner = planner
        self._scheduler = scheduler
        self._networks = networks
        self._settings = planner.settings
        self._tallies = [] if planner.trainer.predicting else self._start_tallies(statistics)
        self.on_final: Callable[[Sequence[Episode]], None] | None = None
        self._prompts = Counter[int]()  # played so far, by loader
        self._episodes = 0
        self._failed = Collection()
        self._floors: dict[int, Floor] = defaultdict(lambda: Floor(planner.evaluating))
        # The loader, episodes and entropies of each batch with a forfeit, whose floor is known only at the set's end.
        self._waiting: list[tuple[int, Collection, Tensor]] = []

    def evaluate(self, batch: Batch, loader: int) -> Rollout:
        """Return the batch's episodes. Forfeited ones are at the floor of their set so far."""
        plan = self._planner.evaluation(batch, self._prompts[loader])
        collection = self._collect(plan)
        self._prompts[loader] += len(batch)
        self._episodes += len(collection.episodes)
        self._failed.errors += collection.errors
        self._floors[loader].include(collection.episodes)
        self._floors[loader].include_measures(collection.metrics)
        rollout = self._floored(collection, loader)
        rollout, numbers = self._with_losses(rollout, plan) if self._tallies else (rollout, {})
        self._networks.forget_pictures()
        if not self._tallies:
            return rollout
        for tally in self._tallies_of(loader):
            for episode in filter(finished, collection.episodes):
                tally.ranking.include(episode, plan.rewarder.rewards_of(episode.sample).terms)
            for name, values in numbers.items():
                tally.statistics.means.update(name, values)
        shown = _with_pair_rewards(rollout, numbers) if "chosen_reward" in numbers else rollout
        if any(episode.forfeited for episode in collection.episodes):
            self._waiting.append((loader, collection, rollout.flat.entropy.where(rollout.flat.mask, nan).cpu()))
        else:
            self._record(rollout, collection, loader, shown)
        return shown

    def results(self) -> dict[str, float]:
        self._failed.require_mostly_sound(self._episodes)
        while self._waiting:
            loader, collection, entropy = self._waiting.pop(0)
            collection.add(Collection(metrics=self._floors[loader].measures_of(collection.episodes)))
            rollout = self._floored(collection, loader)
            self._record(rollout.with_flat(entropy=entropy.to(rollout.group_ids.device)), collection, loader)
        used = [tally for tally in self._tallies if tally.statistics.reward.update_called]
        return {f"{tally.prefix}/{name}": value for tally in used for name, value in tally.statistics.compute().items()}

    def outcomes(self) -> list[PromptOutcome]:
        """Return how each prompt of the stage went. It comes after `results`."""
        return self._tallies[0].statistics.outcomes(self._tallies[0].ranking.found)

    @property
    def relative_metrics(self) -> set[str]:
        """The mean rewards in which ranks have a part, and which therefore can't compare two policies."""
        return {f"{tally.prefix}/reward" for tally in self._tallies if tally.ranking.found}

    def _start_tallies(self, statistics: nn.ModuleDict) -> list[_Tally]:
        trainer = self._planner.trainer
        stage = "test" if trainer.testing else "val"
        loaders: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        several = type(loaders) in (list, tuple) and len(loaders) > 1
        names = loaders if isinstance(loaders, Mapping) else range(len(loaders) if several else 0)
        prefixes = {stage: stage} | {f"{stage}/{place}": f"{stage}/{name}" for place, name in enumerate(names)}
        tallies = []
        for key, prefix in prefixes.items():
            if key not in statistics:
                statistics[key] = EvaluationStatistics(self._settings).to(self._networks.backend.device)
            metrics: Any = statistics[key]
            metrics.reset()
            tallies.append(_Tally(prefix, metrics, Ranking(self._settings.val_samples)))
        return tallies

    def _collect(self, plan: RolloutPlan) -> Collection:
        backend = self._networks.backend
        with backend.running():
            return self._scheduler.collect(plan, plan.places, Phases(backend, self._planner.trainer))

    def _with_losses(self, rollout: Rollout, plan: RolloutPlan) -> tuple[Rollout, dict[str, Tensor]]:
        """Return the rollout with its entropies, and the numbers of the terms that teach, by logged name."""
        settings, networks, ranks = self._settings, self._networks, self._scheduler.ranks
        recorded = isinstance(plan.batch, RecordedBatch)
        terms = [term for term in settings.teaching if recorded or not isinstance(term, Supervised | PairLoss)]
        if plan.sampling.temperature or recorded or not terms:
            return score_held_out(rollout, networks, plan.sampling.temperature or 1.0, terms, ranks)
        # A loss is a mean over the policy's draws. On greedy ones, a flatter policy would seem nearer its teacher.
        sampled = self._rollout_of(
            self._collect(replace(plan, sampling=settings.sampling, rewarder=Rewarder())).episodes
        )
        _, losses = score_held_out(sampled, networks, settings.sampling.temperature, terms, ranks)
        return score_held_out(rollout, networks, 1.0, [], ranks)[0], losses

    def _floored(self, collection: Collection, loader: int) -> Rollout:
        return self._rollout_of([self._floors[loader].apply(episode) for episode in collection.episodes])

    def _rollout_of(self, episodes: list[Episode]) -> Rollout:
        counts = counted(episodes, bool(self._settings.teaching))
        return Rollout.from_episodes(episodes, self._networks.backend.device, None, counts)

    def _tallies_of(self, loader: int) -> list[_Tally]:
        """Return the tally of the whole stage, and the loader's if it has its own."""
        return [self._tallies[0], *self._tallies[1 + loader : 2 + loader]]

    def _record(self, rollout: Rollout, collection: Collection, loader: int, shown: Rollout | None = None) -> None:
        for tally in self._tallies_of(loader):
            tally.statistics.update(rollout, collection)
        if self.on_final:
            self.on_final((shown or rollout).episodes)


def _with_pair_rewards(rollout: Rollout, numbers: dict[str, Tensor]) -> Rollout:
    """Score each side of a pair as the model does, for the callbacks that show episodes."""
    rewards = torch.stack([numbers["chosen_reward"], numbers["rejected_reward"]], dim=1).flatten().tolist()
    scored = (replace(episode, score=reward) for episode, reward in zip(rollout.episodes, rewards, strict=True))
    return replace(rollout, episodes=tuple(scored))
