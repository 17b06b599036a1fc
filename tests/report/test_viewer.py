"""The HTML report, in headless Chromium, and the demo's story."""

from dataclasses import replace

import made_up
import pytest
from playwright.sync_api import expect

from sophia_eval.reasoning.generation import Generation, Step
from sophia_eval.report import example, formats
from sophia_eval.store.records import Scores

HOSTILE = (
    "🙂🙂🙂 </script><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"></think><!--"
)


@pytest.fixture(scope="module")
def page(open_page):
    return open_page(formats.text([made_up.scores(500, HOSTILE)], "html"))


@pytest.mark.parametrize(
    ("name", "count"), [("fixed", 250), ("broken", 1), ("looping", 250), ("differ", 250), ("", 500), ("cut", 250)]
)
def test_filters(page, name, count):
    page.select_option("#filter", name)
    expect(page.locator("#count")).to_contain_text(f" of {count}")
    assert page.locator(".strip").count() == 4  # one question is drawn, however many there are


def test_the_keyboard_moves_and_shared_text_stands_once(page):
    page.select_option("#filter", "")
    page.select_option("#pick", index=0)
    page.keyboard.press("j")
    expect(page.locator("#count")).to_have_text("2 of 500")
    assert page.locator(".branch h3").all_inner_texts() == [
        "greedy, random, negative, sophia",
        "greedy, random, negative",
        "sophia",
    ]
    assert page.inner_text("#texts").count("🙂🙂🙂") == 1
    assert page.locator(".branch").last.inner_text().endswith("<!-- Done.")
    assert page.locator(".tags").all_inner_texts()[:2] == [
        "C0",
        "C1 · gate fired · repeats (greedy, random, negative) · steered (sophia)",
    ]


def test_hostile_text_stays_text(page):
    expect(page.locator("#question")).to_contain_text(HOSTILE)
    assert "</script><script>document.title='run'</script><img src=x" in page.inner_text("#texts")
    assert page.title() == "Sophia report"
    assert page.locator("#viewer img, #viewer script").count() == 0


def test_a_long_trace_fits_one_strip_and_any_arms_are_compared(open_page):
    def long(arm, index):
        """In the last question, each arm parts from greedy at another step."""
        parting = 100 * arm if index == 2 and arm else 800
        texts = [f"Step {at:03} goes {'on' if at < parting else f'{arm:02}'}. " for at in range(800)]
        steps = tuple(Step(18 * at, 18 * at + 18, 20, at % 5, steered=at >= parting) for at in range(800))
        made = Generation("".join(texts), 16_000, 0, "end", False, steps)
        return replace(made_up.answer(names[arm], index), correct=True, generation=made)

    names = ("greedy", "sophia", "deer", "nowait", "budget:8", "budget:9")
    answers = tuple(long(arm, index) for arm in range(6) for index in range(3))
    page = open_page(formats.text([Scores.of(replace(made_up.run(conditions=names), answers=answers))], "html"))
    expect(page.locator("#count")).to_have_text("3 of 3")
    for name in names[2:]:
        page.get_by_label(name).check()
    expect(page.locator(".strip")).to_have_count(6)
    assert page.inner_text("#texts").count("Step 099") == 1
    assert page.inner_text("#texts").count("Step 799") == 6
    strip = page.locator(".strip").nth(1)
    assert strip.bounding_box()["width"] < page.viewport_size["width"]
    assert strip.locator(".steered").count() == 700
    strip.locator("span").nth(700).dispatch_event("click")
    assert page.locator(".block:focus").inner_text().endswith("Step 700 goes 01.")


def test_the_demo_shows_a_loop_and_its_way_out_as_plain_text():
    told = example.story(made_up.scores(text="One \x1b[2J two. " + "Again. " * 200))
    assert "Greedy goes on (cut off, 100 tokens)" in told
    assert "Steered, it goes on (correct, 40 tokens):\n    Done." in told
    assert "\x1b" not in told
    assert max(map(len, told.splitlines())) <= 100
