"""Loading a model, whatever Lightning or the user has made the default."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_rl import LitRLError, LoRA
from lit_rl.models.origin import ModelOrigin
from tests.support import families
from tests.support.recipes import RECIPES
from tests.support.runs import TOKENIZER, assert_same, fit, make_module, tiny
from tests.support.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


def test_a_policy_loads_by_name_for_any_device_without_accelerate(monkeypatch):
    monkeypatch.setattr("transformers.integrations.accelerate.is_accelerate_available", lambda: False)
    module = make_module(policy=save_model("policy", "llama", TOKENIZER))
    assert_same(fit(module, max_steps=1, strategy=SingleDeviceStrategy("cpu:0")), fit(make_module(), max_steps=1))


def test_an_adapter_starts_alike_whatever_the_default_device():
    def adapter(device):
        model = tiny()
        with torch.device(device):
            return [weight for weight in ModelOrigin(model).load(LoRA()).parameters() if weight.requires_grad]

    torch.testing.assert_close(adapter("meta"), adapter("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("plain", [False, True])
def test_a_model_object_with_flash_attention_trains(plain):
    policy = tiny().bfloat16()
    policy.config._attn_implementation = "flash_attention_2"
    expected = fit(make_module(policy=tiny().bfloat16(), plain=plain), max_steps=1)
    assert_same(fit(make_module(policy=policy, plain=plain), max_steps=1), expected)


def test_a_base_stays_in_16_bits_if_only_its_text_config_names_them():
    families.make_model("Qwen3.5").bfloat16().save_pretrained("model")
    expected = ModelOrigin("model").load(LoRA(), torch.bfloat16).state_dict()
    config = json.loads(Path("model/config.json").read_bytes())
    config["text_config"]["dtype"] = config.pop("dtype")
    Path("model/config.json").write_text(json.dumps(config))
    found = ModelOrigin("model").load(LoRA(), torch.bfloat16).state_dict()
    assert torch.bfloat16 in {weight.dtype for weight in found.values()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "gb"), [("gpu_8x80gb", 20), ("gpu_80gb", 43)])
def test_a_published_base_takes_about_two_bytes_a_weight(recipe, gb):
    RECIPES[recipe].config.save_pretrained("model")
    weights = ModelOrigin("model").outline(LoRA(), torch.bfloat16).parameters()
    assert sum(weight.nbytes for weight in weights if not weight.requires_grad) / 1e9 == pytest.approx(gb, abs=0.5)


def test_a_quantisation_that_only_the_text_config_names_is_seen():
    config = families.make_model("Qwen3.5").config
    config.text_config.quantization_config = {"quant_method": "gptq", "bits": 4}
    config.save_pretrained("model")
    with pytest.raises(LitRLError, match="quantised with gptq"):
        ModelOrigin("model").load(LoRA())
