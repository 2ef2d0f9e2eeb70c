"""Adapters on a 4-bit base. The reference is plain transformers with bitsandbytes' own layers."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lit_rl import GRPO, PPO, LitRLError, LoRA
from lit_rl.models.origin import ModelOrigin
from tests.support import families
from tests.support.runs import LAST, TOKENIZER, assert_same, fit, logits, make_module, tiny
from tests.support.tiny import save_model
from tests.support.trained import assert_logits, both_exports, policy_logits, slow, train

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
QLORA = LoRA(2, base_dtype="nf4")


def in_4_bits(name, auto=AutoModelForCausalLM, **settings):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | settings
    model = auto.from_pretrained(name, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu")
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # a kernel that rounds to bf16
    return model


def packed(model):
    return [weight.detach().clone() for weight in model.parameters() if weight.dtype == torch.uint8]


@pytest.fixture
def base():
    return save_model("base", "qwen2", TOKENIZER)  # which has biases


def prequantized(base):
    in_4_bits(base).save_pretrained("packed")
    return "packed"


GIVEN = {
    "a name": lambda base: (base, QLORA),
    "a quantised folder": lambda base: (prequantized(base), LoRA(2)),
    "an object": lambda base: (in_4_bits(base, bnb_4bit_quant_storage="bfloat16"), LoRA(2)),
    "an adapted object": lambda base: (get_peft_model(in_4_bits(base), LoraConfig(target_modules=["v_proj"])), None),
}


@pytest.mark.parametrize("given", ["a name", *map(slow, list(GIVEN)[1:])])
def test_it_trains_and_both_exports_are_the_trained_policy(given, base):
    policy, lora = GIVEN[given](base)
    module = train(policy, lora=lora)
    expected = policy_logits(module)
    assert not torch.allclose(expected, logits(in_4_bits(base)), atol=1e-3)
    torch.testing.assert_close(packed(module.networks), packed(in_4_bits(base)), rtol=0, atol=0)
    for folder in both_exports(module):
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
        assert_logits(AutoModelForCausalLM.from_pretrained(folder), expected)
    for folder in both_exports(module, adapter=True):
        settings = json.loads((folder / "quantization_config.json").read_text())
        assert_logits(PeftModel.from_pretrained(in_4_bits(base, **settings), folder), expected)
        assert_logits(ModelOrigin(folder).load(), expected)
    assert_logits(GRPO.load_from_checkpoint(LAST).networks.policy.model, expected)


@pytest.mark.parametrize("settings", [{}, slow({"plain": True}), slow({"activation_checkpointing": True})], ids=str)
def test_a_run_is_that_of_lora_on_the_rounded_weights(settings, base):
    """Its samples, KL from the reference, values and gradients."""
    rounded = [in_4_bits(base).dequantize() for _ in range(2)]
    expected = fit(make_module(PPO, rounded[0], critic=rounded[1], lora=LoRA(2), lr=1e-2), max_steps=2)
    assert_same(fit(make_module(PPO, base, critic=base, lora=QLORA, lr=1e-2, **settings), max_steps=2), expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_packed_layers_compile_with_their_blocks(on_backend, base, device):
    expected = fit(make_module(policy=base, lora=QLORA, lr=1e-2, plain=True), max_steps=2)
    on_backend("cuda")
    module = make_module(policy=base, lora=QLORA, lr=1e-2, activation_checkpointing=True)
    assert_same(fit(module, max_steps=2, accelerator=device), expected)
    assert set(module.networks.backend.off) == ({"CUDA graphs"} if device == "cpu" else set()), (
        module.networks.backend.off
    )


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(base):
    whole = fit(make_module(policy=base, lora=QLORA, lr=1e-2), max_steps=2)
    train(base, lora=QLORA)
    resumed = fit(make_module(policy=base, lora=QLORA, lr=1e-2), max_steps=2, ckpt_path=LAST)
    assert resumed.samples == whole.samples[1:]
    torch.testing.assert_close(resumed.gradients, whole.gradients[1:], rtol=0, atol=0)
    with pytest.raises(LitRLError, match="its frozen weights were different"):
        fit(make_module(policy=base, lora=LoRA(2)), max_steps=2, ckpt_path=LAST)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_no_precision_casts_the_packed_weights(precision):
    tiny("qwen2").bfloat16().save_pretrained("base")
    module = make_module(policy="base", lora=QLORA, reference=in_4_bits("base"))
    record = fit(module, max_steps=1, precision=precision)
    assert record.metrics[0]["train/logprob_gap"] < 0.05
    assert abs(record.metrics[0]["train/kl"]) < 0.02
    fit(module, max_steps=1)
    for model in (module.networks, module.networks.reference.copy):
        torch.testing.assert_close(packed(model), packed(in_4_bits("base")), rtol=0, atol=0)
    module.load_state_dict(module.state_dict())
    module.save_pretrained("merged")
    if precision == "bf16-mixed":
        assert_logits(AutoModelForCausalLM.from_pretrained("merged"), policy_logits(module))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Gemma 3", "Qwen3.5", "Qwen3-MoE", "gpt2", "t5"])
def test_other_kinds_of_model_export_as_they_trained(family):
    save = families.save_model if family in families.FAMILIES else save_model
    module = train(save("base", family, TOKENIZER), lora=QLORA)
    auto = type(module.networks.policy.model.get_base_model())
    assert packed(module.networks)
    for folder in both_exports(module):
        assert_logits(auto.from_pretrained(folder), policy_logits(module))


def test_the_outline_has_the_real_size(base):
    def size(model):
        return sum(weight.nbytes for weight in model.parameters())

    for name, lora in [(base, QLORA), (prequantized(base), LoRA(2))]:
        assert size(ModelOrigin(name).outline(lora, None)) == size(ModelOrigin(name).load(lora))


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes' 8 bits"),
    ],
)
def test_other_quantisations_are_refused_by_name(quantization, named, base):
    config = Path(base, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))
    given = tiny()
    given.config.quantization_config = quantization
    for policy in (base, given):
        with pytest.raises(LitRLError, match=f"quantised with {named}, which can't be trained"):
            fit(make_module(policy=policy, lora=LoRA()))


def test_what_4_bits_cannot_do_is_refused(base):
    with pytest.raises(LitRLError, match="only adapters can train"):
        fit(make_module(policy=prequantized(base)))
    with pytest.raises(LitRLError, match="is loaded already"):
        fit(make_module(lora=QLORA))


@pytest.mark.parametrize("settings", [{"quant_method": "gptq"}, {"load_in_4bit": True, "llm_int8_threshold": "6"}])
def test_an_adapters_quantisation_must_be_readable(settings, base):
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig()).save_pretrained("adapter")
    Path("adapter/quantization_config.json").write_text(json.dumps(settings))
    with pytest.raises(LitRLError, match="doesn't describe bitsandbytes' 4 bits"):
        ModelOrigin("adapter").load()


def in_mxfp4(weights):
    """Replaces the experts by random 4-bit floats, of which each 32 share a power of two. Gives their values."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = {}
    for name in [name for name, weight in weights.items() if weight.ndim == 3]:
        codes = torch.randint(16, weights.pop(name).mT.shape)
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).unsqueeze(2).to(torch.uint8)
        weights[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 4, dtype=torch.uint8)
        values[name] = torch.cat([magnitudes, -magnitudes])[codes].mT / 16
    return values


def in_fp8(weights):
    values = {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (4 * weights[name]).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.25)
        values[name] = weights[name].float() / 4
    return values


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LoRA(2)])
@pytest.mark.parametrize(
    ("family", "pack", "quantization"),
    [
        ("gpt-oss", in_mxfp4, {"quant_method": "mxfp4"}),
        ("Qwen3", in_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    ],
)
def test_mxfp4_and_fp8_are_unpacked_as_they_load(family, pack, quantization, lora):
    model = families.make_model(family, TOKENIZER, intermediate_size=32)
    model.config.quantization_config = quantization
    model.save_pretrained("base")
    weights = load_file("base/model.safetensors")
    model.load_state_dict(pack(weights), strict=False)
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    assert_logits(ModelOrigin("base").load(lora), logits(model))
    module = train("base", lora=lora)
    for folder in both_exports(module):
        assert_logits(AutoModelForCausalLM.from_pretrained(folder), policy_logits(module))
    with pytest.raises(LitRLError, match="can't be packed again"):
        ModelOrigin("base").load(QLORA)
