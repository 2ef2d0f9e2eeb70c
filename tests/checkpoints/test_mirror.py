"""A folder in a store: its uploads, its leases and its logs, with no Trainer."""

import json
import os
import random
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest

from lit_rl import LitRLError, LitRLWarning
from lit_rl.runs import atomic, lease, mirror, store
from lit_rl.runs.checkpoints import CheckpointFolder
from lit_rl.runs.lock import FolderLock
from lit_rl.runs.metrics import MetricsFile
from tests.support.stores import down, new_machine, vanish

URL = "memory://b/run"


@pytest.fixture(autouse=True)
def _with_short_leases(bucket, monkeypatch):
    monkeypatch.setattr(lease, "TERM", 0.0)


def begin():
    """Take the folder, and return its checkpoints and their mirror."""
    root = store.local(URL)
    assert FolderLock().take(root)
    return CheckpointFolder(root), store.mirror_of(root)


def save(folder, step, shards=0, text="weights"):
    names = [f"shard-{text}-{rank}.pt" for rank in range(shards)] + ["meta.pt"] if shards else [""]
    for name in names:
        atomic.write_text(folder.of_step(step) / name, f"{text} {step}")
    folder.tidy(step, None, keep=1)


def seen_elsewhere(bucket, monkeypatch):
    """Return the newest checkpoint's step and files, as another machine finds them."""
    with monkeypatch.context() as elsewhere:
        new_machine(elsewhere)
        elsewhere.setattr(bucket, "before", lambda *_: None)
        folder = CheckpointFolder(store.fetch(URL))
        assert folder.last.exists()
        return folder.steps()[-1], {file.read_text() for file in store.files_in(folder.newest())}


@pytest.mark.parametrize("shards", [0, 2])
def test_at_every_moment_the_store_has_a_whole_checkpoint(bucket, monkeypatch, shards):
    folder, uploader = begin()
    save(folder, 1, shards)
    uploader.flush()
    save(folder, 2, shards)
    moments = []
    bucket.before = lambda *_: moments.append(dict(bucket.files.store))
    uploader.close()
    assert not any("step-000001" in name for name in bucket.names("b/run"))

    found = []
    for bucket.files.store in moments.copy():
        step, texts = seen_elsewhere(bucket, monkeypatch)
        assert texts == {f"weights {step}"}
        assert len(store.listing(store.local(f"{URL}/step-{step:06d}.ckpt"))) == shards + 1
        found.append(step)
    assert found == sorted(found)
    assert set(found) == {1, 2}


def test_a_successor_deletes_half_a_checkpoint_but_nobody_elses_files(bucket, monkeypatch):
    names = ["step-000003.ckpt/shard-a-0.pt", "notes.txt", "run-2/checkpoints/step-000003.ckpt/shard-a-0.pt"]
    bucket.files.pipe({f"b/run/{name}": b"x" for name in names})
    folder, uploader = begin()
    assert folder.steps() == []
    bucket.files.pipe("b/run/report.html", b"from another machine")
    uploader.close()
    assert bucket.names("b/run") == [".lease-000001", "notes.txt", "report.html", names[2]]


def test_a_checkpoint_that_is_deleted_in_mid_upload_still_arrives(bucket, monkeypatch):
    folder, uploader = begin()
    save(folder, 1, shards=2)
    bucket.before = lambda verb, key: verb == "put_file" and save(folder, folder.steps()[-1] + 1, shards=2)
    uploader.flush()
    assert len(bucket.names("b/run/step-000001.ckpt")) == 3


def test_the_disk_keeps_only_what_the_store_lacks(bucket):
    folder, uploader = begin()
    save(folder, 1, shards=2)
    uploader.flush()
    assert folder.steps() == [1]
    assert sum(file.stat().st_size for file in folder.of_step(1).iterdir()) == 0
    uploader.close()
    assert not folder.path.exists()


def test_clearing_the_disk_deletes_nothing_in_the_store(bucket):
    folder, uploader = begin()
    save(folder, 1)
    uploader.flush()
    shutil.rmtree(folder.path)
    atomic.write_text(folder.path / "metrics.csv", "step\n")
    uploader.flush()
    assert "step-000001.ckpt" in bucket.names("b/run")


def test_nor_does_a_cleaner_of_old_files_which_takes_the_placeholders(bucket):
    folder, uploader = begin()
    save(folder, 1)
    uploader.flush()
    for file in store.files_in(folder.path):
        if file.lstat().st_mtime < time.time() - 86400:
            file.unlink()
    uploader.flush()
    assert "step-000001.ckpt" in bucket.names("b/run")


