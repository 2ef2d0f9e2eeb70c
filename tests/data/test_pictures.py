"""However a row gives its pictures, the policy reads the same, and a bad picture is named by its row."""

import base64
import json
import struct
import threading
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from PIL import Image

from lit_rl import LitRLError, LitRLWarning, Picture, RLDataModule
from lit_rl.chat import ChatFormat, Processor
from lit_rl.data.demonstrations import Imitation
from lit_rl.data.needs import DataNeeds
from lit_rl.data.table import MAX_ROW_SIZE
from tests.support import vision
from tests.support.templates import assistant, user

TOKENIZER = vision.make_tokenizer()
HF = vision.make_processor(tokenizer=TOKENIZER)
CHAT = ChatFormat(TOKENIZER, processor=Processor(HF))
SLOT = {"type": "image"}


def saved(image, kind="PNG"):
    image.save(file := BytesIO(), kind)
    return file.getvalue()


ONE, TWO = Picture(saved(vision.make_image(1))), Picture(saved(vision.make_image(2, (32, 32)), "JPEG"))
URL = f"data:image/png;base64,{base64.b64encode(ONE.data).decode()}"


def parts(*pieces):
    typed = {str: lambda x: {"type": "text", "text": x}, Picture: lambda x: {"type": "image", "image": x}, dict: dict}
    return [typed[type(piece)](piece) for piece in pieces]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The data's folder, which is not the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("set/pictures").mkdir(parents=True)
    for name, picture in {"1.png": ONE, "\xe9.png": ONE, "copy of 1": ONE, "2.JPG": TWO}.items():
        Path("set/pictures", name).write_bytes(picture.data)
    return tmp_path / "set"


def as_file(*rows):
    Path("set/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "set/rows.jsonl"


def set_up(train, needs=None, **settings):
    data = RLDataModule(train, **{"shuffle": False, "batch_size": 2} | settings)
    usual = {"processor": Processor(HF), "max_prompt_tokens": settings.get("max_prompt_tokens")}
    fixed = DataNeeds(TOKENIZER, **usual | (needs or {}))
    data._current_needs = lambda: fixed
    data.setup("fit")
    return data


def first_batch(train, needs=None, **settings):
    return next(iter(set_up(train, needs, **settings).train_dataloader()))


def check(batch, *contents):
    for row, content in enumerate(contents):
        assert batch.samples[row].prompt == [user(content)]
        assert batch.prompt_input(row) == CHAT.prompt_input([user(content)])


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "image": "pictures/1.png"},
        {"prompt": "Why?", "Image": "pictures/copy of 1"},
        {"prompt": "Why?", "image": "pictures\\e\u0301.png"},
        {"prompt": "Why?", "image": "set/pictures/1.png"},
        {"prompt": "Why?", "image": " pictures/1.png "},
        {"prompt": "Why?", "image": URL, "images": [URL]},
        {"prompt": "Why?", "images": [URL.partition(",")[2]]},
        {"prompt": "<image>Why?", "images": [{"bytes": None, "path": "pictures/1.png"}]},
        {"prompt": [user("Why?")], "image": "pictures/1.png"},
        {"prompt": [user("<image>Why?")], "images": [{"image": "pictures/1.png"}]},
        {"prompt": [user(parts(SLOT, "Why?"))], "images": ["pictures/1.png"]},
        {"prompt": [user(parts(SLOT | {"path": "pictures/1.png"}, "Why?"))]},
        {"prompt": [user(parts({"type": "image_url", "image_url": {"url": URL}}, "Why?"))]},
        {"prompt": [{"from": "human", "value": "<image>Why?"}], "image": "pictures/1.png"},
    ],
)
def test_every_layout_gives_the_same_prompt_beside_a_row_of_text(row):
    batch = first_batch(as_file(row, {"prompt": [user("Who?")]}))
    check(batch, parts(ONE, "Why?"), "Who?")
    assert batch.samples[0].metadata == {}


def test_pictures_fill_their_places_in_order(folder):
    names = ["pictures/2.JPG", (folder / "pictures/copy of 1").as_uri()]
    rows = [{"prompt": "Is <image> like <image>?", "images": names}, {"prompt": "Is <image> a tag?", "images": []}]
    check(first_batch(as_file(*rows)), parts("Is ", TWO, " like ", ONE, "?"), "Is <image> a tag?")
    rows = [{"q": "Why", "left": names[0], "right": names[1]}]
    batch = first_batch(as_file(*rows), prompt_template="<image>{q}<image>", image_column=["right", "left"])
    check(batch, parts(ONE, "Why", TWO))
    batch = first_batch(as_file({"a": {"b": [user("Why?")]}, "image": names[0]}), prompt_column="a.b")
    check(batch, parts(TWO, "Why?"))


