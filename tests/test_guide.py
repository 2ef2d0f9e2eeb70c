"""Each page of the guide works from top to bottom, on tiny models."""

import pytest

from tests.support.pages import Reader, blocks
from tests.support.processes import ROOT

GUIDE = sorted(ROOT.glob("docs/guide/*.md"))


@pytest.mark.parametrize("page", GUIDE, ids=lambda page: page.stem)
def test_most_of_a_page_is_run(page):
    code = [block for block in blocks(page) if block.language in ("python", "sh")]
    assert sum(not block.not_run for block in code) > len(code) / 2


@pytest.mark.slow
@pytest.mark.timeout(900)  # One page starts several jobs of two processes.
@pytest.mark.parametrize("page", GUIDE, ids=lambda page: page.stem)
@pytest.mark.usefixtures("command_line")
def test_a_reader_can_follow_the_page(page, monkeypatch):
    reader = Reader(monkeypatch)
    reader.follow(page)
    assert reader.fits
    assert all(reader.fits)


@pytest.mark.parametrize(
    ("code", "passes"),
    [("def double(x): return 2 * x", True), ("def double(x): return x", False), ("exit()", False), ("def", False)],
)
def test_the_code_reward_pays_only_for_passing_the_tests(code, passes):
    (source,) = [block.text for block in blocks(ROOT / "docs/guide/maths-and-code.md") if block.file.endswith(".py")]
    exec(source, module := {})
    completion = [{"role": "assistant", "content": f"Here it is:\n```python\n{code}\n```"}]
    assert module["passes_tests"]([completion], ["assert double(4) == 8"]) == [passes]
