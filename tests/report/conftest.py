import shutil

import pytest

from uqmed.report import Previews, render_report


@pytest.fixture(autouse=True)
def _with_plots(rendered_plots):
    pass


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser, tmp_path):
    """Opens a report, and fails the test if the page complains, opens a dialog or requests anything."""
    page, path, incidents = browser.new_page(), tmp_path / "report.html", []
    page.set_default_timeout(15_000)
    page.on("console", lambda message: message.type == "error" and incidents.append(message.text))
    page.on("pageerror", lambda error: incidents.append(str(error)))
    page.on("dialog", lambda dialog: (incidents.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url.startswith(("data:", path.as_uri())) or incidents.append(sent.url))

    def opened(findings, previews=None):
        path.write_bytes(render_report(findings, previews or Previews()))
        page.goto(path.as_uri())
        page.wait_for_selector("#panels:not([aria-busy=true])", state="attached")
        return page

    yield opened
    page.close()
    assert incidents == []