@pytest.mark.parametrize("holder", ["PIL", "opened", "array", "pandas", "CSV", "Dataset", "Parquet", "folder"])
def test_every_holder_gives_the_same_pixels(holder):
    pixels = [ONE.open(), TWO.open()]
    cells = {
        "opened": [Image.open(BytesIO(picture.data)) for picture in (ONE, TWO)],
        "array": list(map(np.asarray, pixels)),
        "CSV": ["pictures/1.png", "pictures/2.JPG"],
    }.get(holder, pixels)
    prompt = [user([SLOT | {"text": None}, *parts("Why?")])]
    train = rows = [{"prompt": prompt, "images": cells}, {"prompt": [user(parts("Who?"))], "images": []}]
    prompt[0]["content"].insert(0, SLOT)
    if holder == "pandas":
        train = pandas.DataFrame(rows)
    elif holder == "CSV":
        pandas.DataFrame(rows).to_csv(train := "set/rows.csv", index=False)
    elif holder in ("Dataset", "Parquet", "folder"):
        train = datasets.Dataset.from_list(rows)
    if holder == "Parquet":
        train.to_parquet(train := "set/rows.parquet")
    elif holder == "folder":
        train.save_to_disk(train := "set/saved")
    batch = first_batch(train)
    shown = batch.prompt_input(0).pictures
    assert [each.open().tobytes() for each in shown] == [each.tobytes() for each in pixels]
    check(batch, parts(*shown, "Why?"), "Who?")


def test_a_column_that_names_no_picture_is_metadata_and_an_environment_gets_its_own():
    batch = first_batch([{"prompt": "Why?", "image": "python:3.11"}])
    assert (batch.samples[0].prompt, batch.samples[0].metadata) == ("Why?", {"image": "python:3.11"})
    batch = first_batch(as_file({"image": "pictures/1.png"}), {"has_environment": True})
    assert batch.samples[0].metadata == {"image": ONE}


@pytest.mark.parametrize("cell", ["pictures/1.png", [URL], {"bytes": TWO.data}, ONE.open()], ids=type)
def test_pictures_under_another_name_are_not_overlooked_in_silence(cell, recwarn):
    rows = [{"prompt": "Why?", "photo": cell, "page": "https://example.org", "tests": b"\x00"}]
    with pytest.warns(LitRLWarning, match=r"pictures in \['photo'\]"):
        set_up(rows)
    set_up(rows, image_column=[])
    set_up(rows, {"processor": None})
    set_up([rows[0] | {"image": ONE.data}])
    assert not recwarn.list


def test_a_rows_pictures_may_be_larger_than_its_text_may_be():
    photograph = Picture(TWO.data + bytes(MAX_ROW_SIZE))
    for cell in (photograph, {"bytes": photograph.data}):
        check(first_batch([{"prompt": "Why?", "image": cell}]), parts(photograph, "Why?"))
    with pytest.raises(LitRLError, match=r"row 1: .*16 MiB"):
        set_up([{"prompt": "a" * MAX_ROW_SIZE, "image": ONE.data}])


def test_only_drawn_pictures_are_decoded(monkeypatch):
    rows = [{"prompt": "Why?", "image": saved(vision.make_image(seed, (8 + seed, 8)))} for seed in range(30)]
    opened = set()
    monkeypatch.setattr(Picture, "open", lambda self, usual=Picture.open: opened.add(self) or usual(self))
    data = set_up(rows, max_prompt_tokens=1000)
    assert (opened, data.has_pictures) == (set(), True)
    next(iter(data.train_dataloader()))
    assert opened == {Picture(row["image"]) for row in rows[:2]}


