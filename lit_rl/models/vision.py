"""A model's frozen vision tower at work. It turns each distinct picture into features once, for all who need them."""

from collections import ChainMap
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate, compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_rl.chat.pictures import Processor
from lit_rl.errors import require
from lit_rl.models.lora import unwrap
from lit_rl.models.precision import weight_types
from lit_rl.models.towers import vision_alone
from lit_rl.types import Picture

SPARE_BYTES = 2**28
# Another family may treat a picture's tokens in a way of its own, which would go unnoticed under mixed precision.
FAMILIES = {
    "SmolVLM": ("idefics3", "smolvlm"),
    "Qwen2.5-VL": ("qwen2_5_vl",),
    "Qwen3-VL": ("qwen3_vl", "qwen3_vl_moe"),
    "Qwen3.5": ("qwen3_5", "qwen3_5_moe"),
    "Gemma 3": ("gemma3",),
    "Gemma 4": ("gemma4",),
    "Mistral 3": ("mistral3",),
    "LLaVA": ("llava",),
}


class Features(NamedTuple):
    """What a picture's image tokens bring to a pass. It waits on the host."""

    vectors: Tensor  # `[depth, tokens, width]`: their embeddings, and then what Qwen3-VL adds after its first layers
    shifts: np.ndarray  # `[3, tokens + 1]`: how far M-RoPE moves their positions, and those of all the text after them


class Vision:
    """Runs a model's tower and projector, which reach the device with the first picture. Make it before sharding.

    A picture runs alone, so its features don't depend on its batch.

    Attributes:
        in_use: Whether a run is known to have pictures. From then on, the start-up checks cover one.
    """

    def __init__(self, model: Any, processor: Processor) -> None:
        self.processor = processor
        self.in_use = False
        self._on_host = vision_alone(model)
        self._on_device: Any = None
        self._place = torch.device("cpu"), torch.float32
        # By digest, there is a map for each rollout that may still need them, from the latest, and then the spare ones.
        self._features = ChainMap[int, Features]({}, {})

    @property
    def weights(self) -> dict[str, Tensor]:
        return dict(self._on_host.named_parameters())

    def equals(self, other: "Vision") -> bool:
        ours, theirs = self.weights, other.weights
        alike = type(self._on_host) is type(other._on_host) and ours.keys() == theirs.keys()
        return alike and all(torch.equal(weight.float(), theirs[name].float()) for name, weight in ours.items())

    def run_on(self, device: torch.device, autocast: torch.dtype | None) -> None:
        if (place := (device, tower_dtype(autocast))) != self._place:
            self._place = place
            self.release()

    def features(self, picture: Picture) -> Features:
        features = self._features[picture.digest] = self._features.get(picture.digest) or self._compute(picture)
        return features

    def forget(self, rollouts_kept: int | None = None) -> None:
        """End a rollout. Keep the features of so many of the latest, or with `None` of all those before this one.

        Of the others, the most recently used stay within `SPARE_BYTES`, for the next epoch or validation.
        """
        *rollouts, spare = self._features.maps
        kept = rollouts[1:] if rollouts_kept is None else rollouts[:rollouts_kept]
        latest = {digest: features for each in (*rollouts, spare) for digest, features in each.items()}
        sizes = accumulate(features.vectors.nbytes for features in latest.values())
        self._features.maps = [{}, *kept, dict(compress(latest.items(), (size <= SPARE_BYTES for size in sizes)))]

    def release(self) -> None:
        """Leave the device and drop all features. The next picture takes the tower's weights as they are then."""
        self._on_device = None
        self._features.maps = [{}, {}]

    @torch.inference_mode(False)
    @torch.no_grad()
    def run_tower(self, picture: Picture) -> Any:
        """Return the output of transformers' `get_image_features`."""
        device, dtype = self._place
        self._on_device = self._on_device or _copy_to(self._on_host, device, dtype)
        made, config = self.processor(picture), self._on_host.config
        inputs = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in made.tensors.items()}
        with torch.autocast(device.type, enabled=False):
            if config.model_type != "mistral3" or made.ids.count(config.image_token_id) > 1:
                return self._on_device.get_image_features(**inputs, return_dict=True)
            # transformers squeezes a lone token's axis away and fails, so a picture that small runs beside a copy.
            pair = {name: torch.cat([x, x]) for name, x in inputs.items()}
            output = self._on_device.get_image_features(**pair, return_dict=True)
            return replace(output, pooler_output=output.pooler_output[:1])

    @torch.inference_mode(False)
    def _compute(self, picture: Picture) -> Features:
        output = self.run_tower(picture)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        vectors = torch.stack([torch.cat(list(crops)) for crops in levels]).cpu()
        count, body = vectors.shape[1], self._on_host
        if not hasattr(body, "get_rope_index"):
            return Features(vectors, np.zeros((3, count + 1), np.int64))
        kinds = torch.tensor([[1] * count + [0]], device="cpu")  # The image tokens, and one of text after them.
        grid = self.processor(picture).tensors["image_grid_thw"]
        positions, _ = body.get_rope_index(kinds, mm_token_type_ids=kinds, image_grid_thw=grid)
        return Features(vectors, positions[:, 0].numpy() - np.arange(count + 1))


def tower_dtype(autocast: torch.dtype | None) -> torch.dtype:
    """Return the type that a tower runs in. Some overflow in float16."""
    return torch.bfloat16 if autocast == torch.bfloat16 else torch.float32


def can_see(config: Any) -> bool:
    return any(config.model_type in types for types in FAMILIES.values())


def require_sight(sees: object, config: Any, role: str = "model") -> None:
    require(
        sees,
        f"The run has pictures, but the {role} '{config.name_or_path}' is a {config.model_type} model, which lit_rl "
        f"can't show them to. Use one with a vision tower from these families: {', '.join(FAMILIES)}.",
    )


def vision_of(model: Any) -> Vision | None:
    """Return the `Vision` that a model shares with its copies, if it can see."""
    return getattr(vars(unwrap(model)).get("towers"), "vision", None)


def with_vision(model: Any, processor: Processor | None) -> Any:
    """Give a model that was loaded without its towers a `Vision`, if it can have one."""
    if processor and can_see(model.config) and hasattr(unwrap(model), "towers"):
        unwrap(model).towers.vision = Vision(model, processor)
    return model


def _copy_to(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Copy the towers, since checkpoints need their weights unrounded. They are shared where nothing changes.

    A `Blueprint`'s copies share their hooks, so each would add transformers' own again and shift the hidden states.
    """
    type_of = weight_types(model, dtype)
    cast = {id(x): nn.Parameter(x.detach().to(dtype=type_of(name)), False) for name, x in model.named_parameters()}
    return nn.Module.to(deepcopy(model, cast), device)  # transformers' own refuses some models with packed weights.
