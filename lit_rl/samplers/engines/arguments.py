"""The settings that an engine must have to serve a run."""

from typing import Any

import torch

from lit_rl.errors import require
from lit_rl.models.lora import is_adapted
from lit_rl.models.quantization import is_quantized, quantization_of
from lit_rl.models.source import ModelSource

LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # the bounds that vLLM offers
WHAT_FITS = -1


def engine_arguments(source: ModelSource, model: Any, dtype: torch.dtype, max_tokens: int | None) -> dict[str, Any]:
    """vLLM's, by their names in Python. `model` is the policy, which may be on the meta device."""
    name, revision = source.base
    require(
        name,
        "vLLM loads a model by name, and this policy was never saved. Call its save_pretrained, and pass that folder.",
    )
    require(
        not is_quantized(model) or quantization_of(source.config),
        "vLLM would sample from the base unquantised, and so from another policy. Name a base that was saved in 4 "
        "bits, or use the local sampler.",
    )
    arguments = {
        "model": name,
        "revision": revision,
        "trust_remote_code": source.trust_remote_code,
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": max_tokens or WHAT_FITS,
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",  # and not the model's own settings for sampling
        "language_model_only": True,
    }
    if is_adapted(model):
        config = model.active_peft_config
        rank = max([config.r, *config.rank_pattern.values()])
        require(rank <= LORA_RANKS[-1], f"vLLM takes adapters up to rank {LORA_RANKS[-1]}. Lower lora.rank.")
        arguments |= {"enable_lora": True, "max_lora_rank": next(most for most in LORA_RANKS if most >= rank)}
    return arguments
