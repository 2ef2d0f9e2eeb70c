"""Statistics of episodes' total rewards. Each takes whole groups, in which NaN marks an unscored episode."""

from typing import Any

import torch
from torch import Tensor

from lit_rl.errors import require
from lit_rl.functional.evaluation import pass_at_k
from lit_rl.functional.masks import unit_for_squares
from lit_rl.metrics.base import Float32Metric


class PromptMetric(Float32Metric):
    """Keeps a number for each prompt. A prompt's episodes are alike, so standard errors are over those."""

    higher_is_better = True

    def __init__(self, quantity: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._prompts_name = f"{quantity}_by_prompt"  # as in `RunningMean`
        self.add_state(self._prompts_name, [], dist_reduce_fx="cat")

    def standard_error(self) -> Tensor:
        """Return the standard error over prompts, or NaN for fewer than two."""
        with self.sync_context(should_sync=self.sync_on_compute):
            values = self._seen(self._prompts_name)
            return _deviation(values) / (len(values) - 1) ** 0.5 if len(values) > 1 else values.new_full((), torch.nan)

    def _add(self, by_prompt: Tensor) -> None:
        getattr(self, self._prompts_name).append(by_prompt[~by_prompt.isnan()].to(self.dtype))


class MeanReward(PromptMetric):
    """The mean reward of the scored episodes, or NaN if there are none.

    Args:
        kwargs: The options of `torchmetrics.Metric`.

    Examples:
        >>> MeanReward()(torch.tensor([1.0, 0.0, torch.nan, 0.5]), torch.tensor([0, 0, 1, 1]))
        tensor(0.5000)
    """

    rewards: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("reward", **kwargs)
        self.add_state("rewards", [], dist_reduce_fx="cat")

    def update(self, scores: Tensor, group_ids: Tensor) -> None:
        """Take two tensors of `[episodes]`."""
        scores = scores.detach().to(self.dtype)
        self.rewards.append(scores[~scores.isnan()])
        self._add(_by_group(scores, group_ids).nanmean(dim=1))

    def compute(self) -> Tensor:
        return self._seen("rewards").mean()

    def deviation(self) -> Tensor:
        """Return the standard deviation over episodes."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return _deviation(self._seen("rewards"))


class PassAtK(PromptMetric):
    """The unbiased chance that one of k episodes of a prompt is correct. A prompt with fewer scored ones is left out.

    Args:
        k: The number of tries.
        pass_reward: The reward at which an episode is correct.
        kwargs: The options of `torchmetrics.Metric`.

    Examples:
        >>> PassAtK(2)(torch.tensor([1.0, 0.0, 0.0, 0.0]), torch.zeros(4))
        tensor(0.5000)
    """

    def __init__(self, k: int, pass_reward: float = 1.0, **kwargs: Any) -> None:
        require(k >= 1, f"k must be at least 1, not {k}.")
        super().__init__(f"pass_at_{k}", **kwargs)
        self.k = k
        self.pass_reward = pass_reward

    def update(self, scores: Tensor, group_ids: Tensor) -> None:
        """Take two tensors of `[episodes]`."""
        groups = _by_group(scores.detach().to(self.dtype), group_ids)
        self._add(pass_at_k((~groups.isnan()).sum(dim=1), (groups >= self.pass_reward).sum(dim=1), self.k))

    def compute(self) -> Tensor:
        return self._seen(self._prompts_name).mean()


def _by_group(scores: Tensor, group_ids: Tensor) -> Tensor:
    """Lay the scores out as `[groups, episodes]`, with NaN where an episode is another group's."""
    return scores.where(group_ids.unique()[:, None] == group_ids, torch.nan)


def _deviation(values: Tensor) -> Tensor:
    shifted = values - values[:1]  # so that equal values give exactly 0
    unit = unit_for_squares(shifted.abs().sum())
    return ((shifted - shifted.mean()) / unit).square().mean().sqrt() * unit
