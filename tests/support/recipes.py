"""The model of each recipe for a size of card, as a config that is laid out like the published one."""

from typing import NamedTuple

from transformers import AutoConfig, PreTrainedConfig


class Recipe(NamedTuple):
    family: str  # in `tests.support.families`
    card_gb: int
    config: PreTrainedConfig


# Sizes are given where they differ from transformers' defaults for the family.
# Qwen3.5 names its dtype only for the text model, and gpt-oss names none.
QWEN3_5_9B = {"dtype": "bfloat16", "max_position_embeddings": 262_144}
QWEN3_5_4B = QWEN3_5_9B | {"hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True}
MINISTRAL_8B = {"dtype": "bfloat16", "text_config": {"model_type": "ministral3"}, "tie_word_embeddings": False}
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}

RECIPES = {
    "gpu_16gb": Recipe(
        "Qwen3.5", 16, AutoConfig.for_model("qwen3_5", text_config=QWEN3_5_4B, tie_word_embeddings=True)
    ),
    "gpu_24gb": Recipe("Mistral 3", 24, AutoConfig.for_model("mistral3", **MINISTRAL_8B)),
    "gpu_80gb": Recipe("gpt-oss", 80, AutoConfig.for_model("gpt_oss", **GPT_OSS_20B)),
    "gpu_8x80gb": Recipe("Qwen3.5", 80, AutoConfig.for_model("qwen3_5", text_config=QWEN3_5_9B)),
}

QWEN3_VL_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
ITS_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
FOR_IMAGES = Recipe(
    "Qwen3-VL",
    24,
    AutoConfig.for_model(
        "qwen3_vl",
        text_config=QWEN3_VL_4B | {"dtype": "bfloat16", "tie_word_embeddings": True},
        vision_config=ITS_TOWER | {"deepstack_visual_indexes": [5, 11, 17]},
        tie_word_embeddings=True,
    ),
)
