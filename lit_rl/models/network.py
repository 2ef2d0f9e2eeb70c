"""A language model that scores episodes. The policy, the critic and the reference are each one of these."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from lit_rl.backends.hooks import hooked
from lit_rl.backends.protocol import Backend, Forwards, LogitShape
from lit_rl.backends.tree import PrefixTree
from lit_rl.functional import entropy_from_logits
from lit_rl.models.attention import hidden_states, layout_attention, standing_in
from lit_rl.models.lora import unwrap
from lit_rl.models.padded import distinct, forward_padded
from lit_rl.models.precision import fp32_layers
from lit_rl.types import Episode

HOOKED_HEAD_LOGITS = 2**26  # at a time


class Scores(NamedTuple):
    """fp32 numbers for each action token of some episodes, in order. What wasn't asked for is `None`."""

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    values: Tensor | None = None


class ValueHead(nn.Module):
    """A linear read-out that starts at zero. Normalising its input lets one learning rate suit any model."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, dtype=torch.float32, device=device))
        self.bias = nn.Parameter(torch.zeros(1, dtype=torch.float32, device=device))

    def forward(self, hidden: Tensor) -> Tensor:
        normalised = partial(nn.functional.layer_norm, normalized_shape=hidden.shape[-1:])
        # Language models have a few huge features, which would drown the others unless squashed.
        features = normalised(normalised(hidden.float()).tanh())
        return (features * self.weight).sum(dim=-1) + self.bias


class Network(nn.Module):
    """A transformers or peft model, always without dropout, and perhaps a value head.

    Args:
        model: The language model.
        backend: What runs the tuned path.
        tuned: Whether to score on the tuned path.
        value_head: Whether to estimate values.
        recompute: Whether to recompute each block's activations in backward instead of keeping them.
    """

    def __init__(
        self, model: Any, backend: Backend, tuned: bool, value_head: bool = False, recompute: bool = False
    ) -> None:
        super().__init__()
        self.model = model
        self.backend = backend
        self.tuned = tuned
        self.recompute = recompute
        head = unwrap(model).get_output_embeddings().weight
        self.value_head = ValueHead(head.shape[1], head.device) if value_head else None
        self.eval()

    def train(self, mode: bool = True) -> Self:
        # Dropout would score another distribution than the one that was sampled.
        return super().train(False)

    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.model)

    def forward(
        self,
        episodes: Sequence[Episode],
        temperature: float = 1.0,
        *,
        logprobs: bool = True,
        entropy: bool = False,
        autocast: torch.dtype | None = None,
        pad_to: int | None = None,
    ) -> Scores:
        """`pad_to` is for the start-up check. By default, a packed row is padded as the back end likes."""
        episodes = [sequence for episode in episodes for sequence in episode.sequences]
        model = unwrap(self.model)
        device = model.get_output_embeddings().weight.device
        # Autocast's cache would keep casts of weights that have since been updated.
        with (
            standing_in(self._stand_ins(model, autocast)),
            torch.autocast(device.type, autocast, enabled=bool(autocast), cache_enabled=False),
        ):
            if not self.tuned:
                logits, hidden = forward_padded(model, episodes, device)
                tokens = torch.tensor([token for episode in episodes for token in episode.action_ids], device=device)
                scores = _from_logits(logits.float() / temperature, tokens, entropy) if logprobs else (None, None)
                return Scores(scores[0], scores[1], self._values(hidden))
            hidden, tokens, index = self._forward_packed(model, episodes, device, pad_to or self.backend.length_unit)
            scores = self._score(model, hidden, tokens, temperature, entropy) if logprobs else (None, None)
            return Scores(*(x if x is None else x.index_select(0, index) for x in (*scores, self._values(hidden))))

    def _forward_packed(
        self, model: Any, episodes: Sequence[Episode], device: torch.device, unit: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The head's input and the token for each distinct action, and which of those each action token is."""
        # An episode's last token predicts nothing, so it isn't fed.
        tree = PrefixTree([episode.prompt_ids + episode.context_ids[:-1] for episode in episodes])
        actions = [
            action
            for episode, path in zip(episodes, tree.paths, strict=True)
            for action in compress(
                zip(path[len(episode.prompt_ids) - 1 :], episode.context_ids, strict=True), episode.action_mask
            )
        ]
        unique, index = distinct(actions, device)
        places, tokens = torch.tensor(unique, device=device).T
        tree.read = sorted({place for place, _ in unique})
        tree.pad(unit)
        return hidden_states(model, self.backend.tree(tree)).index_select(0, places), tokens, index

    def _score(
        self, model: Any, hidden: Tensor, tokens: Tensor, temperature: float, entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        head, shape = model.get_output_embeddings(), LogitShape.of(model)
        if not hooked(head):
            return self.backend.score(head, shape, hidden, tokens, temperature, entropy)

        def by_calling_it(hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
            return _from_logits(shape.apply(head(hidden).float(), temperature), tokens, entropy)

        size = max(1, HOOKED_HEAD_LOGITS // len(head.weight))
        run = partial(checkpoint, by_calling_it, use_reentrant=False) if len(hidden) > size else by_calling_it
        logprobs, entropies = zip(*map(run, hidden.split(size), tokens.split(size)), strict=True)
        return torch.cat(logprobs), torch.cat(entropies) if entropy else None

    def _values(self, hidden: Tensor) -> Tensor | None:
        return None if self.value_head is None else self.value_head(hidden)

    def _stand_ins(self, model: Any, autocast: torch.dtype | None) -> Forwards:
        """Forwards that are faster or checkpointed. transformers checkpoints only in training mode, with dropout."""
        blocks = self.blocks()
        forwards = fp32_layers(model, autocast) | (
            self.backend.stand_ins(model, blocks, autocast) if self.tuned else {}
        )
        inner = {part: forward for part, forward in forwards.items() if part not in blocks}

        def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:  # in backward too
            with layout_attention(model) if self.tuned else nullcontext(), standing_in(inner):
                return forward(*args, **kwargs)

        for block in blocks if self.recompute and torch.is_grad_enabled() else ():
            forwards[block] = partial(checkpoint, run, forwards.get(block, block.forward), use_reentrant=False)
        return forwards


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _from_logits(logits: Tensor, tokens: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
    logprobs = logits.log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0]
    return logprobs, entropy_from_logits(logits) if with_entropy else None
