import os
import shutil
from importlib.util import find_spec

import pytest

from lit_rl.report import write_report

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
DESKTOP = {"viewport": {"width": 1400, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM and find_spec("playwright")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Playwright, and Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def browse(browser, tmp_path):
    """Opens the report on some runs. The test fails if the page logs or throws anything, or makes a request."""
    pages, complaints = [], []

    def open_report(*runs, phone=False):
        url = write_report(runs, tmp_path / "report.html").as_uri()
        page = browser.new_page(**PHONE if phone else DESKTOP)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("request", lambda request: request.url == url or complaints.append(request.url))
        page.goto(url)
        assert complaints == []
        pages.append(page)
        return page

    yield open_report
    for page in pages:
        page.close()
    assert complaints == []
