"""The routers of a mixture of experts, and how evenly they spread an episode's tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_rl.backends.tensors import to_device

# For the families whose routers take no softmax of what transformers records as their logits.
PROBABILITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "deepseek_v3": lambda logits: logsigmoid(logits).softmax(dim=1),  # sigmoids that sum to 1
    "gemma4_text": lambda probabilities: probabilities,
}


def experts_per_token(config: Any) -> int | None:
    """Return how many experts each token goes to, or `None` for a dense model."""
    config = config.get_text_config()
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)


def asks_for_balance(config: Any) -> bool:
    return getattr(config.get_text_config(), "output_router_logits", False)


def recording(model: Any, wanted: bool) -> dict[str, bool]:
    """Return the argument that has a forward pass record the routers' logits, or not, whatever the config asks."""
    return {"output_router_logits": wanted} if wanted or asks_for_balance(model.config) else {}


def balance_losses(config: Any, logits: Sequence[Tensor], paths: Sequence[Sequence[int]]) -> Tensor:
    """Return `experts · Σ share of tokens · mean probability` for each path through the tokens of a pass.

    The sum is over experts, and both factors are means over the path and all layers. `logits` has each layer's.
    """
    normalise = PROBABILITIES.get(config.get_text_config().model_type, lambda logits: logits.softmax(dim=1))
    total: Any = 0
    for layer in logits:
        probabilities = normalise(layer.flatten(0, -2).float())
        chosen = probabilities.topk(experts_per_token(config) or 1, dim=1).indices
        total = total + torch.stack([torch.zeros_like(probabilities).scatter_(1, chosen, 1), probabilities], dim=1)
    places = to_device(np.concatenate(paths), total.device)
    parts = total.index_select(0, places).split([len(path) for path in paths])
    shares, probabilities = (torch.stack([part.mean(dim=0) for part in parts]) / len(logits)).unbind(dim=1)
    return shares.shape[1] * (shares * probabilities).sum(dim=1)
