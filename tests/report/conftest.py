import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    """Opens some HTML as a file, in headless Chromium with no network. An error in its scripts fails the tests."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no chromium on PATH")
    errors = []
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context(offline=True)

        def opened(html):
            path = tmp_path_factory.mktemp("page") / "page.html"
            path.write_text(html, encoding="utf-8")
            page = context.new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(path.as_uri())
            return page

        yield opened
    assert not errors
