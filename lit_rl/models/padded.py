"""Padded batches through the model's own forward. That suits any model, and checks the tuned path."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from lit_rl.backends.transfer import to_device
from lit_rl.models.routers import recording
from lit_rl.types import Episode


class Pass(NamedTuple):
    """A model's forward pass over some episodes, padded or packed.

    Attributes:
        outputs: The model's.
        paths: For each episode, the places of its tokens among all that were fed.
        hidden: The head's input before each of `tokens`.
        tokens: The actions to score.
        fan_out: Which of those each action token is, if episodes share some.
        logits: The head's output for `hidden`, if it has run.
    """

    outputs: Any
    paths: Sequence[Any]
    hidden: Tensor
    tokens: Tensor
    fan_out: Tensor | None = None
    logits: Tensor | None = None


def pad(
    rows: Sequence[Sequence[int]], device: torch.device, side: Literal["left", "right"] = "right"
) -> tuple[Tensor, Tensor]:
    """Ids and a mask that comes from their lengths. Any id will do for padding, so it is 0."""
    width = max(map(len, rows))
    filled = [
        [*row, *[0] * (width - len(row))] if side == "right" else [*[0] * (width - len(row)), *row] for row in rows
    ]
    lengths = to_device([len(row) for row in rows], device)
    mask = torch.arange(width, device=device) < lengths[:, None]
    return to_device(filled, device), mask if side == "right" else mask.flip(1)


def distinct(rows: Sequence[tuple[int, ...]], device: torch.device) -> tuple[list[tuple[int, ...]], Tensor]:
    """The distinct rows, and the index that fans them out again."""
    places = {row: place for place, row in enumerate(dict.fromkeys(rows))}
    return list(places), torch.tensor([places[row] for row in rows], device=device)


def encode(model: Any, prompts: Sequence[tuple[int, ...]], device: torch.device) -> tuple[Tensor, Tensor]:
    """An encoder's output and mask for each prompt, from one pass over each distinct one."""
    unique, index = distinct(prompts, device)
    ids, mask = pad(unique, device)
    return model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state[index], mask[index]


def forward_padded(model: Any, episodes: Sequence[Episode], device: torch.device, head: bool, routers: bool) -> Pass:
    """The whole model, or without `head` all but that, on a row for each episode."""
    seq2seq = model.config.is_encoder_decoder
    openings = [(model.config.decoder_start_token_id,) if seq2seq else e.prompt_ids for e in episodes]
    pairs = list(zip(openings, episodes, strict=True))
    rows = [(*opening, *e.context_ids[:-1]) for opening, e in pairs]
    ids, mask = pad(rows, device)
    acting = [(*[0] * (len(opening) - 1), *e.action_mask) for opening, e in pairs]
    tokens = to_device([token for episode in episodes for token in episode.action_ids], device)
    paths = [range(row * ids.shape[1], row * ids.shape[1] + len(fed)) for row, fed in enumerate(rows)]
    inputs: dict[str, Any] = {"use_cache": False, **recording(model, routers)}
    if not head:  # no token sees the padding after it, and a mask would take tokens × tokens
        outputs = model.base_model(input_ids=ids, **inputs)
        places = to_device([*chain.from_iterable(map(compress, paths, acting))], device)
        return Pass(outputs, paths, outputs.last_hidden_state.flatten(0, 1).index_select(0, places), tokens)
    keep = pad(acting, device)[0].bool()
    if seq2seq:
        encoded, encoder_mask = encode(model, [e.prompt_ids for e in episodes], device)
        inputs |= {
            "encoder_outputs": BaseModelOutput(encoded),
            "attention_mask": encoder_mask,
            "decoder_input_ids": ids,
        }
    else:
        positions = torch.arange(ids.shape[1], device=device).expand_as(ids)
        inputs |= {"input_ids": ids, "attention_mask": mask, "position_ids": positions, **keeping(model, keep)}
    seen: list[Tensor] = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        outputs = model(**inputs)
    hidden, logits = (x if outputs.logits.ndim == 2 else x[keep] for x in (seen[-1], outputs.logits))
    return Pass(outputs, paths, hidden, tokens, logits=logits)


def keeping(model: Any, places: Tensor) -> dict[str, Tensor]:
    """The argument that spares the head all but these places, if the model takes it."""
    return {"logits_to_keep": places} if model._supports_logits_to_keep() else {}
