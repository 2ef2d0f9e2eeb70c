"""The settings that an engine must have to serve a run."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from lit_rl.errors import require
from lit_rl.models.layers import caching_layers, has_states
from lit_rl.models.lora import is_adapted, unwrap
from lit_rl.models.origin import ModelOrigin
from lit_rl.models.quantization import method, packed_shapes, quantization_of
from lit_rl.runs.store import model_folder

LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # the bounds that vLLM offers
WHAT_FITS = -1
MOST_HYBRID_SEQUENCES = 512
# A recurrent layer's state has about twice the model's width × 128 numbers in fp32, and vLLM pads it. This is double.
STATE_BYTES_A_FEATURE = 2048
ADAPTER_LAYOUT = {"is_3d_lora_weight": True}  # peft stacks a mixture's experts. vLLM ignores this for other models


def engine_arguments(
    origin: ModelOrigin,
    model: nn.Module,
    dtype: torch.dtype,
    device: torch.device,
    max_tokens: int | None,
    cache_bytes: float,
    images: bool = False,
) -> dict[str, Any]:
    """Return vLLM's arguments, by their names in Python. `model` is the policy, which may be on the meta device."""
    name, revision = model_folder(origin.base[0]), origin.base[1]
    require(
        name,
        "vLLM loads a model by name, and this policy was never saved. Write it and its tokenizer to a folder with "
        "save_pretrained, and pass that.",
    )
    require(
        not packed_shapes(model),
        "vLLM can't hold a base in bitsandbytes' 4 bits, so it would sample from another policy. Use an unquantised "
        "base, or the local sampler.",
    )
    packing = method(quantization_of(origin.config))
    require(
        is_adapted(model) or not packing,
        f"vLLM would hold '{name}' in {packing}, and the weights that train are unpacked. Set lora, or write the "
        "unpacked model with the module's save_pretrained, and name that folder.",
    )
    arguments: dict[str, Any] = {
        "model": name,
        "revision": revision,
        "trust_remote_code": origin.trust_remote_code,
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": max_tokens or WHAT_FITS,
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",  # and not the model's own settings for sampling
        "language_model_only": not images,
    }
    if images and origin.processor:
        arguments["mm_processor_kwargs"] = origin.processor.settings
        arguments["limit_mm_per_prompt"] = {"video": 0, "audio": 0}  # or it would keep memory for them
    if has_states(origin.config):
        arguments["max_num_seqs"] = _hybrid_sequences(origin.config, cache_bytes)
    return arguments | (_adapter_arguments(model, dtype, device) if is_adapted(model) else {})


def _hybrid_sequences(config: PreTrainedConfig, cache_bytes: float) -> int:
    """Return a `max_num_seqs` for a hybrid. vLLM refuses one above the cache's blocks, and has 1,024 on an H100.

    A block holds a state for about as many layers as have attention, and a sequence takes several blocks.
    """
    text = config.get_text_config()
    block = (len(caching_layers(config)) or text.num_hidden_layers) * text.hidden_size * STATE_BYTES_A_FEATURE
    return max(1, min(int(cache_bytes // block), MOST_HYBRID_SEQUENCES))


def _adapter_arguments(model: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    config = model.active_peft_config
    inner = unwrap(model)
    embeddings = inner.get_input_embeddings(), inner.get_output_embeddings()
    rank = max([config.r, *config.rank_pattern.values()])
    require(rank <= LORA_RANKS[-1], f"vLLM takes adapters up to rank {LORA_RANKS[-1]}. Lower lora.rank.")
    require(
        dtype.itemsize == 2 or device.type != "cuda",
        "On a GPU, vLLM applies adapters only in 16 bits. Set the Trainer's precision to bf16-mixed.",
    )
    return {
        "enable_lora": True,
        "max_lora_rank": next(most for most in LORA_RANKS if most >= rank),
        "enable_lora_embedding_modules": any(hasattr(layer, "lora_A") for layer in embeddings),  # else it skips them
        "enable_mixed_moe_lora_format": bool(config.target_parameters),
    }
