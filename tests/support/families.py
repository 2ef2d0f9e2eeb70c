"""A tiny random model of each family in `docs/reference/models.md`, in the class that the family is published in.

Each keeps what is peculiar to its family, and fits the tokenizers of `tests.support.tiny`.
"""

import copy
from dataclasses import dataclass, field

import torch
import transformers

from tests.support import tiny


@dataclass(frozen=True)
class Family:
    """The model type and settings of the language model, and of the model around it if it has a vision tower."""

    model_type: str
    text: dict = field(default_factory=dict)
    outer_type: str | None = None
    outer: dict = field(default_factory=dict)

    @property
    def auto(self):
        """The plain transformers class that loads it."""
        return transformers.AutoModelForImageTextToText if self.outer_type else transformers.AutoModelForCausalLM


HEADS = {"head_dim": 8}
TIED = {"tie_word_embeddings": True}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}

QWEN3_5 = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
QWEN3_5_TOWER = {"vision_config": TOWER | {"out_hidden_size": 32, "num_position_embeddings": 16}}
GEMMA4 = WINDOW | HEADS | {"global_head_dim": 16, "final_logit_softcapping": 2.0, "vocab_size_per_layer_input": 128}
GEMMA4_TOWER = {"vision_config": TOWER | HEADS | {"num_key_value_heads": 2, "position_embedding_size": 16}}

FAMILIES = {
    "Llama": Family("llama"),
    "SmolLM3": Family("smollm3", {"no_rope_layers": [1, 0]}),
    "Qwen2.5": Family("qwen2", TIED),
    "Qwen3": Family("qwen3", HEADS | TIED),
    "Qwen3-MoE": Family("qwen3_moe", HEADS | EXPERTS | {"norm_topk_prob": True}),
    "Qwen3.5": Family("qwen3_5_text", QWEN3_5, "qwen3_5", QWEN3_5_TOWER),
    "Qwen3.5-MoE": Family(
        "qwen3_5_moe_text", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 16}, "qwen3_5_moe", QWEN3_5_TOWER
    ),
    "Qwen3-VL": Family(
        "qwen3_vl_text",
        HEADS | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "qwen3_vl",
        {"vision_config": QWEN3_5_TOWER["vision_config"] | {"deepstack_visual_indexes": [0]}},
    ),
    "Gemma 2": Family("gemma2", tiny.FAMILIES["gemma2"]),
    "Gemma 3": Family(
        "gemma3_text",
        HEADS | WINDOW | {"query_pre_attn_scalar": 8},
        "gemma3",
        {"vision_config": TOWER | {"image_size": 16, "vision_use_head": False}, "mm_tokens_per_image": 4},
    ),
    # The small ones: the last layers read the keys and values of earlier ones, and each layer has an embedding.
    "Gemma 4": Family(
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4, "use_double_wide_mlp": True},
        "gemma4",
        GEMMA4_TOWER,
    ),
    # The large ones: global layers have fewer key-value heads, and one projection for both.
    "Gemma 4 MoE": Family(
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
        | {"use_bidirectional_attention": "vision"},
        "gemma4",
        GEMMA4_TOWER,
    ),
    "Mistral": Family("mistral", {"sliding_window": 4}),
    "Mixtral": Family("mixtral", {"num_local_experts": 4, "intermediate_size": 16}),
    "Mistral 3": Family(
        "ministral3",
        HEADS
        | {  # queries grow with the position, from the 16th on
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 32.0,
                "original_max_position_embeddings": 16,
                "llama_4_scaling_beta": 0.1,
            }
        },
        "mistral3",
        {"vision_config": TOWER | {"image_size": 16}, "image_token_index": 1000, "tie_word_embeddings": False},
    ),
    "gpt-oss": Family(
        "gpt_oss",
        HEADS
        | WINDOW
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16}
        | {"max_position_embeddings": 131_072},
    ),
    "DeepSeek-V3": Family(
        "deepseek_v3",
        {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 8}
        | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
        | {"first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        | {"n_group": 2, "topk_group": 1},
    ),
    "GLM-4.5": Family("glm4_moe", HEADS | EXPERTS | {"first_k_dense_replace": 1, "n_routed_experts": 4}),
    "Phi-3 and Phi-4": Family("phi3", {"original_max_position_embeddings": 512, "partial_rotary_factor": 0.5}),
    "OLMo 2": Family("olmo2"),
    "OLMo 3": Family("olmo3", WINDOW),
    "Granite": Family("granite", {"logits_scaling": 2.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0}),
    "LFM2": Family("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "Nemotron-H": Family(
        "nemotron_h",
        HEADS
        | {"num_hidden_layers": 4, "layers_block_type": ["mamba", "moe", "attention", "mlp"]}
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8}
        | {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    ),
}


def make_model(name, tokenizer=None, seed=0, **overrides):
    """`overrides` are settings of the language model."""
    family, tokenizer = FAMILIES[name], tokenizer or tiny.make_tokenizer()
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    settings = copy.deepcopy(tiny.DECODER | ids | {"vocab_size": len(tokenizer)} | family.text | overrides)
    config = transformers.AutoConfig.for_model(family.model_type, **settings)
    if family.outer_type:
        config = transformers.AutoConfig.for_model(family.outer_type, text_config=config, **copy.deepcopy(family.outer))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return family.auto.from_config(config).eval()


def save_model(folder, name, tokenizer=None, **overrides):
    """Write a Hugging Face folder, and return its path as a policy's name.

    transformers reads Qwen2.5's and Qwen3.5's tokenizers as byte-level ones, so loaded from here they drop whitespace.
    """
    tokenizer = tokenizer or tiny.make_tokenizer()
    make_model(name, tokenizer, **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
