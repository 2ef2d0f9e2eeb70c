"""Runs, checkpoints, data and models at URLs, under a plain Trainer."""

import io
import json
import os
import threading
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lit_rl import GRPO, LitRLError, LoRA
from lit_rl.callbacks import Checkpoints, EpisodeLog
from lit_rl.checkpoints import export
from lit_rl.data.pictures import RowPictures
from lit_rl.data.reading import read_table
from lit_rl.runs import mirror, store
from tests.support.runs import early_letters, fit, logits, make_data, make_module, make_trainer, validate, weights_of
from tests.support.stores import down, new_machine
from tests.support.vision import make_image

URL = "memory://b/run"
IN_BUCKET = {"enable_checkpointing": True, "default_root_dir": URL}


class At(Callback):
    """Does something as a step is about to start."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            self.action()


@pytest.fixture(autouse=True)
def _with_no_folder_named_like_a_url(bucket):
    yield
    assert not list(Path().glob("*:*"))
    assert not store.RUNNING


@pytest.mark.parametrize("place", ["default_root_dir", "dirpath"])
def test_a_run_resumes_on_another_machine_as_if_unbroken(bucket, monkeypatch, place):
    def train(steps):
        saver = Checkpoints(1, keep_last=1, dirpath=f"{URL}/checkpoints" if place == "dirpath" else None)
        settings = IN_BUCKET | ({"default_root_dir": "."} if place == "dirpath" else {})
        return fit(make_module(), None, saver, ckpt_path="last", max_steps=steps, **settings)

    with pytest.warns(UserWarning, match="no last checkpoint"):
        train(2)
    new_machine(monkeypatch)
    resumed, unbroken = train(3), fit(make_module())
    assert resumed.samples == unbroken.samples[2:]
    assert torch.equal(weights_of(resumed.module), weights_of(unbroken.module))
    assert [name for name in bucket.names("b/run/checkpoints") if "step" in name] == ["step-000003.ckpt"]
    assert [key for key in bucket.asked("get_file") if "step" in key] == ["/b/run/checkpoints/step-000002.ckpt"]
    assert resumed.trainer.checkpoint_callback.last_model_path == f"{URL}/checkpoints/step-000003.ckpt"
    assert not list(Path(os.environ["LIT_RL_WORK_DIR"]).glob("**/*.ckpt"))

    loaded = GRPO.load_from_checkpoint(f"{URL}/checkpoints/last.ckpt", policy=make_module().origin.given)
    assert torch.equal(logits(loaded.networks.policy.model), logits(resumed.module.networks.policy.model))


def test_a_fresh_run_keeps_an_earlier_ones_checkpoints_and_journals(bucket):
    for _ in range(2):
        fit(make_module(), None, EpisodeLog(), max_steps=1, **IN_BUCKET)
    names = {"checkpoints/step-000001.ckpt", "checkpoints-2/step-000001.ckpt", "episodes.jsonl", "episodes-1.jsonl"}
    assert names <= set(bucket.names("b/run"))
    assert bucket.files.cat("b/run/episodes-1.jsonl") == bucket.files.cat("b/run/episodes.jsonl") != b""


def test_a_callback_adds_to_its_own_log_and_other_runs_stay_in_the_store(bucket):
    class Noting(Callback):
        def on_train_end(self, trainer, _):
            with Path(trainer.default_root_dir, "mine/notes.txt").open("a") as file:
                file.write("second")

    names = "mine/notes.txt", "mine/rows.parquet", "run-2/config.yaml", "run-2/metrics.csv"
    bucket.files.pipe({f"b/run/{name}": b"first " for name in names})
    fit(make_module(), None, Noting(), max_steps=1, **IN_BUCKET)
    assert bucket.files.cat("b/run/mine/notes.txt") == b"first second"
    assert bucket.asked("get_file") == ["/b/run/mine/notes.txt"]


def test_a_logger_may_have_the_folder_that_holds_the_runs(bucket):
    logger = CSVLogger("memory://b", name="logs", version="")
    fit(make_module(), None, Checkpoints(1), At(2, mirror.flush_all), max_steps=2, logger=logger, **IN_BUCKET)
    for step in (1, 2):
        saved = bucket.files.cat(f"b/run/checkpoints/step-00000{step}.ckpt")
        assert torch.load(io.BytesIO(saved))["global_step"] == step
    assert len(bucket.files.cat("b/logs/metrics.csv").splitlines()) == 3
    assert not list(Path(os.environ["LIT_RL_WORK_DIR"]).glob("**/*.csv"))


def test_training_goes_on_while_an_upload_hangs_and_the_store_fails(bucket):
    uploading, trained = threading.Event(), threading.Event()

    def hang_and_fail(verb, key):
        if key.endswith(".ckpt") and not trained.is_set():
            uploading.set()
            assert trained.wait(60)
            down(verb, key)

    bucket.before = hang_and_fail
    waits = At(2, lambda: uploading.wait(60) or pytest.fail("nothing is uploaded before the end")), At(4, trained.set)
    logger = CSVLogger(URL, name="", version="")
    with pytest.warns(UserWarning, match="The run goes on"):
        fit(make_module(), None, Checkpoints(1), *waits, max_steps=4, logger=logger, **IN_BUCKET)
    assert [name[-6] for name in bucket.names("b/run/checkpoints") if "step" in name] == ["3", "4"]
    assert len(bucket.files.cat("b/run/metrics.csv").splitlines()) == 5


def test_a_run_that_ends_with_the_store_down_says_where_it_lies_and_resumes_from_there(bucket):
    with pytest.raises(LitRLError, match="lies on this machine") as raised:
        fit(make_module(), None, At(1, lambda: setattr(bucket, "before", down)), max_steps=2, **IN_BUCKET)
    folder = Path(str(raised.value).partition("machine, in ")[2].partition(". The")[0])
    assert torch.load(folder / "checkpoints/step-000002.ckpt")["global_step"] == 2
    with pytest.raises(LitRLError, match="the store is down"):
        fit(make_module(), ckpt_path="last", **IN_BUCKET)
    bucket.before = lambda *_: None
    assert len(fit(make_module(), ckpt_path="last", **IN_BUCKET).samples) == 1


def test_a_store_that_cannot_be_written_stops_the_run_before_its_first_step(bucket):
    bucket.before = lambda verb, key: verb in ("pipe_file", "put_file") and down(verb, key)
    with pytest.raises(LitRLError, match="Can't use memory://b/run"), pytest.warns(UserWarning, match="not uploaded"):
        fit(make_module(), None, At(1, lambda: pytest.fail("it trains")), **IN_BUCKET)


def test_a_run_whose_folder_is_taken_over_stops(bucket):
    def take_over():
        bucket.files.pipe("b/run/checkpoints/.lease-000002", b"token 0")
        with pytest.raises(LitRLError):
            store.RUNNING[store.local(URL)]._confirm(unless_within=0)  # as its thread does every few seconds

    with pytest.raises(LitRLError, match=r"taken over.*stops"), pytest.warns(UserWarning, match="taken over"):
        fit(make_module(), None, At(2, take_over), **IN_BUCKET)
    assert not any("step" in name for name in bucket.names("b/run"))


def test_an_exception_uploads_the_latest_step(bucket):
    with pytest.raises(ZeroDivisionError):
        fit(make_module(), None, At(2, lambda: 1 / 0), **IN_BUCKET)
    assert "checkpoints/step-000001.ckpt" in bucket.names("b/run")


def test_best_is_found_with_no_download_of_other_checkpoints(bucket, monkeypatch):
    def falling(completions, trainer_state):
        return [score - 100 * trainer_state.global_step for score in early_letters(completions)]

    data = make_data(["ab"], validate=True, batch_size=1)
    run = fit(make_module(rewards=falling), data, max_steps=2, val_check_interval=1, **IN_BUCKET)
    new_machine(monkeypatch)
    validate(module := make_module(rewards=falling), data, "best", **IN_BUCKET)
    assert [key for key in bucket.asked("get_file") if "step" in key] == ["/b/run/checkpoints/step-000001.ckpt"]
    assert not torch.equal(weights_of(module), weights_of(run.module))
    with pytest.raises(LitRLError, match=r"memory://b/run/checkpoints/step-000002.ckpt, is from another experiment"):
        fit(make_module(), ckpt_path="last", **IN_BUCKET)
    assert sum("step" in key for key in bucket.asked("get_file")) == 1


def test_a_checkpoint_that_is_saved_to_a_url_is_there_at_once_and_exports_as_a_model(bucket):
    saver = ModelCheckpoint("memory://b/own", "mine", every_n_train_steps=1)
    run = fit(make_module(), None, saver, max_steps=1, enable_checkpointing=True)
    with pytest.raises(LitRLError, match="FSSPEC_"):  # Without them it would go to another store.
        run.trainer.save_checkpoint("memory://b/own/other.ckpt", storage_options={"endpoint_url": "elsewhere"})
    assert bucket.names("b/own") == ["mine.ckpt"]
    export("memory://b/own/mine.ckpt", "memory://b/exported")
    assert bucket.asked("put_file")[-1] == "/b/exported/config.json"
    with pytest.raises(LitRLError, match="memory://b/exported exists already"):
        export("memory://b/own/mine.ckpt", "memory://b/exported")
    run.module.save_pretrained(Path("memory://b/saved"))
    for name in ("exported", "saved"):
        module = make_module(policy=f"memory://b/{name}", tokenizer=None)
        module.configure_model()
        assert torch.equal(logits(module.networks.policy.model), logits(run.module.networks.policy.model))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_what_is_fetched_runs_no_code(bucket):
    torch.save({"lit_rl": Trap()}, file := io.BytesIO())
    bucket.files.pipe("b/run/checkpoints/step-000001.ckpt", file.getvalue())
    for ckpt_path in ("last", f"{URL}/checkpoints/step-000001.ckpt"):
        with pytest.raises(LitRLError):
            make_trainer(**IN_BUCKET).fit(make_module(), make_data(), ckpt_path=ckpt_path)
    assert not Path("sprung").exists()


def test_data_files_and_patterns(bucket):
    for name in ("b", "a"):
        Path(f"{name}.jsonl").write_text(json.dumps({"prompt": name}) + "\n")
        bucket.files.put(f"{name}.jsonl", f"b/data/{name}.jsonl")
    bucket.files.pipe({"b/data/other.csv": b"prompt\nc\n", "b/data/bad.json": b"{]"})

    def prompts(data):
        return [row["prompt"] for row in read_table(data, "train")]

    assert prompts("memory://b/data/*.jsonl") == prompts("*.jsonl") == ["a", "b"]
    assert sorted(bucket.asked("get_file")) == ["/b/data/a.jsonl", "/b/data/b.jsonl"]
    assert prompts(["memory://b/data/other.csv", "memory://b/data/a*.jsonl"]) == ["c", "a"]
    bucket.files.pipe("b/data/other.csv", b"prompt\nd\n")
    assert prompts("memory://b/data/other.csv") == ["d"]
    for name, message in {"bad.json": "", "c.jsonl": "There is no file.*", "*.tsv": "There is no file.*"}.items():
        with pytest.raises(LitRLError, match=f"{message}memory://b/data/{name[0].replace('*', '.')}"):
            prompts(f"memory://b/data/{name}")


def test_a_signed_url_is_read_whole_and_shown_without_its_signature(bucket):
    query = "?X-Amz-Signature=0123456789abcdef"
    bucket.files.pipe(f"b/rows.jsonl{query}", b'{"prompt": "a"}\n')
    assert len(read_table(f"memory://b/rows.jsonl{query}", "train")) == 1
    bucket.before = down
    with pytest.raises(LitRLError, match=r"rows.jsonl") as raised:
        mirror.look(f"memory://me:hunter2hunter2@b/rows.jsonl{query}")
    assert "0123456789abcdef" not in str(raised.value)
    assert "hunter2" not in str(raised.value) + str(list(Path(os.environ["LIT_RL_WORK_DIR"]).rglob("*")))


def test_pictures_count_from_their_data_file_and_are_fetched_once(bucket):
    make_image(0).save(file := io.BytesIO(), "PNG")
    bucket.files.pipe({"b/pictures/a.png": file.getvalue(), "b/pictures/unused.png": b""})

    def read(place, fetches=False):
        bucket.files.pipe("b/data/rows.jsonl", json.dumps({"prompt": "a", "image": place}).encode())
        table = read_table("memory://b/data/rows.jsonl", "train")
        return RowPictures(table, None, fetches).read(0, table[0])[0].data

    assert read("../pictures/a.png") == read("memory://b/pictures/a.png", fetches=True) == file.getvalue()
    assert [key for key in bucket.asked("get_file") if "png" in key] == ["/b/pictures/a.png"]
    with pytest.raises(LitRLError, match="set fetch_images"):
        read("memory://b/pictures/a.png")
    with pytest.raises(LitRLError, match=r"no picture 'b\.png' \(looked in memory://b/data"):
        read("b.png")


@pytest.mark.slow
def test_an_adapter_names_the_url_of_its_base(bucket, monkeypatch):
    make_module().save_pretrained("memory://b/base")
    run = fit(make_module(policy="memory://b/base", lora=LoRA(rank=2)), max_steps=1, **IN_BUCKET)
    new_machine(monkeypatch)
    export(f"{URL}/checkpoints/last.ckpt", "memory://b/adapter", adapter=True)
    new_machine(monkeypatch)
    (module := make_module(policy="memory://b/adapter")).configure_model()
    assert module.origin.base[0] == "memory://b/base"
    assert torch.equal(logits(module.networks.policy.model), logits(run.module.networks.policy.model))
