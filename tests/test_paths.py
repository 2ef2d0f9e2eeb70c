"""No command writes to a folder named like a URL, or over a file of another kind."""

import shutil
from pathlib import Path

import pytest

from lit_rl.checkpoints import export
from lit_rl.cli import main
from lit_rl.runs.store import is_remote
from tests.support.runs import make_module

RELEASED = Path(__file__).parent / "released"


@pytest.mark.parametrize("url", ["memory://b/a", Path("memory://b/a"), "memory:///b/a/"])
def test_each_spelling_of_a_url_leads_to_its_store(url, bucket):
    export(RELEASED / "ppo.ckpt", url)
    assert "config.json" in bucket.names("b/a")
    assert not any(Path().iterdir())


@pytest.mark.parametrize("command", [["export", RELEASED / "ppo.ckpt"], ["report", RELEASED / "run", "-o"], ["init"]])
def test_a_url_of_no_known_kind_is_refused(command, capsys):
    assert main([*map(str, command), "nosuch://bucket/a"]) == 1
    assert "nosuch://bucket/a" in capsys.readouterr().err
    assert not any(Path().iterdir())


@pytest.mark.parametrize("path", ["runs/12:30/a", "C:/runs", "a:b", "./s3:/a"])
def test_other_colons_make_no_url(path):
    assert not is_remote(path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make_module().save_pretrained("~/model")
    assert (tmp_path / "model/config.json").exists()


def test_a_report_replaces_only_a_report(capsys):
    shutil.copytree(RELEASED / "run", "run")
    for name in ("metrics.csv", "config.yaml", "episodes.jsonl"):
        assert main(["report", "run", "-o", f"run/{name}"]) == 1
        assert f"would overwrite run/{name}" in capsys.readouterr().err
        assert Path("run", name).read_bytes() == (RELEASED / "run" / name).read_bytes()
    assert main(["report", "run"]) == main(["report", "run"]) == 0
