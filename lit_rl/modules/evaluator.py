"""Validation, testing and prediction."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import nan
from typing import Any

from lightning import Trainer
from torch import Tensor, nn

from lit_rl.data import RecordedBatch
from lit_rl.keys import Stream
from lit_rl.losses import Supervised
from lit_rl.modules.credit import score_held_out
from lit_rl.modules.ranking import Ranking
from lit_rl.modules.scoring import Scoring, counted
from lit_rl.modules.source import RolloutSource
from lit_rl.modules.statistics import EvaluationStatistics
from lit_rl.observation import Observation
from lit_rl.rewards import RewardSet
from lit_rl.rollout.collector import Collection, Collector
from lit_rl.rollout.floor import Floor, finished, terms_of
from lit_rl.types import Rollout


class Evaluator:
    """One pass over the loaders of a stage.

    Args:
        statistics: The module's, by stage. With several loaders, each gets its own there, beside the stage's.
    """

    def __init__(
        self,
        trainer: Trainer,
        source: RolloutSource,
        scoring: Scoring,
        statistics: nn.ModuleDict,
    ) -> None:
        self._trainer, self._source, self._measures = trainer, source, scoring.measures
        *_, self._rewards = scoring.rewards.values()  # the run's last split is the one that is evaluated
        loaders: Any
        stage, loaders = ("test", trainer.test_dataloaders) if trainer.testing else ("val", trainer.val_dataloaders)
        names = (
            loaders if isinstance(loaders, Mapping) else range(len(loaders)) if type(loaders) in (list, tuple) else ()
        )
        self._prefixes = [
            stage,
            *(f"{stage}/{name}" for name in names if len(names) > 1 or isinstance(loaders, Mapping)),
        ]
        self._statistics: list[Any] = []
        for key in [] if trainer.predicting else [stage, *(f"{stage}/{i}" for i in range(len(self._prefixes) - 1))]:
            if key not in statistics:
                statistics[key] = EvaluationStatistics(source.settings).to(source.networks.backend.device)
            self._statistics.append(statistics[key])
            self._statistics[-1].reset()
        self._prompts, self._played, self._failed = Counter[int](), 0, Collection()
        self._floors: dict[int, Floor] = defaultdict(lambda: Floor(self._rewards, self._measures))
        # The loader, episodes and entropies of each batch with a forfeit, whose floor is known only at the set's end.
        self._waiting: list[tuple[int, Collection, Tensor]] = []
        self._rankings = {prefix: Ranking(source.settings.val_samples) for prefix in self._prefixes}

    def play(self, batch: Observation | RecordedBatch, loader: int) -> Rollout:
        """The batch's episodes. Forfeited ones are at the floor of their set so far."""
        settings, backend = self._source.settings, self._source.networks.backend
        # Keyed by a prompt's place in its whole set, so every evaluation draws alike whatever its batch size.
        draws = settings.val_sampling, settings.val_samples, (Stream.EVALUATION, 0), self._prompts[loader]
        collector = replace(self._source.collector(self._trainer, self._rewards, *draws), measures=self._measures)
        with backend.running():
            collection = collector.collect(batch, range(len(batch)))
        self._prompts[loader] += len(batch)
        self._played += len(collection.episodes)
        self._failed.errors += collection.errors
        self._floors[loader].include(collection.episodes)
        self._floors[loader].include_measures(collection.metrics)
        rollout = self._rollout_of(collection, loader)
        if not self._statistics:
            return rollout
        rollout, losses = self._with_losses(rollout, batch, collector)
        for prefix, statistics in self._sets_of(loader):
            for episode in filter(finished, collection.episodes):
                self._rankings[prefix].include(episode, terms_of(episode, self._rewards))
            for name, values in losses.items():
                statistics.means.update(f"losses/{name}", values)
        if any(episode.forfeited for episode in collection.episodes):
            self._waiting.append((loader, collection, rollout.entropy.where(rollout.mask, nan).cpu()))
        else:
            self._record(rollout, collection, loader)
        return rollout

    def results(self) -> dict[str, float]:
        self._failed.require_mostly_sound(self._played)
        while self._waiting:
            loader, collection, entropy = self._waiting.pop(0)
            collection.add(Collection(metrics=self._floors[loader].measures_of(collection.episodes)))
            rollout = self._rollout_of(collection, loader)
            self._record(replace(rollout, entropy=entropy.to(rollout.mask.device)), collection, loader)
        sets = zip(self._prefixes, self._statistics, strict=True)
        return {
            f"{at}/{name}": x for at, each in sets if each.reward.update_called for name, x in each.compute().items()
        }

    @property
    def relative_metrics(self) -> set[str]:
        """The mean rewards in which ranks have a part, and which therefore can't compare two policies."""
        return {f"{prefix}/reward" for prefix, ranking in self._rankings.items() if ranking.found}

    def _with_losses(
        self, rollout: Rollout, batch: Observation | RecordedBatch, collector: Collector
    ) -> tuple[Rollout, dict[str, list[float]]]:
        """The rollout with its entropies, and the token losses of the terms that teach."""
        settings, networks, recorded = self._source.settings, self._source.networks, isinstance(batch, RecordedBatch)
        terms = [term for term in settings.teaching if recorded or not isinstance(term, Supervised)]
        temperature = settings.val_sampling.temperature
        if temperature or recorded or not terms:
            return score_held_out(rollout, networks, temperature or 1.0, terms, collector.ranks)
        # A loss is a mean over the policy's draws. On greedy ones, a flatter policy would seem nearer its teacher.
        sampling = settings.sampling
        as_in_training = replace(collector, sampling=sampling, rewards={None: RewardSet(None)}, measures=None)
        with networks.backend.running():
            episodes = as_in_training.collect(batch, range(len(batch))).episodes
        sampled = Rollout.from_episodes(episodes, networks.backend.device, None, counted(episodes, settings))
        _, losses = score_held_out(sampled, networks, sampling.temperature, terms, collector.ranks)
        return score_held_out(rollout, networks, 1.0, [], collector.ranks)[0], losses

    def _rollout_of(self, collection: Collection, loader: int) -> Rollout:
        episodes, source = [self._floors[loader].apply(episode) for episode in collection.episodes], self._source
        return Rollout.from_episodes(episodes, source.networks.backend.device, None, counted(episodes, source.settings))

    def _sets_of(self, loader: int) -> list[tuple[str, Any]]:
        """The prefix and the statistics of the whole stage, and of the loader if it has its own."""
        sets = list(zip(self._prefixes, self._statistics, strict=True))
        return [sets[0], *sets[1 + loader : 2 + loader]]

    def _record(self, rollout: Rollout, collection: Collection, loader: int) -> None:
        for _, statistics in self._sets_of(loader):
            statistics.update(rollout, collection)
