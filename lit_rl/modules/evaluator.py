"""Validation, testing and prediction."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning import Trainer
from torch import nn

from lit_rl.data import RecordedBatch
from lit_rl.keys import Stream
from lit_rl.losses import Supervised
from lit_rl.modules.credit import score_held_out
from lit_rl.modules.scoring import Scoring, counted
from lit_rl.modules.source import RolloutSource
from lit_rl.modules.statistics import EvaluationStatistics
from lit_rl.observation import Observation
from lit_rl.rollout.collector import Collection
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

    def play(self, batch: Observation | RecordedBatch, loader: int) -> Rollout:
        settings, backend = self._source.settings, self._source.networks.backend
        # Keyed by a prompt's place in its whole set, so every evaluation draws alike whatever its batch size.
        draws = settings.val_sampling, settings.val_samples, (Stream.EVALUATION, 0), self._prompts[loader]
        collector = replace(self._source.collector(self._trainer, self._rewards, *draws), measures=self._measures)
        with backend.running():
            collection = collector.collect(batch, range(len(batch)))
        self._prompts[loader] += len(batch)
        self._played += len(collection.episodes)
        self._failed.errors += collection.errors
        rollout = Rollout.from_episodes(
            collection.episodes, backend.device, None, counted(collection.episodes, settings)
        )
        if not self._statistics:
            return rollout
        terms = [t for t in settings.teaching if isinstance(batch, RecordedBatch) or not isinstance(t, Supervised)]
        temperature = settings.val_sampling.temperature or 1.0
        rollout, losses = score_held_out(rollout, self._source.networks, temperature, terms, collector.ranks)
        for statistics in (*self._statistics[:1], *self._statistics[1 + loader : 2 + loader]):
            statistics.update(rollout, collection)
            for name, values in losses.items():
                statistics.means.update(f"losses/{name}", values)
        return rollout

    def results(self) -> dict[str, float]:
        self._failed.require_mostly_sound(self._played)
        sets = zip(self._prefixes, self._statistics, strict=True)
        return {
            f"{at}/{name}": x for at, each in sets if each.reward.update_called for name, x in each.compute().items()
        }
