"""Decoding on the plain path, over the model's own cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from lit_rl.backends.protocol import Draws, LogitShape, Stretch
from lit_rl.keys import Key
from lit_rl.models.attention import standing_in
from lit_rl.models.layers import cached_bytes
from lit_rl.models.padded import distinct, encode, keeping, pad
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.routers import recording
from lit_rl.models.seeing import position_shift, seeing
from lit_rl.samplers.decoders import divide_memory, last_position, read_draws, uniforms_for
from lit_rl.samplers.turn import Turn


class PlainDecoder:
    """Uses the model's own cache, a wave at a time. A recurrent state can't step over padding, so none joins late."""

    width = 1
    fits = True

    def __init__(self, policy: PolicyCopy) -> None:
        self._model = policy.model
        self._backend = policy.backend
        self._device = policy.backend.device
        self.most_rows, memory = divide_memory(policy)
        self._budget = memory / max(1, cached_bytes(self._model.config, self._model.dtype.itemsize))
        self._forwards = self._backend.decoding_stand_ins(self._model, (), policy.may_copy)
        self._last_position = last_position(self._model)
        self._lengths: list[tuple[int, int]] = []  # of the next wave's given tokens, and of its turns
        self._wave: list[Turn] = []
        self._cache: Any = None

    def admit(self, turn: Turn, ahead: int) -> bool:
        lengths = [*self._lengths, (len(turn.request.prompt) + len(turn.request.context), turn.room)]
        if self._wave or (self._lengths and len(lengths) * sum(map(max, zip(*lengths, strict=True))) > self._budget):
            return False
        self._lengths = lengths
        return True

    def reserve(self, turns: Sequence[Turn], ahead: int) -> None:
        pass  # a wave has room for all of its turns

    def decode(self, turns: Sequence[Turn], passes: int) -> tuple[int, int]:
        draws: list[Draws] = []
        with standing_in(self._forwards):
            for uniforms in uniforms_for(turns, passes, len(turns), self._device):
                logits = (
                    self._feed(draws[-1][0]) if draws else self._resume(turns) if self._wave else self._begin(turns)
                )
                draws.append(self._backend.draw(logits, LogitShape(), uniforms, turns[0].drawing))
        count = sum(read_draws(turns, draws))
        self._wave = list(turns)
        self._lengths = []
        if all(turn.stop_reason for turn in turns):
            self._wave, self._cache = [], None
        return count, count

    def forget(self, episode: Key) -> None:
        pass

    def _begin(self, turns: Sequence[Turn]) -> Tensor:
        unique, index = distinct([turn.request.input for turn in turns], self._device)
        self._encoded: Tensor | None = None
        if self._model.config.is_encoder_decoder:
            self._encoded, self._mask = encode(self._model, unique, self._device)
            ids = torch.full((len(unique), 1), self._model.config.decoder_start_token_id, device=self._device)
        else:
            ids, self._mask = pad([each.ids for each in unique], self._device, side="left")
        ends = [(1 + row) * ids.shape[1] for row in range(len(unique))]
        stretches = (Stretch(each, 0, np.arange(end - len(each), end)) for each, end in zip(unique, ends, strict=True))
        with seeing(self._model, stretches, ids.shape):
            logits = self._forward(ids)
        self._shifts = torch.tensor([[position_shift(self._model, each)] for each in unique], device=self._device)
        self._select(index)
        return logits[index]

    def _resume(self, turns: Sequence[Turn]) -> Tensor:
        if len(turns) < len(self._wave):
            places = {turn: place for place, turn in enumerate(self._wave)}
            self._select(torch.tensor([places[turn] for turn in turns], device=self._device))
        return self._feed(torch.tensor([turn.tokens[-1] for turn in turns], device=self._device))

    def _feed(self, tokens: Tensor) -> Tensor:
        if self._encoded is None:
            self._mask = torch.cat([self._mask, self._mask.new_ones(len(tokens), 1)], dim=1)
        return self._forward(tokens[:, None], self._shifts)

    def _select(self, index: Tensor) -> None:
        self._cache.reorder_cache(index)
        self._mask, self._shifts = self._mask[index], self._shifts[index]
        self._encoded = None if self._encoded is None else self._encoded[index]

    def _forward(self, ids: Tensor, shifts: Tensor | int = 0) -> Tensor:
        inputs: dict[str, Any]
        if self._encoded is None:
            positions = (self._mask.cumsum(dim=1) - 1).clamp(0, self._last_position)[:, -ids.shape[1] :] + shifts
            # An index, since the slice for `logits_to_keep=1` makes a CPU copy the head's weights for every row.
            last = torch.full((1,), ids.shape[1] - 1, device=self._device)
            inputs = {"input_ids": ids, "position_ids": positions, **keeping(self._model, last)}
            inputs |= recording(self._model, False)
        else:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(self._encoded)}
        output = self._model(**inputs, attention_mask=self._mask, cache=self._cache, use_cache=True)
        self._cache = output.cache
        return output.logits[:, -1]
