"""The manual's snippets, the docstrings' examples and the scripts in examples/ run, on a tiny model."""

import doctest
import re
import runpy
import shlex
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from lightning import Trainer

from lit_rl.cli import main
from lit_rl.cli.training import CLI
from tests.support.processes import ROOT
from tests.support.tiny import save_model

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WALK_THROUGH = ROOT / "docs/walkthrough.md"
DEMO_POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPTS = [path for path in sorted(ROOT.glob("examples/*.py")) if "def main" in path.read_text(encoding="utf-8")]
DOCTESTED = [path for path in sorted(ROOT.glob("lit_rl/**/*.py")) if ">>>" in path.read_text(encoding="utf-8")]
USERS_MODULES = {
    "my_rewards": "def correct(completions): ...\ndef query(completions): ...",
    "my_agent": "def solve(row, base_url, api_key): ...",
    "my_tools": "def search(word: str): ...\ndef read(page: int): ...",
    "my_callbacks": "import lightning as L\nclass StopWhenSolved(L.Callback):\n  def __init__(self, reward=1.0): ...",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


SELF_CONTAINED = [page for page in PAGES if blocks(page, "python") and page != WALK_THROUGH]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("policy"), max_position_embeddings=2048)


@pytest.fixture(autouse=True)
def forget_users_modules():
    yield
    for module in USERS_MODULES:
        sys.modules.pop(module, None)


@pytest.fixture
def fits(monkeypatch):
    """The steps that each `fit` took. None takes more than two."""
    steps, fit = [], Trainer.fit

    def briefly(trainer, *args, **kwargs):
        trainer.fit_loop.epoch_loop.max_steps = 2
        fit(trainer, *args, **kwargs)
        steps.append(trainer.global_step)

    monkeypatch.setattr(Trainer, "fit", briefly)
    return steps


def run_python(page, policy):
    code = "\n".join(blocks(page, "python")).replace(DEMO_POLICY, policy)
    Path("page.py").write_text(code, encoding="utf-8")
    runpy.run_path("page.py", run_name="__main__")
    return code


@pytest.mark.parametrize("page", SELF_CONTAINED, ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, policy, fits):
    code = run_python(page, policy)
    assert fits == [2] * code.count(".fit(")


@pytest.mark.slow
@pytest.mark.usefixtures("command_line")
def test_the_walk_through_ends_with_a_model_and_an_adapter(policy, fits, monkeypatch):
    for program, *arguments in map(shlex.split, "".join(blocks(WALK_THROUGH, "sh")).splitlines()):
        if program == "cd":
            monkeypatch.chdir(*arguments)
            Path("my_run.yaml").write_text(Path("my_run.yaml").read_text().replace(DEMO_POLICY, policy))
        else:
            assert main(arguments) == 0
    assert blocks(WALK_THROUGH, "json")[0] in Path("my_data.jsonl").read_text()
    run_python(WALK_THROUGH, policy)
    assert fits == [2, 2]
    for made in ("before.jsonl", "runs/my_run/report.html", "my-model/config.json", "my-adapter/adapter_config.json"):
        assert Path(made).exists()


def test_the_reference_describes_every_argument_as_the_docstrings_do():
    script = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run `python docs/reference.py`."


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_name_what_exists(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("block", [block for page in PAGES for block in blocks(page, "yaml")], ids=lambda b: b[:20])
@pytest.mark.usefixtures("command_line")
def test_a_yaml_snippet_stacks_on_the_demo(block, monkeypatch):
    config = yaml.safe_load(block)
    whole = config.keys() <= {"model", "data", "trainer"}
    Path("snippet.yaml").write_text(yaml.safe_dump(config if whole else {"model": {"init_args": config}}))
    for module, source in USERS_MODULES.items():
        Path(f"{module}.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(CLI, "instantiate_classes", lambda self: None)
    demo = ["-c", f"{ROOT}/configs/grpo.yaml"]
    assert CLI("fit", "", [*demo, "-c", "snippet.yaml"]).saved_config() != CLI("fit", "", demo).saved_config()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_an_example_trains(script, policy, fits):
    runpy.run_path(str(script))["main"](policy)
    assert fits == [2]


@pytest.mark.parametrize("path", DOCTESTED, ids=lambda path: path.stem)
def test_a_modules_docstring_examples_hold(path):
    results = doctest.testmod(import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)))
    assert results.attempted
    assert not results.failed