def test_a_checkpoint_that_came_after_the_look_is_not_deleted(bucket):
    bucket.files.pipe({"b/run/step-000001.ckpt": b"old", "b/run/.lease-000001": b"token 0"})
    root = mirror.mirrored(URL)
    bucket.files.mv("b/run/step-000001.ckpt", "b/run/step-000002.ckpt")  # as its last writer was leaving
    taken = FolderLock().take(root)
    store.mirror_of(root).close()
    assert "step-000002.ckpt" in bucket.names("b/run")
    assert not taken
    assert begin()[0].steps() == [2]


def test_a_superseded_writer_changes_nothing(bucket, monkeypatch):
    monkeypatch.setattr(mirror, "INTERVAL", 0.0)  # as if it had slept through its lease
    monkeypatch.setattr(mirror.Mirror, "start", lambda self: store.RUNNING.update({self.root: self}))
    old, old_uploader = begin()
    save(old, 1)
    old_uploader.flush()
    with monkeypatch.context() as elsewhere:
        new_machine(elsewhere)
        new, uploader = begin()
        save(new, 2, text="new")
        uploader.flush()
    before = bucket.files.cat("b/run", recursive=True, on_error="omit")

    save(old, 2, text="old")
    with pytest.raises(LitRLError, match="Another run has taken over memory://b/run") as raised:
        old_uploader.close()
    assert bucket.files.cat("b/run", recursive=True, on_error="omit") == before
    assert Path(str(raised.value).split()[-1].rstrip("."), "step-000002.ckpt").read_text() == "old 2"


def test_a_writer_that_is_alive_keeps_its_folder(bucket, monkeypatch):
    monkeypatch.setattr(lease, "TERM", 20.0)
    monkeypatch.setattr(mirror, "INTERVAL", 0.01)
    _, uploader = begin()
    with monkeypatch.context() as elsewhere:
        new_machine(elsewhere)
        assert not FolderLock().take(store.local(URL))
    uploader.close()
    assert uploader.superseded is None


def test_of_two_that_saw_the_same_folder_one_takes_it(bucket, monkeypatch):
    first = mirror.mirrored(URL)
    new_machine(monkeypatch)
    second = mirror.mirrored(URL)
    assert [store.mirror_of(each).take(each) for each in (first, second)] == [True, False]


def test_a_store_that_is_down_costs_three_attempts_and_no_checkpoint(bucket, monkeypatch):
    folder, uploader = begin()
    save(folder, 1)
    attempts = []
    bucket.before = lambda *request: (attempts.append(request), down(*request))
    with pytest.raises(LitRLError, match=r"(?s)the store is down.*lies on this machine, in /.*The next fit"):
        uploader.close()
    assert len(attempts) == 3
    with pytest.raises(LitRLError, match="the store is down"):
        mirror.look(URL)

    bucket.before = lambda *_: None
    mirror.look(URL)
    assert seen_elsewhere(bucket, monkeypatch) == (1, {"weights 1"})
    assert not list(Path(os.environ["LIT_RL_WORK_DIR"]).glob("*unsent*/**/*.ckpt"))


def test_what_was_left_on_the_disk_does_not_replace_a_successors_work(bucket, monkeypatch):
    folder, uploader = begin()
    save(folder, 1, text="old")
    bucket.before = down
    with pytest.raises(LitRLError):
        uploader.close()
    bucket.before = lambda *_: None
    with monkeypatch.context() as elsewhere:
        new_machine(elsewhere)
        folder, uploader = begin()
        save(folder, 1, text="new")
        uploader.close()
    with pytest.warns(LitRLWarning, match="(?s)taken over.*lies on this machine"):
        mirror.look(URL)
    assert seen_elsewhere(bucket, monkeypatch) == (1, {"new 1"})


def test_uploads_go_on_by_themselves_once_the_store_is_back(bucket, monkeypatch):
    monkeypatch.setattr(mirror, "INTERVAL", 0.01)
    warned, arrived = threading.Event(), threading.Event()
    monkeypatch.setattr(mirror, "warn", lambda _: warned.set())
    folder, _ = begin()
    bucket.before = down
    save(folder, 1)
    assert warned.wait(60)
    bucket.before = lambda verb, key: key.endswith(".link") and arrived.set()
    assert arrived.wait(60)
    assert "step-000001.ckpt" in bucket.names("b/run")


