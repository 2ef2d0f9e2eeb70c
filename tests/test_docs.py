"""The reference's snippets, the docstrings' examples and the scripts in examples/ run, and the pages' links hold."""

import doctest
import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from lit_rl.cli.training import CLI
from tests.support.pages import MODELS, PAGES, POLICY, Reader, blocks, cut_fits_short
from tests.support.processes import ROOT

SCRIPTS = [path for path in sorted(ROOT.glob("examples/*.py")) if "def main" in path.read_text(encoding="utf-8")]
DOCTESTED = [path for path in sorted(ROOT.glob("lit_rl/**/*.py")) if ">>>" in path.read_text(encoding="utf-8")]
USERS_MODULES = {
    "my_rewards": "def correct(completions): ...\ndef query(completions): ...",
    "my_agent": "def solve(row, base_url, api_key): ...",
    "my_tools": "def search(word: str): ...\ndef read(page: int): ...",
    "my_callbacks": "import lightning as L\nclass StopWhenSolved(L.Callback):\n  def __init__(self, reward=1.0): ...",
}


def snippets(page, language):
    return [block.text for block in blocks(page) if block.language == language and not (block.file or block.not_run)]


WITH_PYTHON = [page for page in PAGES if snippets(page, "python") and page.parent.name != "guide"]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return MODELS[POLICY](tmp_path_factory.mktemp("policy"))


@pytest.fixture(autouse=True)
def forget_users_modules():
    yield
    for module in USERS_MODULES:
        sys.modules.pop(module, None)


@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, monkeypatch):
    reader = Reader(monkeypatch)
    reader.follow(page, ["python"])
    assert reader.fits == [2] * "".join(snippets(page, "python")).count(".fit(")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_pages_links_name_what_exists(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if target.parent.name != "api":  # Those pages' headings come from the code, and `make docs` checks them.
            assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_site_and_its_index_list_every_page():
    navigation, index = (ROOT.joinpath(name).read_text(encoding="utf-8") for name in ("mkdocs.yml", "docs/index.md"))
    pages = {page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert set(re.findall(r"\S+\.md", navigation)) == pages
    assert set(re.findall(r"\]\((\S+\.md)\)", index)) == pages - {"index.md"}


@pytest.mark.parametrize("block", [text for page in PAGES for text in snippets(page, "yaml")], ids=lambda b: b[:20])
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
def test_an_example_trains(script, policy, monkeypatch):
    fits = cut_fits_short(monkeypatch)
    runpy.run_path(str(script))["main"](policy)
    assert fits == [2]


@pytest.mark.parametrize("path", DOCTESTED, ids=lambda path: path.stem)
def test_a_modules_docstring_examples_hold(path):
    results = doctest.testmod(import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)))
    assert results.attempted
    assert not results.failed
