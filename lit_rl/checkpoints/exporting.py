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
from transformers import GenerationConfig, PreTrainedConfig
from transformers.initialization import no_init_weights

from lit_rl.checkpoints import files, origin, tensors
from lit_rl.errors import require
from lit_rl.models.classifiers import make_reward_model
from lit_rl.models.lora import from_settings, unwrap
from lit_rl.models.origin import ModelOrigin
from lit_rl.models.publishing import GENERATION_CONFIG, publish, write_processor
from lit_rl.models.quantization import quantization_of
from lit_rl.models.towers import auto_class
from lit_rl.models.vocabulary import keep_embeddings, kept_embeddings, resize
from lit_rl.runs import mirror, store

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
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
        checkpoint: A file, or a sharded checkpoint's folder. Like `folder` and `base`, it may be a URL.
        folder: Where to write. It must be new or empty.
        adapter: Write a LoRA adapter alone. By default it is merged into the weights, and also kept in `adapter/`.
        base: The hub id or folder of the frozen weights, which no checkpoint holds. By default, where the run got them.
        trust_remote_code: Let a model that came with code of its own run it.
    """
    folder = store.outline(folder)
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists already, and export overwrites nothing. Delete it, or name a new folder.",
    )
    contents = files.read_any(checkpoint, weights_only=True)
    own = contents["lit_rl"]
    policy = own["models"]["policy"]
    require(policy["lora"] or not adapter, f"{checkpoint} has no LoRA adapter. Export it whole instead.")
    model = rebuild(contents, base, trust_remote_code, with_base=not adapter)
    tokenizer = stored_tokenizer(own["files"], trust_remote_code)
    publish(model, tokenizer, folder, adapter, getattr(torch, own["policy_dtype"]))
    written = CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG
    _unpack({name: data for name, data in own["files"].items() if name not in written}, folder)
    write_processor(own["files"], folder)
    mirror.publish(folder)


def rebuild(
    checkpoint: dict[str, Any], base: str | Path | None, trust_remote_code: bool, with_base: bool = True
) -> Any:
    """Build the trained policy with any towers, from the checkpoint alone but for any frozen weights."""
    own = checkpoint["lit_rl"]
    policy = own["models"]["policy"]
    adapter = _without_code(own["files"].get(ADAPTER_CONFIG, b"{}"))
    if base:
        adapter["revision"] = None
    base = str(base or policy["name"])
    with _as_origin(own["files"], trust_remote_code) as stored:
        if policy["frozen_weights"] and with_base:
            origin = ModelOrigin(base, trust_remote_code, "base model", adapter.get("revision"))
            model = _load_base(origin, stored.config, getattr(torch, policy["frozen_dtype"]))
        else:
            model = _empty_model(stored, base, "cpu" if with_base else "meta")
    model.generation_config = GenerationConfig.from_dict(json.loads(own["files"][GENERATION_CONFIG]))
    if policy["keeps_embeddings"]:
        keep_embeddings(model)
    if policy["lora"]:
        model = from_settings(model, adapter)
    if "policy.score" in checkpoint["state_dict"]:
        make_reward_model(model)
    _fill(model, tensors.of_role(checkpoint["state_dict"], "policy"), policy, base, check_frozen=with_base)
    return model


def stored_tokenizer(hub_files: dict[str, bytes], trust_remote_code: bool) -> Any:
    with _as_origin(hub_files, trust_remote_code) as origin:
        return origin.load_tokenizer()


def _load_base(origin: ModelOrigin, trained: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """Load the base model in the class, quantisation and vocabulary that the run had."""
    require(
        origin.name,
        "The checkpoint holds no frozen weights, and its policy was a model object that names no source for them. "
        "Save the starting model with save_pretrained and give its folder as `base`, or export the adapter alone.",
    )
    packing = quantization_of(trained)
    packed_from: Any = packing and trained.dtype
    with torch.device("cpu"):
        model = origin.read(auto_class(trained), packed_from or torch.float32, packing).eval()
        resize(model, trained.get_text_config().vocab_size)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype).float()  # rounded as they were in training
    return model


@contextmanager
def _as_origin(hub_files: dict[str, bytes], trust_remote_code: bool) -> Iterator[ModelOrigin]:
    with TemporaryDirectory() as folder:
        contents = {name: data for name, data in hub_files.items() if name not in (CONFIG, ADAPTER_CONFIG)}
        # The config goes last, over any file that has its name in another spelling.
        _unpack(contents | {CONFIG: json.dumps(_without_code(hub_files[CONFIG])).encode()}, Path(folder))
        yield ModelOrigin(folder, trust_remote_code)


def _empty_model(stored: ModelOrigin, name: str, device: str) -> Any:
    """Build a model whose weights are not initialised. On the CPU, its buffers are."""
    options = {"dtype": torch.float32, "trust_remote_code": stored.trust_remote_code}
    with torch.device(device), no_init_weights():
        model = auto_class(stored.config).from_config(stored.config, **options)
    model.tie_weights()
    model.name_or_path = model.config.name_or_path = name  # an adapter records it as its base
    return model


def _without_code(config: bytes) -> dict[str, Any]:
    """Return a config without the keys by which transformers or peft would fetch kernels or import a module."""
    return json.loads(
        config, object_hook=lambda keys: {key: x for key, x in keys.items() if not NAMES_CODE.search(key)}
    )


def _fill(model: Any, saved: tensors.Saved, policy: dict[str, Any], base: str, check_frozen: bool) -> None:
    kept = kept_embeddings(model)
    for name, weight in unwrap(model).named_parameters("policy"):
        weight.requires_grad_(name in saved and weight not in kept)
    weights = tensors.model_tensors(model, "policy")
    problem = tensors.mismatch(saved, weights)
    if not problem and check_frozen and policy["frozen_weights"]:
        problem = origin.difference(policy, origin.identify(model))
    require(problem is None, f"The checkpoint is from another model than '{base}': {problem}. Give its own as `base`.")
    for name, weight in weights.items():
        value = files.join(saved[name])
        if isinstance(weight, nn.Parameter):
            value = nn.Parameter(value, weight.requires_grad)
        # A swap fills a weight that has no memory yet, and keeps tied weights tied.
        torch.utils.swap_tensors(weight, value)


def _unpack(contents: dict[str, bytes], folder: Path) -> None:
    for name, data in contents.items():
        path = folder / name
        require(path.resolve().is_relative_to(folder.resolve()), f"The checkpoint names a file outside it: {name}.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
