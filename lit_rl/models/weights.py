"""The policy's weights as its published checkpoint names them, for an inference engine."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from lit_rl.errors import import_extra
from lit_rl.models.lora import is_adapted
from lit_rl.models.precision import weight_types
from lit_rl.models.sharding import whole

FILE_BYTES = 2e9  # as much as the host holds at once


def published_weights(model: Any, dtype: torch.dtype, with_towers: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yield each whole weight, or only the adapter's. All ranks gather a sharded model, a block at a time."""
    if is_adapted(model):
        adapter = import_extra("peft", "lora").get_peft_model_state_dict(model, save_embedding_layers=False)
        yield from ((name, whole(weight)) for name, weight in adapter.items())
        return
    type_of = weight_types(model, dtype)
    weights, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    stored = [name for name in model.state_dict() if name in weights or name in buffers]  # a tied weight comes once
    for _, names in groupby(stored, key=lambda name: re.findall(r"\.\d+\.", name)[:1]):
        block = {
            name: buffers[name] if name in buffers else whole(weights[name].detach().to(type_of(name)))
            for name in names
        }
        yield from revert_weight_conversion(model, block).items()
    for name, tower in model.towers.items() if with_towers else ():  # They never change, but vLLM takes a whole model.
        yield from revert_weight_conversion(model, tower.state_dict(prefix=f"{name}.")).items()


def write_weights(model: Any, weights: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    """Write a model's `published_weights` as files that vLLM loads."""
    folder.mkdir(parents=True)
    on_host = ((name, weight.to("cpu", copy=True).contiguous()) for name, weight in weights)
    if is_adapted(model):
        model.active_peft_config.save_pretrained(folder)
        save_file(dict(on_host), folder / "adapter_model.safetensors")
        return
    written = 0

    def file_of(item: tuple[str, Tensor]) -> int:
        nonlocal written
        written += item[1].nbytes
        return int(written // FILE_BYTES)

    for number, part in groupby(on_host, file_of):
        save_file(dict(part), folder / f"model-{number:05}.safetensors")
