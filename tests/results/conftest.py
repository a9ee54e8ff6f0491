import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    if executable is None:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def open_page(browser):
    """Opens an HTML file. The test fails if the page logs, throws or asks for anything else."""
    context = browser.new_context(offline=True)
    complaints = []

    def open_file(path):
        def note_request(request):
            if request.url != path.as_uri() and not request.url.startswith("data:"):
                complaints.append(f"requested {request.url}")

        page = context.new_page()
        page.on("request", note_request)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.goto(path.as_uri())
        return page

    yield open_file
    context.close()
    assert complaints == []