def test_growing_logs_cost_bytes_in_proportion_and_read_back_exactly(bucket, monkeypatch):
    folder, uploader = begin()
    rng = random.Random(0)
    metrics, episodes = MetricsFile(folder.path / "metrics.csv"), folder.path / "episodes.jsonl"
    for step in range(300):
        for stage in ["train", "val"][: 1 + (step % 7 == 0)] + ["new"] * (step == 250):
            metrics.add({f"{stage}/{number}": rng.random() for number in range(60)}, step)
            with episodes.open("a") as file:
                file.write(json.dumps(rng.randbytes(1000).hex()) + "\n")
            uploader.flush()
        if step in (20, 140, 252, 299):
            with monkeypatch.context() as elsewhere:
                new_machine(elsewhere)
                for name in ("metrics.csv", "episodes.jsonl"):
                    assert store.fetch(f"{URL}/{name}").read_bytes() == (folder.path / name).read_bytes()
    whole = {name: (folder.path / name).read_bytes() for name in ("metrics.csv", "episodes.jsonl")}
    assert bucket.bytes_sent < 5 * sum(map(len, whole.values()))  # Whole files each time would be 160 times.

    vanish()  # Its successor leaves plain files, which any tool can read.
    new_machine(monkeypatch)
    folder, uploader = begin()
    store.fill(folder.path.iterdir())
    uploader.close()
    assert {name: bucket.files.cat(f"b/run/{name}") for name in bucket.names("b/run") if "lease" not in name} == whole


@pytest.mark.parametrize("error", [PermissionError("Access Denied"), ConnectionError("refused")])
def test_a_store_that_fails_is_never_an_empty_folder(bucket, error):
    def fail(*_):
        raise error

    bucket.before = fail
    with pytest.raises(LitRLError, match=f"Can't use memory://b/run .*{error}"):
        mirror.look(URL)


def test_an_error_of_the_driver_shows_no_password(bucket):
    def refuse(verb, key):
        raise ValueError(f"Invalid bucket name {key}")

    bucket.before = refuse
    with pytest.raises(LitRLError, match="Invalid bucket name /me:<hidden>@b/run"):
        mirror.look("memory://me:hunter2hunter2@b/run")


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(LitRLError, match="install gcsfs"):
        mirror.look("gs://b/run")


def test_no_name_in_a_store_leads_out_of_the_working_folder(bucket):
    bucket.files.pipe({"b/run/../../../../escaped": b"x", "b/run/last.ckpt.link": b"../../../../../etc/passwd"})
    root = store.fetch(URL)
    assert [(file.name, file.readlink().name) for file in root.iterdir()] == [("last.ckpt", "passwd")]
    assert not (root / "last.ckpt").exists()
    assert not list(Path(os.environ["LIT_RL_WORK_DIR"]).parent.glob("**/escaped"))
    with pytest.raises(LitRLError, match="lies in no bucket"):
        store.local("memory://b/../../x")


def test_a_store_that_can_rename_never_shows_half_a_file(bucket, monkeypatch):
    import fsspec

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "async_impl", False)
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "mv", lambda _, *keys: bucket.files.mv(*keys))
    folder, uploader = begin()
    save(folder, 1)
    uploader.close()
    assert bucket.asked("put_file") == ["/b/run/.step-000001.ckpt.partial"]
    assert seen_elsewhere(bucket, monkeypatch) == (1, {"weights 1"})


def test_copies_of_fetched_files_are_uploaded_and_brackets_in_a_name_are_no_pattern(bucket):
    bucket.files.pipe({"b/run/a.jpg": b"picture", "b/run/lr1/step-000001.ckpt": b"another run's"})
    root = mirror.mirrored(URL)
    shutil.copy2(store.fetch(root / "a.jpg"), root / "b.jpg")
    folder = CheckpointFolder(root / "lr[12]")
    for step in (1, 2):
        save(folder, step)
        mirror.flush_all()
    assert bucket.files.cat("b/run/b.jpg") == b"picture"
    assert [name for name in bucket.names("b/run") if "step" in name] == [
        "lr1/step-000001.ckpt",
        "lr[12]/step-000002.ckpt",
    ]


def test_a_folder_whose_name_starts_like_ours_is_uploaded_but_not_weights_for_vllm(bucket):
    root = mirror.mirrored(URL)
    for name in ("lit_rl-model", "lit_rl-model-0123456789ab"):
        atomic.write_text(root / name / "config.json", "{}")
    store.mirror_of(root).close()
    assert bucket.names("b/run") == ["lit_rl-model/config.json"]
