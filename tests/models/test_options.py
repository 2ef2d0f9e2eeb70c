"""A pinned revision, a reference of its own, and what comes with a model from the hub."""

import shutil
from hashlib import sha1
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.models.auto import tokenization_auto

from lit_rl import GRPO, LitRLError, LitRLWarning, LoRA, Sampling
from lit_rl.callbacks import RefreshReference
from lit_rl.cli import main
from tests.support import families
from tests.support.runs import LAST, TOKENIZER, fit, logits, make_data, make_module, tiny
from tests.support.tiny import CHATML, FEW_CHARACTERS, make_tokenizer, save_model
from tests.support.trained import assert_logits, both_exports, policy_logits, train

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning", "ignore:::peft")


@pytest.fixture
def upload(monkeypatch):
    """Moves a folder into a hub cache of the test's own, which is read offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def move(folder, name, revision="main"):
        repository, commit = Path("hub", f"models--{name.replace('/', '--')}"), sha1(revision.encode()).hexdigest()
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        if not Path(folder, "config.json").exists():  # as the cache remembers it
            (repository / ".no_exist" / commit).mkdir(parents=True)
            (repository / ".no_exist" / commit / "config.json").touch()
        shutil.move(folder, repository / "snapshots" / commit)

    return move


@pytest.fixture
def two_revisions(upload):
    upload(save_model("old", tokenizer=TOKENIZER), "org/model", "v1")
    upload(save_model("new", tokenizer=make_tokenizer(FEW_CHARACTERS, "new"), seed=1), "org/model")


@pytest.mark.slow
@pytest.mark.usefixtures("two_revisions")
def test_a_revision_is_kept_from_the_config_to_the_export():
    Path("rows.jsonl").write_text('{"prompt": "ab"}\n{"prompt": "cd"}\n')
    reference = save_model("reference", tokenizer=TOKENIZER, seed=2)
    Path("run.yaml").write_text(
        "model: {class_path: lit_rl.GRPO, init_args: {policy: org/model, revision: v1, lora: {rank: 2}, lr: 0.01, "
        f"reference: {reference}, kl_coef: 0.1, rewards: tests.support.runs.early_letters, "
        "sampling: {max_new_tokens: 4}}}\n"
        "data: {train: rows.jsonl, batch_size: 2}\n"
        "trainer: {max_steps: 1, default_root_dir: run, precision: 32}"
    )
    assert main(["fit", "-c", "run.yaml"]) == 0
    assert main(["fit", "-c", "run/config.yaml", "--ckpt_path=last", "--trainer.max_steps=2"]) == 0
    module = GRPO.load_from_checkpoint(last := f"run/{LAST}", trusted=True)
    assert (module.hparams.revision, module.tokenizer.chat_template) == ("v1", CHATML)
    assert_logits(module.networks.reference.copy.model, logits(tiny(seed=2)))
    with module.networks.policy.model.disable_adapter():
        assert_logits(module.networks.policy.model, logits(tiny()))
    assert main(["export", last, "merged"]) == main(["export", last, "adapter", "--adapter"]) == 0
    assert_logits(AutoModelForCausalLM.from_pretrained("merged"), policy_logits(module))
    assert_logits(AutoPeftModelForCausalLM.from_pretrained("adapter"), policy_logits(module))
    assert_logits(make_module(policy="adapter").origin.load(), policy_logits(module))
    AutoModelForCausalLM.from_pretrained("org/model", revision="v1").save_pretrained("copy")
    assert_logits(GRPO.load_from_checkpoint(last, policy="copy").networks.policy.model, policy_logits(module))


@pytest.mark.usefixtures("two_revisions")
def test_a_revision_that_pins_nothing_is_refused():
    with pytest.raises(LitRLError, match="'org/model' at revision v9"):
        fit(make_module(policy="org/model", revision="v9"))
    for policy in (tiny(), save_model("folder")):
        with pytest.raises(LitRLError, match="the policy is a folder or an object"):
            make_module(policy=policy, revision="v1")


@pytest.mark.usefixtures("two_revisions")
def test_an_adapter_on_the_hub_has_its_own_tokenizer_or_else_its_bases(upload):
    for revision, template in [("main", None), ("chat", "own")]:
        base = AutoModelForCausalLM.from_pretrained("org/model", revision="v1")
        get_peft_model(base, LoraConfig(), revision="v1").save_pretrained("adapter", save_embedding_layers=False)
        if template:
            make_tokenizer(FEW_CHARACTERS, template).save_pretrained("adapter")
        upload("adapter", "org/adapter", revision)
        module = make_module(policy="org/adapter", revision=revision, tokenizer=None)
        assert module.tokenizer.chat_template == (template or CHATML)
        assert_logits(module.origin.load(), logits(tiny()))


@pytest.mark.parametrize("lora", [None, LoRA(2)])
def test_kl_is_measured_against_the_reference_that_is_given(lora):
    seen, other = [], tiny("qwen3", seed=3)
    module = make_module(reference=save_model("other", "qwen3", TOKENIZER, seed=3), lora=lora)
    module.on_train_batch_end = lambda outputs, *_: seen.append(outputs["rollout"])
    fit(module, max_steps=2)
    for episode, found in zip(seen[-1].episodes, seen[-1].ref_logprobs, strict=True):
        ids, count = torch.tensor(episode.prompt_ids + episode.action_ids), len(episode.action_ids)
        expected = (other(ids[None, :-1]).logits[0] / 0.9).log_softmax(-1).gather(1, ids[1:, None])[-count:, 0]
        torch.testing.assert_close(found[:count], expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_run_resumes_with_its_reference_and_says_so_if_that_changed():
    def module(seed=3, **settings):
        return make_module(reference=tiny(seed=seed), lr=1e-2, **settings)

    whole = fit(module(), max_steps=2)
    train(None, reference=tiny(seed=3))
    torch.testing.assert_close(fit(module(), max_steps=2, ckpt_path=LAST).gradients, whole.gradients[1:])
    for changed in (module(seed=4), make_module()):
        with pytest.warns(LitRLWarning, match="had another reference"):
            fit(changed, max_steps=2, ckpt_path=LAST)
    with pytest.raises(LitRLError, match="without reference"):
        fit(GRPO.load_from_checkpoint(LAST, trusted=True))
    loaded = GRPO.load_from_checkpoint(LAST, trusted=True, reference=tiny(seed=3))
    torch.testing.assert_close(fit(loaded, max_steps=2, ckpt_path=LAST).gradients, whole.gradients[1:])


@pytest.mark.slow
def test_a_reference_loads_only_once_something_needs_it_and_is_never_refreshed():
    module = make_module(reference=tiny(seed=3), kl_coef=0)
    fit(module, max_steps=1)
    assert module.networks.reference is None
    module.kl_coef = 0.1
    fit(module, max_steps=1)
    assert_logits(module.networks.reference.copy.model, logits(tiny(seed=3)))
    with pytest.raises(LitRLError, match="can't be refreshed"):
        fit(module, None, RefreshReference(5))


def test_mistrals_tokenizer_keeps_its_template_where_mistral_common_is_installed(monkeypatch):
    """There transformers prefers a folder's tekken.json, unless it is told not to."""
    asked = []
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral3", "MistralCommonBackend")
    monkeypatch.setattr(tokenization_auto, "_use_mistral_format", lambda *_, **x: asked.append(x["mistral_format"]))
    module = make_module(policy=families.save_model("base", "Mistral 3", TOKENIZER), tokenizer=None)
    assert module.tokenizer.chat_template == CHATML
    assert set(asked) == {False}


