import pytest

from lit_rl.report import write_report
from tests.support.browser import chromium

DESKTOP = {"viewport": {"width": 1400, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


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
