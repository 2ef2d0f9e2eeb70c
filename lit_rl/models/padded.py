"""Padded batches through the model's own forward. That suits any model, and checks the tuned path."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from lit_rl.backends.protocol import Stretch
from lit_rl.backends.tensors import to_device
from lit_rl.models.packing import before_actions
from lit_rl.models.routers import recording
from lit_rl.models.seeing import seeing
from lit_rl.types import Episode, ModelInput


class Pass(NamedTuple):
    """A model's forward pass over some episodes, padded or packed."""

    outputs: Any  # the model's
    paths: Sequence[Any]  # for each episode, the places of its tokens among all that were fed
    hidden: Tensor  # the head's input before each of `tokens`
    tokens: Tensor  # the actions to score
    fan_out: Tensor | None = None  # which of those each action token is, if episodes share some
    logits: Tensor | None = None  # the head's output for `hidden`, if it has run


def pad(
    rows: Sequence[Sequence[int]], device: torch.device, side: Literal["left", "right"] = "right"
) -> tuple[Tensor, Tensor]:
    """Return ids, and a mask that comes from their lengths. Any id will do for padding, so it is 0."""
    width = max(map(len, rows))
    ids = np.zeros((len(rows), width), np.int64)
    for filled, row in zip(ids, rows, strict=True):
        start = 0 if side == "right" else width - len(row)
        filled[start : start + len(row)] = row
    mask = torch.arange(width, device=device) < to_device([len(row) for row in rows], device)[:, None]
    return to_device(ids, device), mask if side == "right" else mask.flip(1)


def distinct(rows: Sequence[ModelInput], device: torch.device) -> tuple[list[ModelInput], Tensor]:
    """Return the distinct rows, and the index that fans them out again."""
    places = {row: place for place, row in enumerate(dict.fromkeys(rows))}
    return list(places), torch.tensor([places[row] for row in rows], device=device)


def encode(model: Any, prompts: Sequence[ModelInput], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return an encoder's output and mask for each prompt, from one pass over each distinct one."""
    unique, index = distinct(prompts, device)
    ids, mask = pad([prompt.ids for prompt in unique], device)
    return model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state[index], mask[index]


def forward_padded(model: Any, episodes: Sequence[Episode], device: torch.device, head: bool, routers: bool) -> Pass:
    """Run the whole model, or all but its `head`, on a row for each episode."""
    seq2seq = model.config.is_encoder_decoder
    openings = [(model.config.decoder_start_token_id,) if seq2seq else e.prompt_ids for e in episodes]
    pairs = list(zip(openings, episodes, strict=True))
    rows = [opening + e.context_ids[:-1] for opening, e in pairs]
    ids, mask = pad(rows, device)
    paths = [row * ids.shape[1] + np.arange(len(fed)) for row, fed in enumerate(rows)]
    predicting = [path[before_actions(e, len(opening))] for path, (opening, e) in zip(paths, pairs, strict=True)]
    places = to_device(np.concatenate(predicting), device)
    tokens = to_device(np.concatenate([step.action_ids for episode in episodes for step in episode.steps]), device)
    inputs: dict[str, Any] = {"use_cache": False, **recording(model, routers)}
    pictures = seeing(model, (Stretch(e.input, 0, path) for e, path in zip(episodes, paths, strict=True)), ids.shape)
    if not head:  # no token sees the padding after it, and a mask would take tokens × tokens
        with pictures:
            outputs = model.base_model(input_ids=ids, **inputs)
        return Pass(outputs, paths, outputs.last_hidden_state.flatten(0, 1).index_select(0, places), tokens)
    keep = mask.new_zeros(ids.numel()).index_fill(0, places, True).view_as(ids)
    if seq2seq:
        encoded, encoder_mask = encode(model, [e.prompt_input for e in episodes], device)
        inputs |= {
            "encoder_outputs": BaseModelOutput(encoded),
            "attention_mask": encoder_mask,
            "decoder_input_ids": ids,
        }
    else:
        positions = torch.arange(ids.shape[1], device=device).expand_as(ids)
        inputs |= {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **keeping(model, keep)}
    seen: list[Tensor] = []
    with pictures, model.get_output_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        outputs = model(**inputs)
    hidden, logits = (x if outputs.logits.ndim == 2 else x[keep] for x in (seen[-1], outputs.logits))
    return Pass(outputs, paths, hidden, tokens, logits=logits)


def keeping(model: Any, places: Tensor) -> dict[str, Tensor]:
    """Return the argument that spares the head all but these places, if the model takes it."""
    return {"logits_to_keep": places} if model._supports_logits_to_keep() else {}