def test_an_export_stops_where_training_did():
    module = train(save_model("base", tokenizer=TOKENIZER), lora=LoRA(2))
    for folder in both_exports(module) + both_exports(module, adapter=True):
        ends = GenerationConfig.from_pretrained(folder).eos_token_id
        assert AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ends) == ["<eos>", "<|im_end|>"]
    assert module.networks.policy.model.generation_config.eos_token_id == TOKENIZER.eos_token_id


def test_an_overlong_prompt_is_told_what_limits_it():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [2.0] * 2}
    policy = families.make_model(
        "Phi-3 and Phi-4", TOKENIZER, rope_parameters=rope, original_max_position_embeddings=16
    )
    module = make_module(policy=policy, sampling=Sampling(max_new_tokens=6))
    told = "20 tokens, but only 10 fit: the policy trains on 16 of its 512 positions, .* max_new_tokens takes 6"
    for attempt in (lambda: fit(module, make_data(["a" * 20])), lambda: module.generate(["a" * 20])):
        with pytest.raises(LitRLError, match=told) as caught:
            attempt()
        assert "max_prompt_tokens" not in str(caught.value)
    with pytest.raises(LitRLError, match="max_prompt_tokens is 8"):
        fit(module, make_data(["a" * 20], max_prompt_tokens=8))
