"""The processor and its settings go from a module's arguments to its runs, its checkpoints and its exports."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from transformers import AutoProcessor

from lit_rl import GRPO, LitRLError, LitRLWarning, LoRA, Picture, RLDataModule, Sampling
from lit_rl.checkpoints import export
from lit_rl.envs import StepResult
from tests.support import tiny, vision
from tests.support.processes import ROOT
from tests.support.runs import LAST, SAVING, fit

PICTURE = Picture.from_image(vision.make_image())
ROWS = [{"prompt": "Why?", "image": PICTURE}, {"prompt": "Who?"}]
WHOLE = {"do_image_splitting": False}


@pytest.fixture
def policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return vision.save_model(tmp_path / "policy")


def lengths(completions):
    return [len(str(completion)) for completion in completions]


def module_of(policy, **settings):
    return GRPO(policy, rewards=lengths, group_size=2, sampling=Sampling(3), **settings)


def tokens_of(processor):
    return len(processor(images=[PICTURE.open()], text="<image>")["input_ids"][0])


@pytest.mark.parametrize("by", ["settings", pytest.param("object", marks=pytest.mark.slow)])
def test_a_checkpoint_and_an_export_keep_the_runs_processor(policy, by):
    wanted = AutoProcessor.from_pretrained(policy, **WHOLE)
    assert tokens_of(wanted) < tokens_of(AutoProcessor.from_pretrained(policy))
    if by == "settings":
        module = module_of(policy, processor_kwargs=WHOLE)
    else:
        module = module_of(vision.make_model(), processor=wanted)
    run = fit(module, RLDataModule(ROWS, batch_size=2), max_steps=1, **SAVING)
    assert {item.length for episode in run.episodes for item in episode.prompt_media} == {tokens_of(wanted)}
    module.save_pretrained("saved")
    run.trainer.save_checkpoint(LAST)
    shutil.rmtree(policy)
    export(LAST, "exported")
    loaded = GRPO.load_from_checkpoint(LAST)
    loaded.save_pretrained("again")
    assert len(loaded.origin.processor.ids(PICTURE)) == tokens_of(wanted)
    assert len(loaded.generate([[{"role": "user", "content": [{"type": "image", "image": PICTURE.open()}]}]])) == 1
    for folder in ("saved", "exported", "again"):
        assert tokens_of(AutoProcessor.from_pretrained(folder)) == tokens_of(wanted)


@pytest.mark.slow
def test_an_adapter_goes_on_with_the_processor_that_it_was_trained_with(policy):
    module = module_of(policy, processor_kwargs=WHOLE, lora=LoRA())
    fit(module, RLDataModule(ROWS, batch_size=2), max_steps=1).trainer.save_checkpoint(LAST)
    module.save_pretrained("saved")
    export(LAST, "exported")
    export(LAST, "alone", adapter=True)
    for folder in ("saved/adapter", "exported/adapter", "alone"):
        assert module_of(folder).origin.processor.ids(PICTURE) == module.origin.processor.ids(PICTURE)


def test_a_run_on_text_loads_no_processor(policy):
    Path(policy, "processor_config.json").write_text("broken")
    module = module_of(policy)
    assert fit(module, RLDataModule(ROWS[1:], batch_size=1), max_steps=1).episodes
    with pytest.raises(LitRLError, match="Can't load the processor"):
        fit(module, RLDataModule(ROWS, batch_size=1), max_steps=1)


def test_a_template_that_only_the_processor_has_is_used(policy):
    template = Path(policy, "chat_template.jinja")
    text = template.read_text()
    Path(policy, "chat_template.json").write_text(json.dumps({"chat_template": text}))
    template.unlink()
    assert module_of(policy).tokenizer.chat_template == text


def test_settings_that_would_be_ignored_are_refused(policy):
    with pytest.raises(LitRLError, match="Did you mean 'do_image_splitting'"):
        module_of(policy, processor_kwargs={"do_image_spliting": False}).origin.processor(PICTURE)
    with pytest.raises(LitRLError, match="loaded already"):
        module_of(policy, processor=vision.make_processor(), processor_kwargs=WHOLE).data_needs()
    with pytest.raises(LitRLError, match="ignores a saved 'do_pan_and_scan'"):
        module_of(vision.save_model("gemma", "Gemma 3"), processor_kwargs={"do_pan_and_scan": True}).origin.processor.hf  # noqa: B018


def test_a_text_model_is_refused_before_it_loads(tmp_path):
    module = module_of(tiny.save_model(tmp_path))
    with pytest.raises(LitRLError, match=r"row 1: .*no vision tower"):
        fit(module, RLDataModule(ROWS))
    assert not hasattr(module, "networks")
    with pytest.raises(LitRLError, match="processor_kwargs are for pictures"):
        module_of(tmp_path, processor_kwargs=WHOLE).data_needs()


@vision.needs_torchvision
def test_max_pixels_bounds_qwens_tokens_in_a_run_and_in_its_export(tmp_path):
    policy = vision.save_model(tmp_path / "policy", "Qwen3-VL")
    usual, module = module_of(policy), module_of(policy, processor_kwargs={"max_pixels": 128})
    module.save_pretrained(tmp_path / "saved")
    counts = [len(each.origin.processor.ids(PICTURE)) for each in (usual, module, module_of(tmp_path / "saved"))]
    assert counts[0] > 128 // 8**2 >= counts[1] == counts[2]


def test_a_group_whose_openings_differ_only_in_their_pictures_is_noticed(policy):
    seeds = itertools.count()

    class Careless:
        def reset(self, row, seed):
            return vision.make_image(next(seeds))

        def step(self, text):
            return StepResult(None, done=True)

    with pytest.warns(LitRLWarning, match="opened differently"):
        fit(module_of(policy, environment=Careless), RLDataModule(ROWS[1:], batch_size=1), max_steps=1)


@pytest.mark.slow
def test_a_run_on_text_needs_no_pillow(policy):
    Path("site").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.lower().startswith(("pil", "torchvision", "matplotlib")):
            Path("site", package.name).symlink_to(package)
    script = f"""
from lit_rl import GRPO, RLDataModule, Sampling
from tests.support.runs import early_letters, fit
module = GRPO({policy!r}, rewards=early_letters, sampling=Sampling(3))
fit(module, RLDataModule(["Why?"], batch_size=1), max_steps=1)
module.save_pretrained({policy!r} + "-trained")
"""
    subprocess.run([sys.executable, "-S", "-c", script], env=os.environ | {"PYTHONPATH": f"{ROOT}:site"}, check=True)
    assert Path(f"{policy}-trained", "processor_config.json").exists()
