"""Tiny real transformers models and a tokenizer, built on the spot."""

import string
from copy import deepcopy

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<pad>", "<eos>", "<unk>", "<|im_start|>", "<|im_end|>"]
FEW_CHARACTERS = "abcdefgh \n"


def make_tokenizer(characters=string.printable[:97], chat_template=CHATML, pad_token="<pad>"):
    """One token a character. With `FEW_CHARACTERS`, a random model stops often and rounding flips no draw."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *characters])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        unk_token="<unk>",
        pad_token=pad_token,
        extra_special_tokens=SPECIAL[3:],
    )
    tokenizer.chat_template = chat_template
    return tokenizer


DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "initializer_range": 0.1},
    "llama": {**DECODER, "attention_dropout": 0.1},
    "qwen3": {**DECODER, "head_dim": 8},
    "gemma2": {
        **DECODER,
        "head_dim": 8,
        "query_pre_attn_scalar": 8,
        "sliding_window": 4,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    "lfm2": {**DECODER, "layer_types": ["conv", "full_attention"]},  # hybrid: a convolution, then attention
    "t5": {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
}
_QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
QWEN3 = {  # published shapes, for models without weights
    name: _QWEN3 | dict(zip(_SIZES, sizes, strict=True)) | {"dtype": "bfloat16"}
    for name, sizes in {"0.6B": (1024, 3072, 28, 16, True), "8B": (4096, 12_288, 36, 32, False)}.items()
}


def make_model(family="llama", tokenizer=None, seed=0, **overrides):
    tokenizer = tokenizer or make_tokenizer()
    settings = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    settings |= {"vocab_size": len(tokenizer), **FAMILIES.get(family, DECODER), **overrides}
    config = transformers.AutoConfig.for_model(family, **settings)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return auto.from_config(config).eval()


def save_model(folder, family="llama", tokenizer=None, **overrides):
    """Write a Hugging Face folder, and return its path as a policy's name."""
    tokenizer = tokenizer or make_tokenizer()
    make_model(family, tokenizer, **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def as_reward_model(model, outputs=1):
    """Return a sequence classifier of the same shape as a language model, with weights of its own."""
    config = deepcopy(model.config)
    config.num_labels = outputs
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return transformers.AutoModelForSequenceClassification.from_config(config).eval()
