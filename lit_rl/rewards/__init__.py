"""Reward functions: how they are called, and the built-in ones. Importing this package doesn't import torch."""

from lit_rl.rewards.answers import MathEquivalence, exact_match, last_number
from lit_rl.rewards.classifier import Classifier
from lit_rl.rewards.form import RegexFormat, SoftLengthPenalty, missing_stop
from lit_rl.rewards.judge import Judge
from lit_rl.rewards.overlap import BLEU, ROUGE, ChrF
from lit_rl.rewards.reward import Reward, RewardError
from lit_rl.rewards.verl import VerlScore

__all__ = [
    "BLEU",
    "ROUGE",
    "ChrF",
    "Classifier",
    "Judge",
    "MathEquivalence",
    "RegexFormat",
    "Reward",
    "RewardError",
    "SoftLengthPenalty",
    "VerlScore",
    "exact_match",
    "last_number",
    "missing_stop",
]
