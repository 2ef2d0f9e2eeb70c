import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from lit_rl.cli import main
from lit_rl.runs.metrics import read_history
from tests.support.processes import ROOT
from tests.support.tiny import save_model


def shared_files(folder):
    paths = [*folder.glob("configs/**/*.*"), *folder.glob("callbacks/**/*.*")]
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def package_files(folder):
    paths = (path for path in folder.glob("lit_rl/**/*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths if path.is_file()}


def test_init_writes_a_project_that_trains(project, monkeypatch, capsys):
    policy = save_model(project / "tiny")
    assert main(["init", "my run"]) == 0
    assert capsys.readouterr().out.endswith("cd 'my run' && lit-rl fit -c my_run.yaml\n")
    assert shared_files(project / "my run") == shared_files(ROOT)

    monkeypatch.chdir("my run")
    quick = ["--model.policy", policy, "--trainer.max_steps", "1", "--model.sampling.max_new_tokens", "2"]
    assert main(["fit", "-c", "my_run.yaml", *quick, "--trainer.accelerator", "cpu"]) == 0
    assert "train/rewards/correct" in read_history(Path("runs/my_run"))[1]

    reward = sys.modules.pop("my_rewards").correct
    assert reward([[{"content": "3 + 4 = 7."}], "7, or 17", "none"], [7, 7, 7]) == [1, 0, 0]


def test_init_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "my_rewards.py").write_text("mine")
    assert main(["init", str(tmp_path)]) == 1
    assert "my_rewards.py" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_starts_a_project_that_trains(tmp_path, source):
    def run(*command, **options):
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    clone = tmp_path / "clone"
    for name in ("lit_rl", "configs", "callbacks"):
        shutil.copytree(ROOT / name, clone / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", clone)  # by way of the source distribution
        requirement = next(tmp_path.glob("dist/*.whl"))
    else:
        git = ["git", "-C", clone, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *step)
        requirement = f"git+{clone.as_uri()}"

    venv.create(tmp_path / "env", with_pip=True)
    run(tmp_path / "env/bin/pip", "install", "--no-deps", requirement)
    shutil.rmtree(clone)
    # Borrows the dependencies. Python reads no .pth file of the borrowed folder, so the checkout stays out of sight.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    env = os.environ | {"PATH": f"{tmp_path / 'env/bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    assert run("python", "-c", "import lit_rl; print(lit_rl.__file__)", env=env).startswith(str(tmp_path))

    printed = run("lit-rl", "init", "my-run", env=env).splitlines()[-1]
    assert shared_files(tmp_path / "my-run") == shared_files(ROOT)
    run("sh", "-c", f"{printed} --model.policy {save_model(tmp_path / 'tiny')} --trainer.max_steps 2", env=env)
    assert list(read_history(tmp_path / "my-run/runs/my_run")) == [0, 1, 2]

    run("lit-rl", "report", "my-run/runs/my_run", env=env)
    assert package_files(ROOT) <= package_files(next(tmp_path.glob("env/lib/*/site-packages")))  # The kernels too.
