"""torchmetrics classes for tokens and rewards. They work alone, in a `MetricCollection`, and over several processes."""

from lit_rl.metrics.entropy import MaskedEntropy
from lit_rl.metrics.kl import MaskedKL
from lit_rl.metrics.quantile import QuantileThreshold
from lit_rl.metrics.rewards import MeanReward, PassAtK

__all__ = ["MaskedEntropy", "MaskedKL", "MeanReward", "PassAtK", "QuantileThreshold"]
