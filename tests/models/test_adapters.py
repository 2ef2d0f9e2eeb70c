"""Where LoRA goes, what a trained adapter must fit, and what merging it gives."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lit_rl import GRPO, LitRLError, LoRA
from lit_rl.models.origin import ModelOrigin
from tests.support import families
from tests.support.runs import LAST, TOKENIZER, fit, logits, make_data, make_module, tiny
from tests.support.tiny import FEW_CHARACTERS, make_tokenizer, save_model
from tests.support.trained import assert_logits, both_exports, policy_logits, slow, train

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning", "ignore:::peft")
MIXTURES = ["gpt-oss", "Qwen3-MoE", "Mixtral", "DeepSeek-V3", "Qwen3.5-MoE", "Gemma 4 MoE"]


def save_adapter(base, **settings):
    model = get_peft_model(
        base, LoraConfig(**{"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings)
    )
    model.save_pretrained("adapter")
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", MIXTURES)
def test_the_default_reaches_the_experts_and_leaves_routers_alone(family):
    # With this many layers, peft shortens the names that it saves, and reads those in another way.
    layers = {"num_hidden_layers": 4} if family == "DeepSeek-V3" else {}
    base, load = (
        families.save_model("base", family, TOKENIZER, **layers),
        families.FAMILIES[family].auto.from_pretrained,
    )
    module = train(base, lora=LoRA(2), trainer={"max_steps": 2})
    before = load(base).state_dict()
    experts = {name for name, weight in before.items() if ".experts." in name and weight.ndim == 3}
    routers = {name for name in before if "router" in name or name.endswith("gate.weight")}
    assert experts
    assert routers
    for folder in both_exports(module):
        changed = {name for name, weight in load(folder).state_dict().items() if not torch.equal(weight, before[name])}
        assert experts <= changed
        assert not routers & changed
        assert_logits(load(folder), policy_logits(module))
    for folder in both_exports(module, adapter=True):
        assert_logits(
            PeftModel.from_pretrained(load(base), folder, strict_adapter_check="error"), policy_logits(module)
        )


@pytest.mark.slow
@pytest.mark.parametrize("base_dtype", [None, "nf4"])
def test_the_default_skips_the_layers_that_mamba_does_not_call(base_dtype):
    base = save_model("base", "jamba", TOKENIZER, attn_layer_period=2, attn_layer_offset=1, num_experts=4)
    module = make_module(policy=base, lora=LoRA(2, base_dtype=base_dtype))
    (gradients,) = fit(module, max_steps=1).gradients
    assert set(gradients) == {name for name, weight in module.named_parameters() if weight.requires_grad}
    assert any("mamba.in_proj" in name for name in gradients)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("Qwen3", ["q_proj", "lm_head"]),
        slow("Qwen3", ["embed_tokens"]),
        slow("Gemma 3", ["lm_head"]),
        slow("gpt2", ["lm_head"]),
        slow("t5", ["q", "lm_head"]),
    ],
)
def test_an_adapter_on_one_of_two_tied_layers_is_merged_into_that_one(family, targets):
    save = families.save_model if family in families.FAMILIES else save_model
    module = train(save("base", family, TOKENIZER), lora=LoRA(2, target_modules=targets))
    expected, kind = policy_logits(module), type(module.networks.policy.model.get_base_model())
    for folder in both_exports(module):
        assert_logits(kind.from_pretrained(folder), expected)
    assert_logits(module.networks.policy.model, expected)


@pytest.mark.parametrize("fault", ["a stray weight", "a missing weight", "another size", "no such layer", "no weights"])
def test_an_adapter_that_does_not_fit_is_refused(fault):
    save_adapter(AutoModelForCausalLM.from_pretrained(save_model("base", tokenizer=TOKENIZER)))
    weights, config = load_file(file := "adapter/adapter_model.safetensors"), Path("adapter/adapter_config.json")
    name, weight = weights.popitem()
    change = {
        "a stray weight": {name: weight, name.replace("layers.1", "layers.7"): weight.clone()},
        "a missing weight": {},
        "another size": {name: weight[1:]},
    }
    save_file(weights | change.get(fault, {name: weight}), file)
    if fault == "no such layer":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["query"]}))
    if fault == "no weights":
        Path(file).write_bytes(b"cut")
    with pytest.raises(LitRLError, match=r"adapter 'adapter' doesn't fit its base|Can't read the weights of the ada"):
        ModelOrigin("adapter").load()


@pytest.fixture
def longer():
    tokenizer = make_tokenizer(FEW_CHARACTERS)
    tokenizer.add_tokens(["<tool>", "</tool>"])
    return tokenizer


def resized(tokenizer, tied=False):
    model = AutoModelForCausalLM.from_pretrained(save_model("base", tokenizer=TOKENIZER, tie_word_embeddings=tied))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return model


def test_an_added_token_without_an_embedding_is_refused_where_it_occurs(longer):
    fit(make_module(tokenizer=longer, reference=tiny()), max_steps=1)
    recorded = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<tool>"}]}
    rows = [recorded | {"evaluation_result": {"score": score}} for score in (0.0, 1.0)]
    for data in (make_data(["a<tool>"], batch_size=1), make_data(train=rows, batch_size=1)):
        with pytest.raises(LitRLError, match=r"id 15, but the model has embeddings for only 15 .*resize_token_emb"):
            fit(make_module(tokenizer=longer, rewards=lambda completions: [0] * len(completions)), data)


@pytest.mark.parametrize(
    ("given", "tied"),
    [
        slow("an object", False),
        ("an adapter", True),
        slow("an object", True),
        slow("an adapter", False),
        slow("kept", True),
    ],
)
def test_resized_embeddings_stay_with_the_adapter(given, tied, longer):
    policy = resized(longer, tied)
    if given != "an object":
        starting = save_adapter(policy, **{"modules_to_save": ["embed_tokens", "lm_head"]} if given == "kept" else {})
        assert_logits(ModelOrigin(policy := "adapter").load(), logits(starting))
    module = train(policy, tokenizer=longer, lora=LoRA(2))
    expected = policy_logits(module)
    assert expected.shape[-1] == len(longer)
    for folder in both_exports(module):
        assert_logits(AutoModelForCausalLM.from_pretrained(folder), expected)
    for folder in both_exports(module, adapter=True):
        assert_logits(AutoPeftModelForCausalLM.from_pretrained(folder), expected)
    loaded = GRPO.load_from_checkpoint(LAST).networks
    assert_logits(loaded.policy.model, expected)
    assert [x.requires_grad for x in loaded.parameters()] == [x.requires_grad for x in module.networks.parameters()]
