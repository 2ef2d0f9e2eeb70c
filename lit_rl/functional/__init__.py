"""Pure tensor maths.

A mask is true (or non-zero) on the tokens that count. What lies outside it, NaN included, reaches neither a result nor
a gradient. Results have at least fp32's precision.
"""

from lit_rl.functional.entropy import entropy_from_logits, top_entropy_mask
from lit_rl.functional.groups import group_advantages
from lit_rl.functional.kl import kl_penalty
from lit_rl.functional.masks import masked_mean, masked_quantile, masked_whiten
from lit_rl.functional.returns import gae

__all__ = [
    "entropy_from_logits",
    "gae",
    "group_advantages",
    "kl_penalty",
    "masked_mean",
    "masked_quantile",
    "masked_whiten",
    "top_entropy_mask",
]
