"""Checkpoints of the families that load in another shape today. Made as `runs` says, with this file for that one.

It needs `runs.py` and tests/support/ beside that commit's tests. Copy `qwen*` and `gemma*` to reshaped/.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from lit_rl import GRPO, LoRA
from lit_rl.checkpoints import export
from tests.released.runs import HERE, keep_checkpoint, letters, play, write
from tests.support import families
from tests.support.tiny import FEW_CHARACTERS, make_tokenizer

DATA = HERE / "reshaped"
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
ONE_LAYER = SMALL | {"num_hidden_layers": 1}
MODELS = {
    "qwen3_moe": ("Qwen3-MoE", ONE_LAYER | {"moe_intermediate_size": 4}),
    "qwen3_5": ("Qwen3.5", SMALL | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}),
    "gemma3": ("Gemma 3", ONE_LAYER | {"layer_types": ["full_attention"]}),
}
RUNS = {"qwen3_moe_lora": LoRA(1), "qwen3_5_whole": None, "qwen3_5_lora": LoRA(1), "gemma3_lora": LoRA(1)}


def model_of(name, data):
    return data / name.rpartition("_")[0]


def run_of(name, data):
    def run(**common):
        given = {"policy": str(model_of(name, data)), "tokenizer": make_tokenizer(FEW_CHARACTERS)}
        return GRPO(rewards=letters, lora=RUNS[name], **common | given), []

    run.__name__ = name
    return run


def resume(name, folder, data=DATA):
    return play(run_of(name, data), folder, data, data / f"{name}.ckpt")


def exported(name, folder, data=DATA, checkpoint=None):
    """The class, some logits, and the weights of the adapter."""
    checkpoint, base = checkpoint or data / f"{name}.ckpt", model_of(name, data)
    export(checkpoint, folder / "whole", base=base)
    (kind,) = json.loads((folder / "whole/config.json").read_text())["architectures"]
    model = getattr(transformers, kind).from_pretrained(folder / "whole")
    found = {"class": kind, "logits": model(torch.tensor([[5, 9, 6, 11, 7]])).logits[0, -1].tolist(), "adapter": []}
    if RUNS[name]:
        export(checkpoint, folder / "adapter", adapter=True, base=base)
        found["adapter"] = sorted(load_file(folder / "adapter/adapter_model.safetensors"))
    return found


def make(data):
    for name, (family, sizes) in MODELS.items():
        families.make_model(family, make_tokenizer(FEW_CHARACTERS), **sizes).save_pretrained(data / name)
    for name in RUNS:
        play(run_of(name, data), data / "runs" / name, data)
        keep_checkpoint(run_of(name, data), data / "runs" / name, data)
        write(data, f"{name}-resumed", resume(name, data / "resumed" / name, data))
        write(data, f"{name}-exported", exported(name, data / "exports" / name, data))


if __name__ == "__main__":
    make(Path(sys.argv[1]))
