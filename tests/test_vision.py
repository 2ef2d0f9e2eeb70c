"""Whole runs with pictures: each family against its own forward, the five promises, and how long features last."""

from collections import Counter
from functools import partial

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from lit_rl import GRPO, PPO, LitRLError, LoRA, Sampling
from lit_rl.checkpoints import export
from lit_rl.losses import Distillation, Supervised
from lit_rl.models import seeing
from lit_rl.models.vision import Vision
from tests.support import vision
from tests.support.naive import assert_same_gradient, gradients
from tests.support.promises import assert_padding_changes_nothing, assert_same_run
from tests.support.runs import LAST, SAVING, fit, make_data, trace, validate
from tests.support.tiny import FEW_CHARACTERS, make_model
from tests.support.vision import ROWS, TEXT, Shows, data, own_logprobs, question, saved, seeing_module

pytestmark = pytest.mark.filterwarnings("error:.*slow:lit_rl.LitRLWarning")  # a fallback gives right results too

load = AutoModelForImageTextToText.from_pretrained


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.fixture
def encoded(monkeypatch):
    """The pictures that a tower has turned into features."""
    pictures, compute = [], Vision._compute
    monkeypatch.setattr(Vision, "_compute", lambda self, picture: pictures.append(picture) or compute(self, picture))
    return pictures


def never_equal(completions):
    return [0.13 * place**2 for place in range(len(completions))]


def family_cases():
    for param in vision.FAMILY_PARAMS:
        for weights in ("all", "LoRA"):
            slow = [pytest.mark.slow] * ((*param.values, weights) != ("Idefics3", "all"))
            yield pytest.param(*param.values, weights, marks=[*param.marks, *slow])


@pytest.mark.parametrize(("name", "weights"), list(family_cases()))
def test_a_family_over_two_turns_with_two_pictures(name, weights):
    processor, lora = AutoProcessor.from_pretrained(saved(name)), LoRA(2) if weights == "LoRA" else None
    module = seeing_module(name=name, lora=lora, rewards=never_equal, environment=Shows, kl_coef=0, lr=1e-2)
    run = trace(module, data(), nudge=0.05, **SAVING)
    assert module.networks.tuned

    (rollout,), start = run.rollouts, run.start[0]
    episodes = rollout.episodes
    expected = own_logprobs(start, processor, episodes, 0.9)
    assert [(len(each.steps), len(each.pictures)) for each in episodes[::3]] == [(2, 2), (2, 2), (2, 1)]
    assert_close(rollout.sampler_logprobs[rollout.mask], expected)
    assert_close(rollout.old_logprobs[rollout.mask], expected)
    (-rollout.advantages[rollout.mask] * expected).mean().backward()
    assert_same_gradient(run.raw_gradients[0], gradients(start))

    with torch.no_grad():
        trained = module.networks.policy(episodes, 0.9).logprobs
        assert (trained - expected).abs().max() > 0.01
        export(LAST, "whole")
        assert_close(own_logprobs(load("whole"), AutoProcessor.from_pretrained("whole"), episodes, 0.9), trained)
        if lora:
            export(LAST, "adapter", adapter=True)
            adapted = PeftModel.from_pretrained(load("model"), "adapter")
            assert_close(own_logprobs(adapted, processor, episodes, 0.9), trained)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "name"), [(GRPO, "Gemma 3"), (PPO, "Idefics3")])
