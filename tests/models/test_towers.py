"""Checkpoints with a vision tower train on text, and come out in the class that they came in."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from lit_rl import GRPO, PPO, LoRA
from tests.support import families
from tests.support.runs import LAST, TOKENIZER, logits, make_module
from tests.support.trained import assert_logits, both_exports, policy_logits, slow, train

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
load = AutoModelForImageTextToText.from_pretrained


def in_tower(name):
    return not ("language_model" in name or "lm_head" in name)


def towers(model):
    return {name: weight for name, weight in model.state_dict().items() if in_tower(name)}


def with_adapter(model, **settings):
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **settings))


@pytest.mark.parametrize(
    ("family", "lora"),
    [("Mistral 3", None), slow("Gemma 3", LoRA(2)), slow("Gemma 3", None), slow("Mistral 3", LoRA(2, 4, ["q_proj"]))]
    + [slow(family, lora) for family in ("Qwen3.5", "Qwen3.5-MoE", "Gemma 4") for lora in (None, LoRA(2))],
)
def test_the_tower_stays_out_of_the_run_and_comes_back_in_the_export(family, lora):
    base = families.save_model("base", family, TOKENIZER)
    Path("base/preprocessor_config.json").write_text('{"size": 16}')
    module = train(base, lora=lora)
    for network in (module.networks, module.networks.reference.copy or module.networks):
        assert not [name for name, _ in network.named_parameters() if in_tower(name)]
    expected, published = policy_logits(module), load(base)
    assert not torch.allclose(logits(published), expected, atol=1e-3)
    assert_logits(GRPO.load_from_checkpoint(LAST).networks.policy.model, expected)
    if not lora:
        Path(base).rename(base := "moved")  # the checkpoint has it all
    for folder in both_exports(module):
        assert json.loads((folder / "config.json").read_text())["architectures"] == [type(published).__name__]
        assert load_file(folder / "model.safetensors").keys() == load_file(f"{base}/model.safetensors").keys()
        assert (folder / "preprocessor_config.json").read_text() == '{"size": 16}'
        assert_logits(load(folder), expected)
        torch.testing.assert_close(towers(load(folder)), towers(published), rtol=0, atol=0)
    for folder in both_exports(module, adapter=True) if lora else ():
        adapted = PeftModel.from_pretrained(load(base), folder, strict_adapter_check="error")
        assert_logits(adapted, expected)
        assert not [name for name, _ in adapted.named_parameters() if "lora" in name and in_tower(name)]


@pytest.mark.slow
def test_a_model_object_is_trained_in_place_and_keeps_its_tower():
    policy, before = (families.make_model("Gemma 3", TOKENIZER) for _ in range(2))
    module = train(policy, PPO, critic=families.make_model("Gemma 3", TOKENIZER), reference=before)
    assert not [name for name, _ in module.networks.reference.copy.named_parameters() if in_tower(name)]
    assert not [name for name, _ in module.networks.critic.model.named_parameters() if in_tower(name)]
    assert_logits(policy, policy_logits(module))
    torch.testing.assert_close(towers(policy), towers(before), rtol=0, atol=0)


@pytest.mark.parametrize("auto", [AutoModelForImageTextToText, AutoModelForCausalLM])
def test_an_adapter_is_applied_whichever_class_it_was_trained_on(auto):
    starting = with_adapter(
        auto.from_pretrained(families.save_model("base", "Qwen3.5", TOKENIZER)), target_modules=["q_proj", "up_proj"]
    )
    starting.save_pretrained("adapter")
    module = make_module(policy="adapter")
    module.configure_model()
    assert not torch.allclose(logits(starting), logits(load("base")), atol=1e-3)
    assert_logits(module.networks.policy.model, logits(starting))


@pytest.mark.slow
def test_an_adapters_weights_in_the_tower_are_handed_on_unchanged():
    starting = with_adapter(load(families.save_model("base", "Gemma 3", TOKENIZER)), target_modules=["q_proj"])
    starting.save_pretrained("adapter")
    module = train("adapter")
    for folder in both_exports(module):
        expected = PeftModel.from_pretrained(load("base"), "adapter").merge_and_unload()
        torch.testing.assert_close(towers(load(folder)), towers(expected))
    for folder in both_exports(module, adapter=True):
        torch.testing.assert_close(towers(PeftModel.from_pretrained(load("base"), folder)), towers(starting))
