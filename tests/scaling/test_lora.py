"""LoRA: the reference, the frozen base, and what is saved."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from lit_rl import LitRLError, LoRA
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.scorer import TokenScorer
from lit_rl.types import Episode, Sample, Step
from tests.support.runs import TOKENIZER, assert_same, fit, logits, make_module, tiny
from tests.support.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

EPISODE = Episode(Sample(0, ""), 0, "", (5, 9), (Step(0, action_ids=(6, 11, 7)),))


def logprobs(model):
    """Of `EPISODE`, whose tokens `logits` feeds."""
    return logits(model)[0, 1:4].log_softmax(dim=-1)[range(3), EPISODE.action_ids]


@torch.no_grad()
def reference_logprobs(module):
    with module.networks.reference.scorer(module.device, None) as scorer:
        return scorer([EPISODE], 1.0).logprobs


def trained_adapter(base):
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return get_peft_model(base, config).eval()


@pytest.mark.parametrize("start", ["base", "adapter folder", "PeftModel"])
def test_the_reference_is_the_starting_policy(start):
    policy = starting = tiny()
    if start != "base":
        policy = starting = trained_adapter(
            AutoModelForCausalLM.from_pretrained(save_model("base", "llama", TOKENIZER))
        )
        assert not torch.allclose(logprobs(starting), logprobs(tiny()), atol=1e-2)
    if start == "adapter folder":
        starting.save_pretrained(policy := "adapter")
    expected = logprobs(starting)

    module = make_module(policy=policy, lora=LoRA() if start == "base" else None, lr=1e-2)
    record = fit(module, max_steps=2)
    trained = logprobs(module.networks.policy.model)

    assert record.metrics[0]["train/kl"] == pytest.approx(0, abs=1e-5)
    assert all("lora_" in name for name in record.gradients[0])
    assert not torch.allclose(trained, expected, atol=1e-2)
    torch.testing.assert_close(reference_logprobs(module), expected)
    assert torch.equal(logprobs(module.networks.policy.model), trained)  # scoring put the trained adapter back


def test_neither_the_reference_nor_decoding_copies_the_base():
    module = make_module(lora=LoRA(rank=2, base_dtype="bfloat16"))
    module.configure_model()
    networks = module.networks
    weights = dict(networks.policy.model.named_parameters())
    base = {weight.data_ptr() for weight in weights.values() if not weight.requires_grad}

    held = vars(networks.reference).values()
    assert [item for item in held if isinstance(item, TokenScorer)] == [networks.policy]
    assert [set(item) for item in held if isinstance(item, dict)] == [{name for name in weights if "lora_" in name}]
    for dtype in (None, torch.bfloat16):
        policy = PolicyCopy(networks.blueprint, networks.backend, dtype, True, 1e6)
        policy.refresh()
        assert base <= {weight.data_ptr() for weight in policy.model.parameters()}


@pytest.mark.parametrize(("given_as", "precision"), [("folder", "32-true"), ("object", "bf16-mixed")])
def test_a_bf16_base_trains_fp32_adapters_and_merges_in_fp32(given_as, precision, device):
    policy = save_model("base", "llama", TOKENIZER) if given_as == "folder" else tiny()
    module = make_module(policy=policy, lora=LoRA(base_dtype="bfloat16"))
    record = fit(module, max_steps=2, precision=precision, accelerator=device)
    kinds = {(weight.requires_grad, weight.dtype) for weight in module.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert module.networks.policy.tuned
    assert all(metrics["train/grad_norm"] > 0 and metrics["train/logprob_gap"] < 0.05 for metrics in record.metrics)

    module.save_pretrained("merged")
    expected = logits(deepcopy(module.networks.policy.model).float())
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("merged")), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_a_base_that_was_published_in_bf16_stays_so_under_mixed_precision_and_no_result_changes(tied):
    tiny(tie_word_embeddings=tied).bfloat16().save_pretrained("base")
    trained_adapter(AutoModelForCausalLM.from_pretrained("base")).save_pretrained("adapter")
    narrow, wide = (make_module(policy="adapter", lora=LoRA(base_dtype=dtype)) for dtype in (None, "float32"))
    assert_same(*(fit(module, max_steps=2, precision="bf16-mixed") for module in (narrow, wide)), tolerance=0)

    def in_bf16(module):
        return {name.split(".")[-2] for name, weight in module.named_parameters() if weight.dtype == torch.bfloat16}

    assert in_bf16(narrow) == {"base_layer", *(f"{name}_proj" for name in ("k", "o", "gate", "up", "down"))} | (
        set() if tied else {"lm_head"}
    )
    assert not in_bf16(wide)
    assert_same(*(fit(module, max_steps=1) for module in (narrow, wide)), tolerance=0)  # a later Trainer, in fp32
    assert not in_bf16(narrow)


@pytest.mark.parametrize(("published", "precision"), [(torch.float32, "bf16-mixed"), (torch.bfloat16, "32-true")])
def test_any_other_base_is_in_fp32(published, precision):
    tiny().to(published).save_pretrained("base")
    module = make_module(policy="base", lora=LoRA(rank=2))
    fit(module, max_steps=1, precision=precision)
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {}), ("llama", {"tie_word_embeddings": True}), pytest.param("t5", {}, marks=pytest.mark.slow)],
)
def test_merged_and_adapter_folders_load_in_plain_transformers_and_peft(family, settings):
    base = save_model("base", family, TOKENIZER, **settings)
    load = (AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM).from_pretrained
    module = make_module(policy=base, lora=LoRA(rank=2), lr=1e-2)
    fit(module, max_steps=1)
    expected = logits(module.networks.policy.model)
    module.save_pretrained("merged")
    module.save_pretrained("adapter", adapter=True)

    merged = load("merged")
    assert not torch.allclose(expected, logits(load(base)), atol=1e-2)
    assert merged.get_output_embeddings().weight is merged.get_input_embeddings().weight
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(load(base), "adapter")), expected)
    assert torch.equal(logits(module.networks.policy.model), expected)  # merging left the live policy alone


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"lora": LoRA(target_modules=["nothing"])}, "lora.target_modules"),
        (lambda: {"policy": trained_adapter(tiny()).requires_grad_(False)}, "is_trainable=True"),
        (
            lambda: {"policy": get_peft_model(tiny(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))},
            "learns a prompt",
        ),
    ],
)
def test_adapters_that_cannot_train_are_refused(settings, message):
    with pytest.raises(LitRLError, match=message):
        make_module(**settings()).configure_model()
