"""Loading a model, whatever Lightning or the user has made the default."""

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_rl import LoRA
from lit_rl.models.source import ModelSource
from tests.scaling.runs import TOKENIZER, assert_same, fit, make_module, tiny
from tests.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


def test_a_policy_loads_by_name_for_any_device_without_accelerate(monkeypatch):
    monkeypatch.setattr("transformers.integrations.accelerate.is_accelerate_available", lambda: False)
    module = make_module(policy=save_model("policy", "llama", TOKENIZER))
    assert_same(fit(module, max_steps=1, strategy=SingleDeviceStrategy("cpu:0")), fit(make_module(), max_steps=1))


def test_an_adapter_starts_alike_whatever_the_default_device():
    def adapter(device):
        model = tiny()
        with torch.device(device):
            return [weight for weight in ModelSource(model).load(LoRA()).parameters() if weight.requires_grad]

    torch.testing.assert_close(adapter("meta"), adapter("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("plain", [False, True])
def test_a_model_object_with_flash_attention_trains(plain):
    policy = tiny().bfloat16()
    policy.config._attn_implementation = "flash_attention_2"
    expected = fit(make_module(policy=tiny().bfloat16(), plain=plain), max_steps=1)
    assert_same(fit(make_module(policy=policy, plain=plain), max_steps=1), expected)
