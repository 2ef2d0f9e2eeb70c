"""torchmetrics classes for tokens and rewards. They work alone, in a `MetricCollection`, and over several processes."""

from lit_rl.metrics.rewards import MeanReward, PassAtK
from lit_rl.metrics.tokens import MaskedEntropy, MaskedKL, QuantileThreshold

__all__ = ["MaskedEntropy", "MaskedKL", "MeanReward", "PassAtK", "QuantileThreshold"]
