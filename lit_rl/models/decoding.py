"""Decoders: next-token logits for a wave of rows, a token at a time, on the tuned path or the plain one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from lit_rl.models.attention import hidden_states, layout_attention
from lit_rl.models.cache import Prefill, SharedPromptCache
from lit_rl.models.head import LogitShape
from lit_rl.models.padded import distinct, encode, keeping, pad

Tokens = tuple[int, ...]


class Decoder(Protocol):
    """Takes a model, each row's prompt, and the most tokens to feed at once. Logits are `[active, vocabulary]`."""

    def __init__(self, model: Any, prompts: Sequence[Tokens], token_budget: int) -> None: ...

    @staticmethod
    def cached_tokens(prompts: int, longest_prompt: int, rows: int, longest_context: int) -> int:
        """How many tokens' keys and values a wave of this shape holds."""

    def begin(self, rows: Sequence[int], contexts: Sequence[Tokens], known: Sequence[int], room: int) -> Tensor:
        """Start a turn of up to `room` tokens for these rows, and forget the others.

        A context is all that follows the row's prompt. Its first `known` tokens were fed in earlier turns.
        """

    def step(self, tokens: Tensor) -> Tensor:
        """Feed a token to each active row."""

    def keep(self, places: Sequence[int]) -> None:
        """Narrow the active rows to those in these places, in this order, until the turn ends."""


def bytes_per_token(model: Any) -> int:
    """The size of one token's keys and values, over all layers."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_dim
    return 2 * config.num_hidden_layers * width * model.dtype.itemsize


class TunedDecoder:
    """Prefills each distinct prompt once, and keeps every row's cache from turn to turn."""

    def __init__(self, model: Any, prompts: Sequence[Tokens], token_budget: int) -> None:
        self._model, self._device, self._budget = model, model.device, token_budget
        self._shape = LogitShape.of(model)
        self._last_position = getattr(model.config.get_text_config(), "max_position_embeddings", 2**31) - 1
        unique, index = distinct(prompts, self._device)
        self._cache = SharedPromptCache([len(prompt) for prompt in unique], index.tolist(), self._device)
        self._after_prompt = self._prefill(unique)[index]
        self._rows = list(range(len(prompts)))  # in the cache's order

    @staticmethod
    def cached_tokens(prompts: int, longest_prompt: int, rows: int, longest_context: int) -> int:
        return prompts * longest_prompt + rows * longest_context

    def begin(self, rows: Sequence[int], contexts: Sequence[Tokens], known: Sequence[int], room: int) -> Tensor:
        places = {row: place for place, row in enumerate(self._rows)}
        self._width = max(map(len, contexts))
        self._cache.resize([places[row] for row in rows], self._width + room)
        self._cache.grow(self._width)
        self._rows = list(rows)
        self._lengths = torch.tensor([len(context) for context in contexts], device=self._device)[:, None]
        hidden = self._after_prompt[list(rows)]
        ids, real = pad([context[start:] for context, start in zip(contexts, known, strict=True)], self._device)
        columns = self._lengths - real.sum(dim=1, keepdim=True) + torch.arange(ids.shape[1], device=self._device)
        stride = max(1, self._budget // len(rows))
        for start in range(0, ids.shape[1], stride):
            span = slice(start, start + stride)
            outputs = self._feed(ids[:, span], columns[:, span])
            last = columns[:, span] == self._lengths - 1
            hidden[last.any(dim=1)] = outputs[last]
        return self._logits(hidden)

    def step(self, tokens: Tensor) -> Tensor:
        columns, self._lengths = self._lengths, self._lengths + 1
        self._width += 1
        self._cache.grow(self._width)
        return self._logits(self._feed(tokens[:, None], columns)[:, 0])

    def keep(self, places: Sequence[int]) -> None:
        # A resting row takes the place of the active row that took its own, so the fewest rows move.
        vacated = iter(sorted(set(range(len(places))) - set(places)))
        kept = set(places)
        order = [*places, *(next(vacated) if place in kept else place for place in range(len(places), len(self._rows)))]
        self._cache.reorder(order, len(places))
        self._rows = [self._rows[place] for place in order]
        self._lengths = self._lengths[list(places)]

    def _prefill(self, prompts: list[Tokens]) -> Tensor:
        """The hidden state after each prompt."""
        starts, used = [], self._budget
        for place, prompt in enumerate(prompts):
            used += len(prompt)
            if used > self._budget:
                starts.append(place)
                used = len(prompt)
        outputs = []
        for start, stop in pairwise([*starts, len(prompts)]):
            row = Prefill(self._cache, start, prompts[start:stop], self._device)
            with layout_attention(self._model):
                hidden = hidden_states(self._model, row.ids, row.positions, row)
            outputs.append(hidden[0, row.read])
        return torch.cat(outputs)

    def _feed(self, ids: Tensor, columns: Tensor) -> Tensor:
        # Rows that have finished, and padding, may run past the model's last position.
        positions = self._cache.aim(columns).clamp(max=self._last_position)
        with layout_attention(self._model):
            return hidden_states(self._model, ids, positions, self._cache)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._shape.apply_(self._model.get_output_embeddings()(hidden).float())


class PlainDecoder:
    """Uses the model's own cache. A recurrent state can't step over padding, so each turn is prefilled afresh."""

    def __init__(self, model: Any, prompts: Sequence[Tokens], token_budget: int) -> None:
        self._model, self._device, self._prompts = model, model.device, prompts
        self._last_position = getattr(model.config.get_text_config(), "max_position_embeddings", 2**31) - 1

    @staticmethod
    def cached_tokens(prompts: int, longest_prompt: int, rows: int, longest_context: int) -> int:
        return rows * (longest_prompt + longest_context)

    def begin(self, rows: Sequence[int], contexts: Sequence[Tokens], known: Sequence[int], room: int) -> Tensor:
        sequences = [self._prompts[row] + context for row, context in zip(rows, contexts, strict=True)]
        unique, index = distinct(sequences, self._device)
        self._cache: Any = None
        self._encoded: Tensor | None = None
        if self._model.config.is_encoder_decoder:
            self._encoded, self._mask = encode(self._model, unique, self._device)
            ids = torch.full((len(unique), 1), self._model.config.decoder_start_token_id, device=self._device)
        else:
            ids, self._mask = pad(unique, self._device, side="left")
        logits = self._feed(ids)
        self._select(index)
        return logits[index]

    def step(self, tokens: Tensor) -> Tensor:
        if self._encoded is None:
            self._mask = torch.cat([self._mask, self._mask.new_ones(len(tokens), 1)], dim=1)
        return self._feed(tokens[:, None])

    def keep(self, places: Sequence[int]) -> None:
        self._select(torch.tensor(places, device=self._device))

    def _select(self, index: Tensor) -> None:
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]
        self._encoded = None if self._encoded is None else self._encoded[index]

    def _feed(self, ids: Tensor) -> Tensor:
        inputs: dict[str, Any]
        if self._encoded is None:
            positions = (self._mask.cumsum(dim=1) - 1).clamp(0, self._last_position)[:, -ids.shape[1] :]
            # An index, since the slice for `logits_to_keep=1` makes a CPU copy the head's weights for every row.
            last = torch.full((1,), ids.shape[1] - 1, device=self._device)
            inputs = {"input_ids": ids, "position_ids": positions, **keeping(self._model, last)}
        else:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(self._encoded)}
        output = self._model(**inputs, attention_mask=self._mask, cache=self._cache, use_cache=True)
        self._cache = output.cache
        return output.logits[:, -1].float()
