"""Pictures in `episodes.jsonl`, in what is printed, and on the page."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from lit_rl import LitRLError, RLDataModule
from lit_rl.callbacks.episodes import episode_record
from lit_rl.callbacks.samples import _transcript
from lit_rl.report import episodes, write_report
from lit_rl.runs.folder import RunFolder
from lit_rl.types import Picture, Sample
from tests.report.folders import MARKUP, save
from tests.report.pages import texts
from tests.support import vision
from tests.support.replay import make_episode, make_report, make_step
from tests.support.runs import fit, make_module

NOISE = np.random.default_rng(0).integers(256, size=(600, 800, 3), dtype=np.uint8)
PHOTO, SLIDE = Picture.from_image(Image.fromarray(NOISE)), Picture.from_image(vision.make_image())
HALF = Picture(PHOTO.data[:999])


def showing(picture, role="user"):
    return [{"role": role, "content": [{"type": "image", "image": picture}, {"type": "text", "text": MARKUP}]}]


def looking():
    steps = make_step("Zoom"), make_step("Ok", 1, observation=showing(SLIDE, "tool"))
    sample = Sample(0, showing(PHOTO), metadata={"mask": {"bytes": PHOTO.data}, "copy": PHOTO.as_url()})
    return make_episode(prompt=showing(PHOTO), steps=steps, sample=sample, final_observation=showing(HALF))


@pytest.fixture
def run(tmp_path):
    episode = replace(looking(), extras={"correct/reason": MARKUP, "private": "hidden"})
    return RunFolder(save(tmp_path / "run", [make_report([episode] * 4)] * 3))


def test_lines_hold_no_pixels_and_each_picture_has_one_thumbnail(run, tmp_path):
    lines = run.episodes.read_text().splitlines()
    assert (len(lines), max(map(len, lines)) < 3000) == (12, True)
    name = json.loads(lines[0])["prompt"][0]["content"][0]["image"]["hash"]
    assert Image.open(run.thumbnail(name)).size == (384, 288)
    assert len(list(run.thumbnails.iterdir())) == 2
    RunFolder(tmp_path / "next").copy_journals(run)
    assert RunFolder(tmp_path / "next").thumbnail(name).exists()


def test_predictions_and_samples_only_name_a_picture():
    assert len(json.dumps(episode_record(looking()))) < 2000
    assert f"[user] [picture {PHOTO.digest:016x}]{MARKUP}" in _transcript(looking())


def test_the_page_holds_each_thumbnail_once_and_only_those_that_fit(run, monkeypatch):
    assert write_report(run.path).read_text().count("data:image/jpeg") == 2
    monkeypatch.setattr(episodes, "PAGE_BYTES", 20_000)
    assert write_report(run.path).read_text().count("data:image/jpeg") == 1


def test_a_saved_episode_is_not_played_without_its_picture(run):
    module = make_module(
        policy=vision.make_model(), tokenizer=vision.make_tokenizer(), processor=vision.make_processor()
    )
    with pytest.raises(LitRLError, match=r"episodes.jsonl, line 1: .*places for a picture"):
        fit(module, RLDataModule(str(run.episodes), batch_size=1))


@pytest.mark.slow
def test_the_page_shows_thumbnails_and_reasons(run, browse):
    page = browse(run.path)
    photo, slide = (page.locator(f".pane {within} .thumbnail").first for within in (".prompt", ".episode"))
    assert [each.evaluate("image => image.naturalWidth") for each in (photo, slide)] == [384, 24]
    small = photo.bounding_box()["height"]
    photo.click()
    assert photo.bounding_box()["height"] > 2 * small
    assert texts(page.locator(".pane .episode").first, ".message")[-1] == f"correct says{MARKUP}"

    shutil.rmtree(run.thumbnails)
    assert (
        texts(browse(run.path), ".pane .prompt .message")[0] == f"user[picture {PHOTO.digest:016x}, not shown]{MARKUP}"
    )
