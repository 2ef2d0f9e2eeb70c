"""The site that `make docs` builds has every public name, and its search works without a network."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module

import pytest

from tests.support.browser import chromium
from tests.support.processes import ROOT, python

pytestmark = pytest.mark.slow

PUBLIC = ["", ".data", ".rewards", ".envs", ".advantages", ".objectives", ".aggregations", ".losses", ".functional"]
PUBLIC += [".samplers", ".callbacks", ".metrics", ".checkpoints", ".report"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("zensical")
    clone = tmp_path_factory.mktemp("clone")
    for folder in ("docs", "lit_rl"):
        shutil.copytree(ROOT / folder, clone / folder)
    built = python("-m", "zensical", "build", "--strict", "--config-file", shutil.copy(ROOT / "mkdocs.yml", clone))
    assert "griffe" not in built.stderr  # A docstring that disagrees with its signature doesn't fail the build.
    return clone / "build/site"


def test_every_public_name_has_an_entry(site):
    pages = "".join(page.read_text(encoding="utf-8") for page in site.glob("reference/api/*/index.html"))
    names = [f"lit_rl{package}.{name}" for package in PUBLIC for name in import_module(f"lit_rl{package}").__all__]
    assert [name for name in names if f'<h3 id="{name}"' not in pages] == []


def test_search_finds_an_argument_and_asks_no_other_host(site):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server,
        chromium() as browser,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home, elsewhere = f"http://127.0.0.1:{server.server_port}/", []
        page = browser.new_page()
        page.route(lambda url: not url.startswith(home), lambda route: elsewhere.append(route.request.url))
        page.goto(home)
        page.get_by_role("button", name="Search").click()
        page.get_by_placeholder("Search").fill("epsilon_high")
        page.get_by_role("option", name="Clipped").first.click()
        page.wait_for_url("**#lit_rl.objectives.Clipped")
        server.shutdown()
    assert elsewhere == []
