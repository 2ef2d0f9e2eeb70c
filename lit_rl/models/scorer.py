"""A language model that scores episodes. The policy, the critic and the reference are each one of these."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from lit_rl.backends.hooks import hooked
from lit_rl.backends.protocol import Backend, Forwards, Layout, LogitShape, Stretch
from lit_rl.backends.tensors import to_device
from lit_rl.errors import require
from lit_rl.functional import entropy_from_logits
from lit_rl.models.attention import layout_attention, run_body, standing_in
from lit_rl.models.layers import has_states
from lit_rl.models.lora import unwrap
from lit_rl.models.packing import Pack
from lit_rl.models.padded import Pass, forward_padded
from lit_rl.models.precision import fp32_layers
from lit_rl.models.routers import balance_losses
from lit_rl.models.saving import Saving, recomputed, sliced_mlps
from lit_rl.models.seeing import seeing, two_way_runs
from lit_rl.models.vocabulary import require_known
from lit_rl.types import Episode

HOOKED_HEAD_LOGITS = 2**26  # at a time


class Scores(NamedTuple):
    """fp32 numbers for each action token of some episodes, in order. What wasn't asked for is `None`."""

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    values: Tensor | None = None
    router_balance: Tensor | None = None  # its episode's, at each token
    merged_logprobs: Tensor | None = None  # as `logprobs`, but at any of the given `ends`, that of all of them together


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


