"""The torchmetrics of one stage, from which every logged statistic of episodes comes."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress
from math import inf, isnan, nan
from statistics import fmean
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lit_rl import intervals
from lit_rl.advantages import equal_groups
from lit_rl.errors import require
from lit_rl.functional.evaluation import explained_variance
from lit_rl.metrics import MaskedEntropy, MaskedKL, MeanReward, PassAtK, QuantileThreshold
from lit_rl.metrics.base import NamedMeans, NamedSums
from lit_rl.modules.difficulty import by_prompt, difficulty, judges_of
from lit_rl.modules.settings import Settings
from lit_rl.rollout.collection import Collection
from lit_rl.rollout.episode import finished
from lit_rl.rollout.passing import passing_bar
from lit_rl.runs.failures import failures_of
from lit_rl.runs.outcomes import PromptOutcome
from lit_rl.types import Episode, Rollout

# What a user's metric can name. `logits_or_entropy` is MaskedEntropy's word for the entropy.
BY_EPISODE = "rollout", "scores", "group_ids"
INPUTS = *BY_EPISODE, "mask", "entropy", "logits_or_entropy", "rewards"
TRAINING_INPUTS = "logprobs", "ref_logprobs", "advantages"


class Statistics(nn.Module):
    """What training and evaluation share. `update` takes a batch's episodes, and `compute` leaves out means of nothing.

    Every rank holds every episode, so nothing is synchronised.
    """

    inputs: tuple[str, ...] = INPUTS
    custom: Any  # the user's, in a ModuleList

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self.reward = MeanReward()
        self.entropy = MaskedEntropy()
        self.means = NamedMeans()
        self.counts = NamedSums()
        given = {name: metric for name, metric in settings.metrics.items() if self._can_feed(name, metric)}
        self._names = list(given)
        self.custom = nn.ModuleList(metric.clone() for metric in given.values())

    def reset(self) -> None:
        for metric in self.modules():
            if isinstance(metric, Metric):
                metric.distributed_available_fn = bool  # which says no
                metric.reset()

    def update(self, rollout: Rollout, collection: Collection) -> None:
        flat, counts = rollout.flat, rollout.scored.tolist()
        scored = list(compress(rollout.episodes, counts))
        self.reward.update(_scores(rollout), rollout.group_ids)
        self.entropy.update(flat.entropy, flat.mask & ~flat.entropy.isnan())
        self.means.update("unscored", [not each for each in counts])
        if self._settings.environment is not None:
            self.means.update("forfeited", [episode.forfeited for episode in rollout.episodes])
        for name in dict.fromkeys(name for episode in scored for name in episode.rewards):
            self.means.update(f"rewards/{name}", [x for each in scored if (x := each.rewards.get(name)) is not None])
        self.means.update("completion_length", [episode.action_length for episode in scored])
        self.means.update("truncated", [episode.truncated for episode in scored])
        self.means.update("turns", [len(episode.steps) for episode in scored])
        for name, values in collection.metrics.items():
            require(name not in self._settings.metrics, f"One of `metrics` and a reward both log {name!r}. Rename one.")
            self.means.update(f"metrics/{name}", values)
        played = *rollout.episodes, *collection.dropped
        self.counts.update("episode_failures", [bool(failures_of(vars(episode))) for episode in played])
        self.counts.update("environment_failures", [len(collection.errors)])
        for name, count in collection.failures.items():
            self.counts.update(f"reward_failures/{name}", [count])
        self.counts.update("episodes", [len(scored)])
        for metric in self.custom:
            self._feed(metric, rollout)

    def compute(self) -> dict[str, float]:
        return {name: float(x) for name, x in self._results() if name.startswith("metrics/") or not isnan(x)}

    def _results(self) -> Iterator[tuple[str, Any]]:
        yield "reward", self.reward.compute()
        yield from self.means.compute().items()
        yield "entropy", self.entropy.compute() if self.entropy.count else nan
        yield from self.counts.compute().items()
        for name, metric in zip(self._names, self.custom, strict=True):
            result = metric.compute()
            parts = {f"{name}/{key}": x for key, x in result.items()} if isinstance(result, Mapping) else {name: result}
            for key, value in parts.items():
                require(
                    isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1),
                    f"The metric {key!r} must compute one number, or a dict of them. It gave {value!r:.80}.",
                )
                yield f"metrics/{key}", value

    def _feed(self, metric: Metric, rollout: Rollout) -> None:
        """Update one of the user's metrics. Only one of the user's own making needs padded tables."""
        inputs = {name: _input(rollout, name) for name in arguments_of(metric) if name in self.inputs}
        if type(metric) is MaskedKL:
            inputs["sequences"] = rollout.scored.sum()
        elif type(metric) is not MaskedEntropy:
            by_token = {name: x for name, x in inputs.items() if name not in BY_EPISODE and x is not None}
            inputs |= {name: rollout.spans.pad(flat) for name, flat in by_token.items()}
        metric.update(**inputs)

    def _can_feed(self, name: str, metric: Metric) -> bool:
        required = [argument for argument, needed in arguments_of(metric).items() if needed]
        for argument in required:
            require(
                argument in INPUTS + TRAINING_INPUTS,
                f"The metric {name!r} takes {argument!r} in its update, which nothing supplies. It can name "
                f"{', '.join(INPUTS)}, and in training {', '.join(TRAINING_INPUTS)}.",
            )
        return set(required) <= set(self.inputs)


class TrainingStatistics(Statistics):
    """The statistics of one rollout. `assign_credit` feeds the entropy threshold, which also steers the update."""

    inputs = INPUTS + TRAINING_INPUTS

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.entropy_threshold = QuantileThreshold(1 - settings.top_entropy_fraction)
        self.kl = MaskedKL("kl", per="sequence")
        self.logprob_gap = MaskedKL("abs")
        self.sources: Any = nn.ModuleList()  # those of each named source, as it first comes
        self._source_names: list[str] = []

    def update(self, rollout: Rollout, collection: Collection) -> None:
        self._update(rollout, collection)
        for name, value in difficulty([*rollout.episodes, *collection.dropped], self._settings.pass_reward).items():
            self.means.update(name, [value])
        for name in dict.fromkeys(filter(None, (episode.sample.source for episode in rollout.episodes))):
            if name not in self._source_names:
                self._source_names.append(name)
                self.sources.append(TrainingStatistics(self._settings).to(self.reward.device))
                self.sources[-1].reset()
            part = rollout.select([row for row, each in enumerate(rollout.episodes) if each.sample.source == name])
            errors = [episode.error for episode in part.episodes if episode.error is not None]
            self.sources[self._source_names.index(name)]._update(part, Collection(errors=errors))

    def update_staleness(self, rollout: Rollout, step: int) -> None:
        versions = [turn.versions for episode in rollout.episodes for turn in episode.steps if turn.versions]
        self.means.update("staleness", [step * len(each) - sum(each) for each in versions], sum(map(len, versions)))

    def _update(self, rollout: Rollout, collection: Collection) -> None:
        super().update(rollout, collection)
        flat = rollout.flat
        mask, old, sampled = flat.mask, flat.old_logprobs, flat.sampler_logprobs
        self.counts.update("unmatched_steps", [episode.unmatched for episode in rollout.episodes])
        if old is not None:
            self.logprob_gap.update(old, sampled, mask & ~old.isnan() & ~sampled.isnan())
        if flat.ref_logprobs is not None and not self._settings.pair_loss:  # Only the policy's own draws estimate a KL.
            self.kl.update(flat.logprobs, flat.ref_logprobs, mask, rollout.scored.sum())
        rewarded = any(episode.score is not None for episode in rollout.episodes)
        if rewarded and len(rollout.group_ids.unique()) < len(rollout.episodes):
            self.means.update("equal_groups", equal_groups(rollout, self._settings.advantage.credit).tolist())
        if mask.any() and flat.values is not None and flat.returns is not None:
            self.means.update("explained_variance", [explained_variance(flat.values, flat.returns, mask).item()])

    def compute(self) -> dict[str, float]:
        gaps = {"kl": self.kl, "logprob_gap": self.logprob_gap}  # in which a NaN is news
        results = super().compute() | {name: float(metric.compute()) for name, metric in gaps.items() if metric.count}
        for source, own in zip(self._source_names, self.sources, strict=True):
            results |= {f"{source}/{name}": x for name, x in own.compute().items()} if own.reward.update_called else {}
        return results

    def _results(self) -> Iterator[tuple[str, Any]]:
        yield from super()._results()
        yield "reward_std", self.reward.deviation()
        yield "entropy_threshold", self.entropy_threshold.compute() if self.entropy_threshold.update_called else nan


class EvaluationStatistics(Statistics):
    """The statistics of a whole validation or test set."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.reset()

    def reset(self) -> None:
        self.pass_at_k: Any = nn.ModuleList()
        self._passing: list[str | None] = []  # the reward that each of those is for, or `None` for the total
        self._judges: set[str] = set()
        self._several = False  # whether any episode had several rewards
        self._outcomes: list[PromptOutcome] = []
        super().reset()

    def update(self, rollout: Rollout, collection: Collection) -> None:
        super().update(rollout, collection)
        for judges in map(judges_of, filter(finished, rollout.episodes)):
            self._judges.update(judges)
            self._several |= len(judges) > 1
        self._outcomes += map(self._outcome, by_prompt(rollout.episodes))
        for name in dict.fromkeys([None, *(name for episode in rollout.episodes for name in episode.rewards)]):
            if name not in self._passing:
                self._add_pass_at_k(name)
        for name, metric in zip(self._passing, self.pass_at_k, strict=True):
            scores = [_passing_score(episode, name) for episode in rollout.episodes]
            metric.update(rollout.flat.rewards.new_tensor(scores), rollout.group_ids)

    def compute(self) -> dict[str, float]:
        return dict(sorted(super().compute().items(), key=lambda item: not item[0].startswith(("reward", "pass"))))

    def outcomes(self, relative: bool) -> list[PromptOutcome]:
        """Return how each prompt went, with a pass rate for whatever has a pass@k."""
        shown = self._shown()
        return [
            replace(
                outcome,
                pass_rate=outcome.pass_rate if None in shown else None,
                pass_rates={name: rate for name, rate in outcome.pass_rates.items() if name in shown},
                relative=relative,
            )
            for outcome in self._outcomes
        ]

    def _results(self) -> Iterator[tuple[str, Any]]:
        yield from super()._results()
        yield "reward_se", self.reward.standard_error()
        if groups := [outcome.rewards for outcome in self._outcomes if outcome.rewards]:
            _, low, high = intervals.mean(groups)
            yield from {"reward_low": low, "reward_high": high}.items()
        shown = self._shown()
        for name, metric in zip(self._passing, self.pass_at_k, strict=True):
            if name in shown:
                label = f"pass_at_{metric.k}" if name is None else f"pass_at_{metric.k}/{name}"
                yield label, metric.compute()
                yield f"{label}_se", metric.standard_error()

    def _shown(self) -> set[str | None]:
        """Return the rewards whose passes are counted, with `None` for the total."""
        # A total of several rewards can reach 1 on format alone, so only the user can say what passes there.
        given = self._settings.pass_reward
        if self._several or isinstance(given, dict):
            return {*self._judges, None} if isinstance(given, int | float) else {*self._judges}
        return {None}

    def _outcome(self, episodes: list[Episode]) -> PromptOutcome:
        sample = episodes[0].sample
        names = dict.fromkeys(name for episode in episodes for name in episode.rewards)
        return PromptOutcome(
            # A sample of the user's own making has no fingerprint.
            fingerprint=crc32(ascii(sample.prompt).encode()) if sample.fingerprint is None else sample.fingerprint,
            rewards=[float(episode.total_reward) for episode in episodes if episode.total_reward is not None],
            id=sample.id if isinstance(sample.id, int) else str(sample.id),
            source=sample.source,
            pass_rate=self._pass_rate(episodes, None),
            pass_rates={name: rate for name in names if (rate := self._pass_rate(episodes, name)) is not None},
            played=len(episodes),
            cut_off=sum(episode.truncated for episode in episodes),
            judges=sorted({name for episode in filter(finished, episodes) for name in judges_of(episode)}),
        )

    def _pass_rate(self, episodes: list[Episode], name: str | None) -> float | None:
        bar = np.float32(passing_bar(self._settings.pass_reward, name))  # Pass@k compares in fp32 too.
        scores = [np.float32(_passing_score(episode, name)) for episode in episodes]
        passed = [bool(score >= bar) for score in scores if not isnan(score)]
        return fmean(passed) if passed else None

    def _add_pass_at_k(self, name: str | None) -> None:
        samples, passing = self._settings.val_samples, passing_bar(self._settings.pass_reward, name)
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}) if samples > 1 else []:
            self._passing.append(name)
            with self.reward.device:
                self.pass_at_k.append(PassAtK(k, passing, sync_on_compute=False))


def arguments_of(metric: Any) -> dict[str, bool]:
    """Return the arguments that a metric's `update` names, each with whether it is required."""
    parameters = inspect.signature(metric.update).parameters.values()
    return {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _input(rollout: Rollout, name: str) -> Any:
    """Return what a metric gets under this name, before any padding."""
    if name in BY_EPISODE:
        return {"rollout": rollout, "scores": _scores(rollout), "group_ids": rollout.group_ids}[name]
    return getattr(rollout.flat, name.removeprefix("logits_or_"))


def _scores(rollout: Rollout) -> Tensor:
    totals = [nan if episode.total_reward is None else episode.total_reward for episode in rollout.episodes]
    return torch.tensor(totals, dtype=torch.float32, device=rollout.group_ids.device)


def _passing_score(episode: Episode, name: str | None) -> float:
    """Return one of its rewards, or its total. A forfeited episode passes nothing, however low the bar."""
    reward = episode.total_reward if name is None else episode.rewards.get(name)
    return nan if reward is None else -inf if episode.forfeited else reward
