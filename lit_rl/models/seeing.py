"""Showing pictures to a forward pass, packed, padded or over a cache.

Hooks put the features in by place. transformers' own forward finds their places by the image token's id, and so would
fail on one that the policy has sampled.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl.backends.protocol import Stretch
from lit_rl.backends.tensors import to_device
from lit_rl.errors import require
from lit_rl.models.vision import Features, require_sight, vision_of
from lit_rl.types import ModelInput


def token_types_name(config: Any) -> str:
    """Return the argument by which a model's own forward is told which tokens are a picture's."""
    return "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"


def two_way_runs(config: Any, given: ModelInput) -> list[range]:
    """Return the runs of image tokens that see each other both ways, as Gemma 3's and the larger Gemma 4's do."""
    if not (given.media and _is_two_way(config)):
        return []
    runs = (run for places in _slots(config, given) for run in np.split(places, 1 + (np.diff(places) > 1).nonzero()[0]))
    return [range(run[0], run[-1] + 1) for run in runs]


def position_shift(model: Any, given: ModelInput) -> int:
    """Return how far M-RoPE moves the positions of the tokens that follow an input. Other models' stay in place."""
    return sum(int(features.shifts[0, -1]) for _, features in _pictures(model, given))


@contextmanager
def seeing(model: Any, stretches: Iterable[Stretch], shape: Sequence[int]) -> Iterator[None]:
    """Have the model see the pictures among the `[rows, tokens]` of one pass, and position those tokens after them."""
    stretches = [each for each in stretches if each.input.pictures]
    if not stretches:
        yield
        return
    shifts = np.zeros((4, shape[0] * shape[1]), np.int64)  # The first row is for the positions that masks are made of.
    found: dict[int, tuple[np.ndarray, Tensor]] = {}  # by first place, so that a picture which rows share comes once
    for given, first, places in stretches:
        own = np.zeros((3, len(given)), np.int64)
        for slots, features in _pictures(model, given):
            own[:, slots] += features.shifts[:, :-1]
            own[:, slots[-1] + 1 :] += features.shifts[:, -1:]
            start, stop = np.searchsorted(slots, [first, first + len(places)])
            if start < stop:
                found[places[slots[start] - first]] = places[slots[start:stop] - first], features.vectors[:, start:stop]
        shifts[1:, places] = own[:, first : first + len(places)]
    device = model.get_input_embeddings().weight.device
    with ExitStack() as hooks:
        if shifts.any():
            hooks.enter_context(_shifting(model, to_device(shifts, device).view(4, *shape)))
        if found:
            where, vectors = zip(*(found[place] for place in sorted(found)), strict=True)
            features_there = torch.cat(vectors, dim=1).to(device, non_blocking=True)
            hooks.enter_context(_inserting(model, to_device(np.concatenate(where), device), features_there, shape))
        yield


def _shifting(model: Any, shifts: Tensor) -> Any:
    def shift(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = kwargs.get("position_ids")
        positions = torch.arange(shifts.shape[-1], device=shifts.device) if given is None else given
        return args, kwargs | {"position_ids": positions + shifts}

    return model.get_decoder().register_forward_pre_hook(shift, with_kwargs=True)


@contextmanager
def _inserting(model: Any, places: Tensor, vectors: Tensor, shape: Sequence[int]) -> Iterator[None]:
    mask = places.new_zeros(shape[0] * shape[1], dtype=torch.bool).index_fill(0, places, True).view(*shape)

    def embed(_: Any, __: Any, embedded: Tensor) -> Tensor:
        return embedded.flatten(0, 1).index_copy(0, places, vectors[0].to(embedded.dtype)).view_as(embedded)

    def deepen(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"visual_pos_masks": mask, "deepstack_visual_embeds": vectors[1:].unbind()}

    def mark(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:  # A layout knows by itself who may see whom.
        return None if "layout" in kwargs else (args, kwargs | {token_types_name(model.config): mask.long()})

    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(embed))
        if len(vectors) > 1:
            hooks.enter_context(model.get_decoder().register_forward_pre_hook(deepen, with_kwargs=True))
        if _is_two_way(model.config):
            hooks.enter_context(model.base_model.register_forward_pre_hook(mark, with_kwargs=True))
        yield


def _pictures(model: Any, given: ModelInput) -> Iterator[tuple[np.ndarray, Features]]:
    """Yield the places of each picture's image tokens in an input, with their features."""
    if not given.pictures:
        return
    vision = vision_of(model)
    require_sight(vision, model.config)
    assert vision is not None
    for slots, picture in zip(_slots(model.config, given), given.pictures, strict=True):
        features = vision.features(picture)
        require(
            len(slots) == features.vectors.shape[1],
            f"A picture has {len(slots)} image tokens, but the tower of '{model.config.name_or_path}' gives it "
            f"{features.vectors.shape[1]} features. All of a run's models need processors that expand pictures alike.",
        )
        yield slots, features


def _slots(config: Any, given: ModelInput) -> Iterator[np.ndarray]:
    for item in (item for item in given.media if item.picture):
        yield item.start + np.flatnonzero(np.equal(given.ids[item.start :][: item.length], config.image_token_id))


def _is_two_way(config: Any) -> bool:
    chosen = getattr(config.get_text_config(), "use_bidirectional_attention", None)
    return config.model_type == "gemma3" or chosen == "vision"