@pytest.mark.parametrize("prompt", [{"prompt": "Why?"}, {"prompt": [user("Why?")]}, {"q": "Why?"}])
def test_the_validation_split_goes_by_the_picture_and_not_by_its_path(prompt):
    for seed in range(12):
        for name in "ab":
            vision.make_image(seed).save(f"set/{name}{seed}.png")
    rows = [prompt | {"image": f"{name}{seed}.png"} for seed in range(12) for name in "ab"]
    data = set_up(as_file(*rows), val_split=4, prompt_template="{q}" if "q" in prompt else None)
    train, val = (set((data.splits(stage)[None].rows // 2).tolist()) for stage in ("train", "val"))
    assert (len(train), len(val), train & val) == (8, 4, set())


def test_recorded_episodes_are_grouped_by_their_pictures():
    chat = {"messages": [user("Why?"), assistant("So")], "evaluation_result": {"score": 1}}
    rows = [chat | {"image": f"pictures/{name}"} for name in ("1.png", "2.JPG", "copy of 1")]
    episodes = first_batch(as_file(*rows)).episodes
    assert [(each.group, each.pictures) for each in episodes] == [(0, (ONE,)), (0, (ONE,)), (1, (TWO,))]


def test_limits_count_a_pictures_tokens():
    rows = [{"prompt": "a", "image": TWO.data}, {"prompt": "A longer text", "image": None}]
    longest = len(CHAT.prompt_input([user(parts(TWO, "a"))]))
    assert set_up(rows, max_prompt_tokens=longest).longest_prompt() == longest
    with pytest.raises(LitRLError, match=f"row 1: A prompt has {longest} tokens"):
        set_up(rows, max_prompt_tokens=longest - 1)
    with pytest.raises(LitRLError, match=r"row 2: .* leave no room"):
        set_up(rows[::-1], max_prompt_tokens=longest - 2, overlong="cut_left")
    with pytest.warns(LitRLWarning, match="dropped 1 of 2"):
        assert set_up(rows, max_prompt_tokens=longest - 1, overlong="drop").splits("train")[None].rows.tolist() == [1]


TURNS = [user("<image>Why?"), assistant("An <image>"), user("And <image>"), assistant("So")]


@pytest.mark.parametrize("row", [{"messages": TURNS}, {"prompt": TURNS[:1], "completion": TURNS[1:]}])
def test_a_demonstration_has_pictures_in_any_of_its_users_turns(row):
    file = as_file(row | {"images": ["pictures/1.png", "pictures/2.JPG"]})
    (episode, _) = first_batch(file, {"imitation": Imitation(None, False)}).episodes
    whole = CHAT.prompt_input([user(parts(ONE, "Why?")), TURNS[1], user(parts("And ", TWO))])
    assert episode.input == whole.followed_by(episode.steps[1].action_ids)
    assert [step.action for step in episode.steps] == ["An <image>", "So"]


def test_a_reference_is_imitated_after_a_picture():
    file = as_file({"prompt": "Why?", "image": "pictures/1.png", "answer": 3})
    episode = first_batch(file, {"imitation": Imitation(None, False)}).episodes[0]
    assert (episode.prompt, episode.pictures, episode.steps[0].action) == ([user(parts(ONE, "Why?"))], (ONE,), "3")


def png_of(width, height):
    """A header alone claims the size."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return ONE.data[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE.data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"image": "gone.png"}, "there is no picture 'gone.png'"),
        ({"image": "set"}, "there is no picture 'set'"),
        ({"image": "a" * 5000}, "can't be read|there is no picture"),
        ({"image": b"<html>"}, "no format that Pillow reads"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"}, "no format that Pillow reads"),
        ({"image": ONE.data[:-30]}, "file is broken"),
        ({"image": TWO.data[:-40]}, "file is broken"),
        ({"image": png_of(40_000, 25_000)}, "limit of 150,000,000 pixels"),
        ({"image": png_of(16_000, 10_000)}, "16,000 × 10,000 pixels"),
        ({"image": Image.new("L", (0, 9))}, "0 × 9 pixels"),
        ({"image": np.zeros((2, 2, 3))}, "must be NumPy's uint8"),
        ({"image": 7}, "must be a PIL image"),
        ({"image": ONE.data, "images": [TWO.data]}, "'image' and 'images' differ"),
        ({"prompt": "<image><image>", "image": ONE.data}, "2 places for a picture .* hold 1"),
        ({"prompt": [user([SLOT])]}, "1 places for a picture .* hold 0"),
        ({"prompt": [{"role": "system", "content": "a"}], "image": ONE.data}, "no user's message"),
    ],
)
def test_a_bad_picture_is_refused_at_the_start_by_its_row(more, cause):
    with pytest.raises(LitRLError, match=f"row 2: .*({cause})"):
        set_up([{"prompt": "a", "image": ONE.data}, {"prompt": "a"} | more])


def test_a_fault_that_only_decoding_shows_names_its_row_too():
    rows = [{"prompt": "a", "image": TWO.data + b"a video"}, {"prompt": "a", "image": saved(ONE.open(), "BMP")[:-40]}]
    set_up(rows)
    with pytest.raises(LitRLError, match=r"row 2: .*file is broken"):
        first_batch(rows)


def test_a_policy_without_a_tower_is_refused_at_the_start():
    with pytest.raises(LitRLError, match=r"row 2: .*no vision tower"):
        set_up([{"prompt": "a"}, {"prompt": "a", "image": ONE.data}], {"processor": None})


def test_a_web_address_is_fetched_once_and_only_if_allowed(folder, monkeypatch):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(folder / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            site = f"http://127.0.0.1:{server.server_port}"
            rows = [{"prompt": "Why?", "image": f"{site}/pictures/\xe9.png?size=2%20 3"}]
            with pytest.raises(LitRLError, match=r"row 1: .*set fetch_images"):
                set_up(rows)
            assert not asked
            check(first_batch(rows, fetch_images=True), parts(ONE, "Why?"))
            assert asked == ["/pictures/%C3%A9.png?size=2%20%203"]
            for path, cause in [("gone.png", "404"), ("pictures/", "no format")]:
                with pytest.raises(LitRLError, match=f"row 1: .*{cause}"):
                    set_up([{"prompt": "a", "image": f"{site}/{path}"}], fetch_images=True)
        finally:
            server.shutdown()
