"""How vLLM is started. What it needs was read in its source, since only a GPU runs these paths."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from lit_rl import LitRLError, LoRA
from lit_rl.models.origin import ModelOrigin
from lit_rl.models.weights import published_weights
from lit_rl.samplers import VLLM
from lit_rl.samplers.engines.arguments import engine_arguments
from tests.support.engines import save_policy
from tests.support.runs import fit, make_module

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}
OPTIONAL = {"enable_lora_embedding_modules", "enable_mixed_moe_lora_format"}


def arguments(policy, lora, dtype=torch.bfloat16, cache_bytes=4e9):
    source = ModelOrigin(policy)
    return engine_arguments(source, source.outline(lora, None), dtype, torch.device("cuda"), None, cache_bytes)


@pytest.mark.parametrize(
    ("family", "targets", "needed"),
    [
        ("llama", "all-linear", set()),
        ("llama", ["q_proj", "lm_head"], {"enable_lora_embedding_modules"}),
        ("llama", ["embed_tokens"], {"enable_lora_embedding_modules"}),
        ("qwen3_moe", ["q_proj"], set()),
        ("qwen3_moe", "all-linear", {"enable_mixed_moe_lora_format"}),
    ],
)
def test_an_engine_is_made_to_apply_all_of_the_adapter(tmp_path, family, targets, needed):
    policy = save_policy(tmp_path, family, tie_word_embeddings=False, **EXPERTS if "moe" in family else {})
    assert {name for name, on in arguments(policy, LoRA(target_modules=targets)).items() if on} & OPTIONAL == needed


def test_a_mixtures_adapter_has_the_layout_that_vllm_calls_3d(tmp_path):
    model = ModelOrigin(save_policy(tmp_path, "qwen3_moe", **EXPERTS)).load(LoRA(rank=2))
    prefix = "base_model.model.model.layers.0.mlp.experts."
    shapes = {
        name.removeprefix(prefix): x.shape for name, x in published_weights(model, torch.float32) if prefix in name
    }
    assert shapes == {
        "base_layer.lora_A.weight": (3 * 4, 64),
        "base_layer.lora_B.weight": (2 * 8, 3 * 4),
        "lora_A.weight": (3 * 2, 8),
        "lora_B.weight": (64, 3 * 2),
    }


@pytest.mark.parametrize(
    ("config", "lora", "dtype", "message"),
    [
        ({}, LoRA(), torch.float32, "only in 16 bits.*bf16-mixed"),
        ({}, LoRA(base_dtype="nf4"), torch.bfloat16, "can't hold a base in bitsandbytes"),
        (FP8, None, torch.bfloat16, "in fp8, and the weights that train are unpacked"),
    ],
)
def test_what_vllm_cannot_run_is_refused(tmp_path, config, lora, dtype, message):
    with pytest.raises(LitRLError, match=message):
        arguments(save_policy(tmp_path, **config), lora, dtype)


def vllm_blocks(config, cache_bytes):
    """As vLLM 0.36 lays out Qwen3.5: equal pages for states and keys, in groups as large as the attention layers."""
    keys, values = (
        config.linear_num_key_heads * config.linear_key_head_dim,
        config.linear_num_value_heads * config.linear_value_head_dim,
    )
    state = 4 * values * config.linear_key_head_dim + 2 * (config.linear_conv_kernel_dim - 1) * (2 * keys + values)
    unit = 16 * 2 * 2 * config.num_key_value_heads * config.head_dim
    return cache_bytes // (-(-state // unit) * unit * config.layer_types.count("full_attention"))


@pytest.mark.parametrize("cache_bytes", [5e8, 4e9, 2e10])
@pytest.mark.parametrize(
    ("width", "layers", "heads"), [(1024, 24, 16), (2048, 24, 16), (4096, 32, 32), (2048, 40, 32), (5120, 64, 48)]
)
def test_a_hybrid_runs_no_more_sequences_than_its_cache_has_blocks(tmp_path, width, layers, heads, cache_bytes):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "linear_num_value_heads": heads}
    (config := AutoConfig.for_model("qwen3_5_text", **sizes)).save_pretrained(tmp_path)
    source, blocks = ModelOrigin(tmp_path), vllm_blocks(config, cache_bytes)
    found = engine_arguments(source, torch.nn.Identity(), torch.bfloat16, torch.device("cuda"), None, cache_bytes)
    assert min(blocks // 5, 512) <= found["max_num_seqs"] <= blocks  # a sequence takes at least four


def test_a_model_without_states_keeps_vllms_own_limit(tmp_path):
    assert "max_num_seqs" not in arguments(save_policy(tmp_path), None)


def test_starting_an_engine_leaves_the_users_choice_of_tf32(tmp_path, monkeypatch):
    def start(**arguments):
        torch.set_float32_matmul_precision("highest")  # as its worker does
        raise ValueError("no room")

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=start))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(LitRLError, match=r"vLLM can't start.*no room"):
            fit(make_module(policy=save_policy(tmp_path, num_hidden_layers=1), sampler=VLLM()))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
