"""Each family in the manual's table trains, equals its own forward, and comes out as it went in."""

import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from lit_rl import LoRA
from lit_rl.checkpoints import export
from lit_rl.models.attention import attention_calls
from lit_rl.models.layers import cached_bytes
from tests.support import families
from tests.support.naive import assert_same_gradient, gradients, naive_scores
from tests.support.runs import LAST, SAVING, TOKENIZER, Echo, fit, logits, make_data, make_module, tiny, trace

pytestmark = pytest.mark.filterwarnings("error:.*slow:lit_rl.LitRLWarning")  # a fallback gives right results too

PAGE = (Path(__file__).parents[1] / "docs/reference/models.md").read_text(encoding="utf-8")
TABLE = {name: row for name, *row in re.findall(r"^\| (.+?) \| `(\w+)` \| (\w+) \|", PAGE, re.MULTILINE)}
QUICK = {("Gemma 4", "all"), ("gpt-oss", "LoRA"), ("DeepSeek-V3", "all"), ("Qwen3.5", "LoRA")}
KINDS = ["Gemma 4", "Gemma 4 MoE", "gpt-oss", "DeepSeek-V3", "Qwen3.5"]  # of attention, which back ends must know
CASES = [(name, weights, "cpu") for name in families.FAMILIES for weights in ("all", "LoRA")]
CASES += [(name, "all", backend) for name in KINDS for backend in ("portable", "cuda")]
CASES += [("Qwen3-MoE", "LoRA", "cuda")]


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr("lit_rl.modules.run.inform", lines.append)
    return lines


def logprobs(model, episodes):
    return torch.cat([naive_scores(model, episode, 0.9)[0] for episode in episodes])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_table_has_every_family():
    assert list(TABLE) == list(families.FAMILIES)


@pytest.mark.parametrize(
    ("name", "weights", "backend"),
    [pytest.param(*case, marks=() if case[:2] in QUICK and case[2] == "cpu" else pytest.mark.slow) for case in CASES],
)
def test_a_family(on_backend, said, name, weights, backend):
    on_backend(backend)
    (published, path), load = TABLE[name], families.FAMILIES[name].auto.from_pretrained
    folder, lora = families.save_model("model", name, TOKENIZER), LoRA(2) if weights == "LoRA" else None
    module = make_module(policy=folder, lora=lora, environment=Echo, group_size=3, kl_coef=0, lr=1e-2)
    run = trace(module, make_data(["a", "hah bed cafe fad"], batch_size=2), nudge=0.05, **SAVING)  # no adapter stays 0
    assert f"{published} takes the tuned path, on the {backend} back end." in said[0]
    assert ("recurrent layers" in said[0]) == (path == "hybrid")

    (rollout,), start = run.rollouts, run.start[0]
    episodes, expected = rollout.episodes, logprobs(start, rollout.episodes)
    assert {len(episode.steps) for episode in episodes} == {2}
    assert_close(rollout.sampler_logprobs[rollout.mask], expected)
    assert_close(rollout.old_logprobs[rollout.mask], expected)
    (-rollout.advantages[rollout.mask] * expected).mean().backward()
    assert_same_gradient(run.raw_gradients[0], gradients(start))

    with torch.no_grad():
        trained = logprobs(module.networks.policy.model, episodes)
        assert (trained - expected).abs().max() > 0.01
        export(LAST, "whole")
        assert load("whole").config.architectures == [published]
        assert_close(logprobs(load("whole"), episodes), trained)
        if lora:
            export(LAST, "adapter", adapter=True)
            assert_close(logprobs(PeftModel.from_pretrained(load(folder), "adapter"), episodes), trained)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:bitsandbytes packs only")
@pytest.mark.parametrize("lora", [None, LoRA(2, base_dtype="nf4")], ids=["all", "QLoRA"])
@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_family_trains_resumes_and_exports_in_bf16(name, lora):
    families.make_model(name, TOKENIZER).bfloat16().save_pretrained("model")
    for steps, checkpoint in [(1, None), (2, LAST)]:
        module = make_module(policy="model", lora=lora, environment=Echo, activation_checkpointing=True, lr=1e-2)
        record = fit(module, max_steps=steps, ckpt_path=checkpoint, precision="bf16-mixed", **SAVING)
    trained = {name for name, weight in module.named_parameters() if weight.requires_grad}
    assert set(record.gradients[0]) == trained  # or DDP would wait for the others
    assert record.metrics[0]["train/logprob_gap"] < 0.03
    export(LAST, "whole")
    with torch.autocast("cpu", torch.bfloat16):
        expected = logits(module.networks.policy.model)
    assert (logits(families.FAMILIES[name].auto.from_pretrained("whole")) - expected).abs().mean() < 0.05


@pytest.mark.parametrize(
    ("family", "settings", "reason"), [("llama", {"plain": True}, "`plain` is set"), ("t5", {}, "covers only decoders")]
)
def test_a_run_on_the_plain_path_says_why(said, family, settings, reason):
    fit(make_module(policy=tiny(family), **settings), max_steps=1)
    assert len(said) == 1
    assert re.search(f"takes the plain path.*{reason}", said[0])


@pytest.mark.parametrize("name", families.FAMILIES)
def test_the_estimate_of_the_cache_is_what_attention_is_handed(name):
    model = families.make_model(name, TOKENIZER)
    distinct = {call.value: call.key.nbytes + call.value.nbytes for call in attention_calls(model)}
    assert cached_bytes(model.config, 4) == sum(distinct.values())
