"""The HTML report, in headless Chromium."""

import shutil

import made_up
import pytest
from playwright.sync_api import sync_playwright

from sophia_eval.report import formats

HOSTILE = (
    "🙂🙂🙂 </script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"></think><!--"
)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no chromium on PATH")
    path = tmp_path_factory.mktemp("viewer") / "report.html"
    path.write_text(formats.text([made_up.scores(500, HOSTILE)], "html"), encoding="utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_context(offline=True).new_page()
        page.goto(path.as_uri())
        yield page


@pytest.mark.parametrize(("name", "count"), [("fixed", 250), ("broken", 1), ("looping", 250), ("cut", 250), ("", 500)])
def test_filters(page, name, count):
    page.select_option("#filter", name)
    assert page.inner_text("#count") == f"1 of {count}"
    assert page.locator("#columns > section").count() == 4  # one question is drawn, however many there are


def test_the_keyboard_moves_and_marks_are_words(page):
    page.select_option("#filter", "")
    page.keyboard.press("j")
    assert page.inner_text("#count") == "2 of 500"
    sophia = page.locator("#columns > section").last
    assert sophia.locator(".tags").all_inner_texts() == ["C0", "C1 · gate fired · steered"]
    assert sophia.inner_text().endswith("<!--parts from greedy ▸ Done.")
    assert page.locator(".parting").count() == 1


def test_hostile_text_stays_text(page):
    assert HOSTILE in page.inner_text("#question")
    assert HOSTILE[4:] in page.inner_text("#columns")
    assert page.title() == "Sophia report"
    assert page.locator("#viewer img, #viewer script").count() == 0