class TokenScorer(nn.Module):
    """A transformers or peft model, always without dropout, and perhaps a value head."""

    routers = False  # whether to find each episode's balance loss
    limits: Sequence[int] = ()  # The most tokens that fit with each `Saving` but the last. More take the next one.

    def __init__(
        self, model: Any, backend: Backend, tuned: bool, value_head: bool = False, recompute: bool = False
    ) -> None:
        super().__init__()
        self.model = model
        self.backend = backend
        self.tuned = tuned
        self.packed = tuned and not has_states(model.config)  # A recurrence would cross episodes in a shared row.
        self.recompute = recompute  # each block's activations, in backward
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
        episodes: Sequence[Episode] | Pack,
        temperature: float = 1.0,
        *,
        logprobs: bool = True,
        entropy: bool = False,
        autocast: torch.dtype | None = None,
        pad_to: int | None = None,
        ends: Sequence[int] | None = None,
    ) -> Scores:
        """Score the episodes' actions. A packed row is padded to a multiple of `pad_to`, or as the back end likes."""
        pack, model = Pack.of(episodes), unwrap(self.model)
        device = model.get_output_embeddings().weight.device
        require_known(model, [pack.largest_token])
        layout = self._layout(pack, pad_to or self.backend.length_unit) if self.packed else None
        tokens = pack.padded_tokens if layout is None else layout.ids.numel()
        saving = Saving.needed(tokens, self.recompute, self.limits)
        # Autocast's cache would keep casts of weights that have since been updated.
        with (
            standing_in(self._stand_ins(model, autocast, saving)),
            torch.autocast(device.type, autocast, enabled=bool(autocast), cache_enabled=False),
        ):
            if layout is None:
                run = forward_padded(model, pack.sequences, device, head=not self.tuned, routers=self.routers)
            else:
                run = self._forward_packed(model, pack, layout)
            chosen, entropies = self._score(model, run, temperature, entropy) if logprobs else (None, None)
            values = self._values(model, run.hidden)
            actions = pack.actions if layout is None else pack.packed.tokens
            merged = None if ends is None else self._merge(model, run, temperature, ends, actions, chosen)
        distinct = Scores(chosen, entropies, values, merged_logprobs=merged)
        fanned = Scores(*(x if x is None or run.fan_out is None else x.index_select(0, run.fan_out) for x in distinct))
        return fanned._replace(router_balance=self._router_balance(run, pack.sequences))

    def _layout(self, pack: Pack, unit: int) -> Layout:
        tree = copy(pack.packed.tree)
        tree.look_ahead([two_way_runs(self.model.config, given) for given in pack.inputs])
        tree.pad(unit)
        return self.backend.tree(tree)

    def _forward_packed(self, model: Any, pack: Pack, layout: Layout) -> Pass:
        packed = pack.packed
        actions = packed.places, packed.tokens, packed.fan_out
        places, tokens, fan_out = (to_device(each, layout.ids.device) for each in actions)
        stretches = (Stretch(given, 0, path) for given, path in zip(pack.inputs, packed.tree.paths, strict=True))
        with seeing(model, stretches, layout.ids.shape):
            outputs = run_body(model, layout, self.routers)
        return Pass(outputs, packed.tree.paths, outputs.last_hidden_state[0].index_select(0, places), tokens, fan_out)

    def _score(self, model: Any, run: Pass, temperature: float, entropy: bool) -> tuple[Tensor, Tensor | None]:
        if run.logits is not None:
            return _from_logits(run.logits.float() / temperature, run.tokens, entropy)
        head, shape, hidden, tokens = model.get_output_embeddings(), LogitShape.of(model), run.hidden, run.tokens
        if not hooked(head):
            return self.backend.score(head, shape, hidden, tokens, temperature, entropy)

        def by_calling_it(hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
            return _from_logits(shape.apply(head(hidden).float(), temperature), tokens, entropy)

        size = max(1, HOOKED_HEAD_LOGITS // len(head.weight))
        score = partial(checkpoint, by_calling_it, use_reentrant=False) if len(hidden) > size else by_calling_it
        logprobs, entropies = zip(*map(score, hidden.split(size), tokens.split(size)), strict=True)
        return torch.cat(logprobs), torch.cat(entropies) if entropy else None

    def _values(self, model: Any, hidden: Tensor) -> Tensor | None:
        """Add up the value head's estimate and a reward model's own score of the prefix, whichever there are."""
        values = None if self.value_head is None else self.value_head(hidden)
        if not hasattr(model, "score"):
            return values
        scores = (hidden.float() * model.score).sum(dim=-1)  # A matrix product would be rounded by autocast.
        return scores if values is None else scores + values

    def _merge(
        self, model: Any, run: Pass, temperature: float, ends: Sequence[int], actions: np.ndarray, logprobs: Any
    ) -> Tensor:
        """Give any action that is one of the `ends` the probability of them all. The head runs again only there."""
        places = np.flatnonzero(np.isin(actions, ends))
        if not len(places):
            return logprobs
        rows, tokens = (to_device(x, logprobs.device) for x in (places.repeat(len(ends)), np.tile(ends, len(places))))
        logits = None if run.logits is None else run.logits[rows]
        again = run._replace(hidden=run.hidden[rows], logits=logits, tokens=tokens)
        each = self._score(model, again, temperature, entropy=False)[0].view(len(places), len(ends))
        return logprobs.index_put((rows[:: len(ends)],), each.logsumexp(dim=1))

    def _router_balance(self, run: Pass, episodes: Sequence[Episode]) -> Tensor | None:
        if not self.routers:
            return None
        logits = getattr(run.outputs, "router_logits", None) or ()
        require(logits, f"{type(unwrap(self.model)).__name__} records no router's logits. Remove RouterBalance.")
        losses = balance_losses(self.model.config, logits, run.paths)
        return torch.cat([loss.expand(each.action_length) for loss, each in zip(losses, episodes, strict=True)])

    def _stand_ins(self, model: Any, autocast: torch.dtype | None, saving: Saving) -> Forwards:
        """Return faster or checkpointed forwards. transformers checkpoints only in training mode, with dropout."""
        blocks = self.blocks()
        forwards = fp32_layers(model, autocast)
        if self.tuned:
            forwards |= self.backend.stand_ins(model, blocks, autocast)
        for block in blocks if saving >= Saving.SLICE else ():
            forwards |= sliced_mlps(block, forwards)
        inner = {part: forward for part, forward in forwards.items() if part not in blocks}

        def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:  # in backward too
            with layout_attention(model) if self.packed else nullcontext(), standing_in(inner):
                return forward(*args, **kwargs)

        for block in blocks if saving and torch.is_grad_enabled() else ():
            forwards[block] = partial(recomputed, partial(run, forwards.get(block, block.forward)), saving)
        return forwards


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _from_logits(logits: Tensor, tokens: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
    logprobs = logits.log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0]
    return logprobs, entropy_from_logits(logits) if with_entropy else None
