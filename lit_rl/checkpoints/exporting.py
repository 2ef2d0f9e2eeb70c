"""From a checkpoint to a Hugging Face folder."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig
from transformers.initialization import no_init_weights

from lit_rl.checkpoints import files, origin, tensors
from lit_rl.checkpoints.contents import header
from lit_rl.errors import import_extra, require
from lit_rl.models.lora import unwrap
from lit_rl.models.precision import cast_weights
from lit_rl.models.source import ModelSource

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"
NAMES_CODE = re.compile("(attn|experts)_implementation|^megatron_")


def export(
    checkpoint: str | Path,
    folder: str | Path,
    adapter: bool = False,
    *,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Write a checkpoint's policy, tokenizer and chat template as a folder that plain transformers loads.

    Args:
        checkpoint: A file, or a sharded checkpoint's folder.
        folder: Where to write. It must be new or empty.
        adapter: Write a LoRA adapter alone, instead of merging it into the weights.
        base: The hub id or folder of the frozen weights, which no checkpoint holds. By default, where the run got them.
        trust_remote_code: Let a model that came with code of its own run it.
    """
    folder = Path(folder).expanduser()
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists already, and export overwrites nothing. Delete it, or name a new folder.",
    )
    contents = files.read(Path(checkpoint).expanduser())
    own = header(contents, checkpoint)
    policy = own["models"]["policy"]
    require(policy["lora"] or not adapter, f"{checkpoint} has no LoRA adapter. Export it whole instead.")
    model = rebuild(contents, base, trust_remote_code, with_base=not adapter)
    cast_weights(model, getattr(torch, own["policy_dtype"]))

    left_out = {CONFIG, ADAPTER_CONFIG}  # save_pretrained writes the one that applies
    if adapter:
        model.save_pretrained(folder, save_embedding_layers=False)
        left_out.add(GENERATION_CONFIG)
    else:
        (model.merge_and_unload() if policy["lora"] else model).save_pretrained(folder)
    _unpack({name: data for name, data in own["files"].items() if name not in left_out}, folder)


def rebuild(
    checkpoint: dict[str, Any], base: str | Path | None, trust_remote_code: bool, with_base: bool = True
) -> Any:
    """The trained policy, from the checkpoint alone but for any frozen weights."""
    own, saved = checkpoint["lit_rl"], tensors.of_role(checkpoint["state_dict"], "policy")
    policy = own["models"]["policy"]
    base = str(base or policy["name"])
    if policy["frozen_weights"] and with_base:
        model = _load_base(base, policy["frozen_dtype"], trust_remote_code)
    else:
        model = _empty_model(own["files"], base, trust_remote_code, "cpu" if with_base else "meta")
    if policy["lora"]:
        model = _add_adapter(model, own["files"][ADAPTER_CONFIG])
    _fill(model, saved, policy, base, check_frozen=with_base)
    return model


def stored_tokenizer(hub_files: dict[str, bytes], trust_remote_code: bool) -> Any:
    with _as_source(hub_files, trust_remote_code) as source:
        return source.load_tokenizer()


def _load_base(name: str, dtype: str, trust_remote_code: bool) -> Any:
    require(
        name,
        "The checkpoint holds no frozen weights, and its policy was a model object that names no source for them. "
        "Save the starting model with save_pretrained and give its folder as `base`, or export the adapter alone.",
    )
    model = ModelSource(name, trust_remote_code, "base model").load()
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, dtype)).float()  # rounded as they were in training
    return model


@contextmanager
def _as_source(hub_files: dict[str, bytes], trust_remote_code: bool) -> Iterator[ModelSource]:
    with TemporaryDirectory() as folder:
        contents = {name: data for name, data in hub_files.items() if name not in (CONFIG, ADAPTER_CONFIG)}
        # The config goes last, over any file that has its name in another spelling.
        _unpack(contents | {CONFIG: json.dumps(_without_code(hub_files[CONFIG])).encode()}, Path(folder))
        yield ModelSource(folder, trust_remote_code)


def _empty_model(hub_files: dict[str, bytes], name: str, trust_remote_code: bool, device: str) -> Any:
    """On the CPU its buffers are right, and its weights untouched memory."""
    with _as_source(hub_files, trust_remote_code) as source, torch.device(device), no_init_weights():
        auto: Any = AutoModelForSeq2SeqLM if source.config.is_encoder_decoder else AutoModelForCausalLM
        model = auto.from_config(source.config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    model.tie_weights()
    model.generation_config = GenerationConfig.from_dict(json.loads(hub_files[GENERATION_CONFIG]))
    model.name_or_path = model.config.name_or_path = name  # which an adapter records as its base
    return model


def _add_adapter(model: Any, config: bytes) -> Any:
    peft = import_extra("peft", "lora")
    settings = _without_code(config) | {"inference_mode": False, "base_model_name_or_path": None}
    return peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**settings))


def _without_code(config: bytes) -> dict[str, Any]:
    """A config without the keys by which transformers or peft would fetch kernels or import a module."""
    return json.loads(
        config, object_hook=lambda keys: {key: x for key, x in keys.items() if not NAMES_CODE.search(key)}
    )


def _fill(model: Any, saved: tensors.Saved, policy: dict[str, Any], base: str, check_frozen: bool) -> None:
    for name, weight in unwrap(model).named_parameters("policy"):
        weight.requires_grad_(name in saved)
    weights = tensors.model_tensors(model, "policy")
    problem = tensors.mismatch(saved, weights)
    if not problem and check_frozen and policy["frozen_weights"]:
        problem = origin.difference(policy, origin.identify(model))
    require(problem is None, f"The checkpoint is from another model than '{base}': {problem}. Give its own as `base`.")
    for name, weight in weights.items():
        value = files.join(saved[name])
        # A swap fills a weight that has no memory yet, and keeps tied weights tied.
        torch.utils.swap_tensors(weight, nn.Parameter(value) if isinstance(weight, nn.Parameter) else value)


def _unpack(contents: dict[str, bytes], folder: Path) -> None:
    for name, data in contents.items():
        path = folder / name
        require(path.resolve().is_relative_to(folder.resolve()), f"The checkpoint names a file outside it: {name}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
