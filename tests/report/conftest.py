import shutil

import pytest
from playwright.sync_api import sync_playwright

from sophia_eval.store import files


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    """Opens some HTML, or a site by its file names, in Chromium with no network. A script's error fails the tests."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no chromium on PATH")
    errors = []
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context(offline=True)

        def opened(html):
            folder = tmp_path_factory.mktemp("page")
            site = {"index.html": html.encode()} if isinstance(html, str) else html
            files.write_files({folder / name: content for name, content in site.items()})
            page = context.new_page()
            page.on("pageerror", lambda error: errors.append(error))
            page.goto((folder / "index.html").as_uri())
            return page

        yield opened
    assert not errors
