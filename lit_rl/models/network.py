"""A language model that scores episodes. The policy, the critic and the reference are each one of these."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from lit_rl.functional import entropy_from_logits
from lit_rl.models.allocator import release_freed_memory
from lit_rl.models.attention import hidden_states, layout_attention
from lit_rl.models.blocks import fused_block, fused_embedding
from lit_rl.models.head import score_tokens
from lit_rl.models.lora import unwrap
from lit_rl.models.packing import PackedRow
from lit_rl.models.padded import distinct, forward_padded
from lit_rl.types import Episode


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
        tuned: Whether to score on the tuned path.
        value_head: Whether to estimate values.
        recompute: Whether to recompute each block's activations in backward instead of keeping them.
    """

    def __init__(self, model: Any, tuned: bool, value_head: bool = False, recompute: bool = False) -> None:
        super().__init__()
        self.model = model
        self.tuned = tuned
        self.recompute = recompute
        head = unwrap(model).get_output_embeddings().weight
        self.value_head = ValueHead(head.shape[1], head.device) if value_head else None
        self.eval()

    def train(self, mode: bool = True) -> Self:
        # Dropout would score another distribution than the one that was sampled.
        return super().train(False)

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def forward(
        self,
        episodes: Sequence[Episode],
        temperature: float = 1.0,
        *,
        logprobs: bool = True,
        entropy: bool = False,
        autocast: torch.dtype | None = None,
    ) -> Scores:
        model = unwrap(self.model)
        device = model.get_output_embeddings().weight.device
        # Autocast's cache would keep casts of weights that have since been updated.
        with (
            _standing_in(self._stand_ins(model, fuse=self.tuned and autocast != torch.float16)),
            torch.autocast(device.type, autocast, enabled=bool(autocast), cache_enabled=False),
        ):
            if not self.tuned:
                logits, hidden = forward_padded(model, episodes, device)
                tokens = torch.tensor([token for episode in episodes for token in episode.action_ids], device=device)
                scores = _from_logits(logits.float() / temperature, tokens, entropy) if logprobs else (None, None)
                return Scores(scores[0], scores[1], self._values(hidden))
            hidden, tokens, index = _forward_packed(model, episodes, device)
            scores = score_tokens(model, hidden, tokens, temperature, entropy) if logprobs else (None, None)
            return Scores(*(x if x is None else x.index_select(0, index) for x in (*scores, self._values(hidden))))

    def _values(self, hidden: Tensor) -> Tensor | None:
        return None if self.value_head is None else self.value_head(hidden)

    def _stand_ins(self, model: Any, fuse: bool) -> dict[nn.Module, Callable[..., Any]]:
        """Forwards that are fused or checkpointed. transformers checkpoints only in training mode, with dropout."""
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        if self.tuned:
            gelu = partial(nn.functional.gelu, approximate="tanh")  # the same function, in one operation
            forwards = {part: gelu for part in model.modules() if type(part) is NewGELUActivation}
        gelus, blocks, embedding = dict(forwards), self.blocks(), model.get_input_embeddings()
        if self.tuned and (lookup := fused_embedding(embedding)):
            forwards[embedding] = lookup
        if fused := {block: forward for block in blocks if fuse and (forward := fused_block(block))}:
            release_freed_memory()  # their tensors are in the arena, so what lies free on the heap would stay unused
            forwards |= fused

        def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with layout_attention(model) if self.tuned else nullcontext(), _standing_in(gelus):
                return forward(*args, **kwargs)

        for block in blocks if self.recompute and torch.is_grad_enabled() else ():
            forwards[block] = partial(checkpoint, run, forwards.get(block, block.forward), use_reentrant=False)
        return forwards


@contextmanager
def _standing_in(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Only for a while, since the model may be the user's."""
    usual = {part: vars(part).get("forward") for part in forwards}
    for part, forward in forwards.items():
        vars(part)["forward"] = forward
    try:
        yield
    finally:
        for part, own in usual.items():
            del part.forward
            if own is not None:
                vars(part)["forward"] = own


def _from_logits(logits: Tensor, tokens: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
    logprobs = logits.log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0]
    return logprobs, entropy_from_logits(logits) if with_entropy else None


def _forward_packed(model: Any, episodes: Sequence[Episode], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The head's input and the token for each distinct action, and which of those each action token is."""
    # An episode's last token predicts nothing, so it isn't fed.
    row = PackedRow([episode.prompt_ids + episode.context_ids[:-1] for episode in episodes], device)
    actions = [
        action
        for episode, path in zip(episodes, row.paths, strict=True)
        for action in compress(
            zip(path[len(episode.prompt_ids) - 1 :], episode.context_ids, strict=True), episode.action_mask
        )
    ]
    unique, index = distinct(actions, device)
    places, tokens = torch.tensor(unique, device=device).T
    row.read = torch.tensor(sorted({place for place, _ in unique}), device=device)
    with layout_attention(model):
        return hidden_states(model, row.ids, row.positions, row)[0].index_select(0, places), tokens, index