def test_neither_padding_nor_the_split_changes_anything(algorithm, name):
    def train(**settings):
        module = seeing_module(algorithm, name, environment=Shows, epochs=2, optimizer=torch.optim.SGD, **settings)
        return trace(module, data(), nudge=0.03)

    saved(name)
    usual = train()
    assert usual.logged("logprob_gap")[0] < 1e-5
    assert_padding_changes_nothing(train, usual)
    assert_same_run(train(micro_batch_tokens=1, cache_gb=2e-5), usual)
    assert_same_run(train(plain=True, micro_batch_tokens=300), usual)


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_run_and_takes_its_checkpoints_tower():
    make = partial(seeing_module, environment=Shows, kl_coef=0)
    saved()
    whole = fit(make(), data(batch_size=2))
    fit(make(), data(batch_size=2), max_steps=1, **SAVING)
    saved(seed=1)
    with pytest.warns(match="began from another model"):
        resumed = fit(make(), data(batch_size=2), ckpt_path=LAST)
    assert resumed.samples == whole.samples[1:]
    torch.testing.assert_close(resumed.gradients, whole.gradients[1:], atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:bitsandbytes packs only")
@pytest.mark.parametrize("lora", [None, LoRA(2, base_dtype="nf4")], ids=["all", "QLoRA"])
@pytest.mark.parametrize("name", ["Idefics3", "Gemma 3", pytest.param("Qwen3-VL", marks=vision.needs_torchvision)])
def test_in_bf16_the_tower_comes_out_as_it_went_in(name, lora):
    saved(name)
    module = seeing_module(name=name, lora=lora, environment=Shows, activation_checkpointing=True)
    record = fit(module, data(), max_steps=1, precision="bf16-mixed", **SAVING)
    assert set(record.gradients[0]) == {name for name, weight in module.named_parameters() if weight.requires_grad}
    assert record.logged("logprob_gap")[0] < 0.03
    export(LAST, "whole")
    before, after = (load(folder, dtype=torch.bfloat16).state_dict() for folder in ("model", "whole"))
    assert all(torch.equal(before[f"model.{key}"], after[f"model.{key}"]) for key in module.networks.visions[0].weights)


@pytest.mark.parametrize(("spare_bytes", "times"), [(0, 2), pytest.param(1e6, 1, marks=pytest.mark.slow)])
def test_a_picture_is_encoded_at_most_once_a_rollout_for_all_networks(encoded, monkeypatch, spare_bytes, times):
    teacher = load(saved())
    teacher.lm_head.weight.data *= 2
    module = seeing_module(PPO, critic="model", losses=[Distillation(teacher)], environment=Shows, epochs=2)
    monkeypatch.setattr("lit_rl.models.vision.SPARE_BYTES", spare_bytes)
    shown = {picture for episode in fit(module, data(), max_steps=2).episodes for picture in episode.pictures}
    assert len(shown) == 4
    assert Counter(encoded[1:]) == dict.fromkeys(shown, times)  # The start-up check's comes first.


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 2])
def test_features_last_no_longer_than_their_rollouts(encoded, monkeypatch, staleness):
    def features(self, picture, usual=Vision.features):
        held.append(len(self._features))
        return usual(self, picture)

    held, rows = [], [question(seed) for seed in range(24)]
    monkeypatch.setattr(Vision, "features", features)
    monkeypatch.setattr("lit_rl.models.vision.SPARE_BYTES", 3000)  # one picture's
    module = seeing_module(policy=saved(), max_staleness=staleness)
    fit(module, data(rows, batch_size=2), max_steps=10)
    assert len(encoded) == len(set(encoded))
    assert max(held) <= 2 + 2 * (1 + 2 * staleness)
    held.clear()
    validate(module, data(rows, val=rows, val_batch_size=2))
    for row in rows[:6]:
        module.generate([[{"role": "user", "content": [{"type": "image", "image": row["image"]}]}]])
    assert max(held) <= 3


def test_a_run_without_pictures_never_runs_the_tower_or_loads_the_processor(monkeypatch):
    monkeypatch.setattr(Vision, "run_tower", None)
    module = seeing_module(policy=saved())
    fit(module, make_data(), max_steps=1)
    assert "hf" not in vars(module.origin.processor)


@pytest.mark.slow
def test_a_teacher_with_another_tower_sees_through_its_own():
    processor = AutoProcessor.from_pretrained(saved())
    module = seeing_module(losses=[Distillation(saved(folder="teacher", seed=1))], environment=Shows)
    (rollout,) = fit(module, data(), max_steps=1).rollouts
    with torch.no_grad():
        expected = own_logprobs(load("teacher"), processor, rollout.episodes, 0.9)
    assert_close(rollout.flat.frozen_logprobs["teacher"], expected)


@pytest.mark.slow
def test_demonstrations_and_generate():
    processor = AutoProcessor.from_pretrained(saved())
    answers = ["aaa", "bbb"]
    rows = [question(seed) | {"completion": [{"role": "assistant", "content": x}]} for seed, x in enumerate(answers)]
    module = seeing_module(losses=[Supervised()], rewards=None, kl_coef=0, lr=1e-2, sampling=Sampling(5))
    run = fit(module, data(rows), max_steps=60)
    with torch.no_grad():
        expected = -own_logprobs(load("model"), processor, run.rollouts[0].episodes).mean()
    assert run.logged("losses/supervised")[0] == pytest.approx(expected.item(), abs=1e-4)
    parts = [[{"type": "image", "image": row["image"]}, {"type": "text", "text": "ab"}] for row in rows]
    assert module.generate([[{"role": "user", "content": each}] for each in parts], Sampling(5, 0)) == answers


@pytest.mark.slow
def test_a_teacher_that_is_blind_or_expands_otherwise_is_refused_at_the_start():
    saved()
    blind = make_model("llama", vision.make_tokenizer("Idefics3", FEW_CHARACTERS))
    with pytest.raises(LitRLError, match=r"the teacher .* is a llama model, which lit_rl can't show them to"):
        fit(seeing_module(losses=[Distillation(blind)]), data(), max_steps=0)
    processor = AutoProcessor.from_pretrained(saved(folder="teacher", seed=1), do_image_splitting=False)
    processor.save_pretrained("teacher")
    with pytest.raises(LitRLError, match="The teacher 'teacher' expands a picture to other tokens"):
        fit(seeing_module(losses=[Distillation("teacher")]), data(), max_steps=0)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [ROWS, [TEXT]], ids=["in the data", "from the environment"])
def test_the_check_catches_a_picture_that_is_read_wrongly_before_any_update(monkeypatch, rows):
    monkeypatch.setattr(seeing, "_is_two_way", lambda _: False)
    module = seeing_module(name="Gemma 3", policy=saved("Gemma 3"), environment=Shows)
    with pytest.raises(LitRLError, match="With a picture, the policy departs from transformers' own forward"):
        fit(module, data(rows), max_steps=1)
    assert module.global_step == 0
