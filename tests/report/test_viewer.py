"""The HTML report, in headless Chromium, and the demo's story."""

from dataclasses import replace

import made_up
import pytest
from playwright.sync_api import expect

from sophia_eval.reasoning.generation import Generation, Span, Step
from sophia_eval.report import example, formats
from sophia_eval.store.arms import GREEDY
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
        "greedy, paper/random, paper/negative, paper",
        "greedy, paper/random, paper/negative",
        "paper",
    ]
    assert page.inner_text("#texts").count("🙂🙂🙂") == 1
    assert page.locator(".branch").last.inner_text().endswith("<!-- Done.")
    assert page.locator(".tags").all_inner_texts()[:2] == [
        "C0",
        "C1 · gate fired · repeats (greedy, paper/random, paper/negative) · steered (paper)",
    ]


def test_hostile_text_stays_text(page):
    expect(page.locator("#question")).to_contain_text(HOSTILE)
    assert "</script><script>document.title='run'</script><img src=x" in page.inner_text("#texts")
    assert page.title() == "Sophia report"
    assert page.locator("#viewer img, #viewer script").count() == 0


def test_a_link_a_reload_and_back_all_show_the_same_question(page):
    page.select_option("#filter", "fixed")
    page.select_option("#pick", "25")
    link = page.url
    page.keyboard.press("j")
    expect(page.locator("#question")).to_contain_text("Question 27 ")
    for move in (page.go_back, page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        move()
        expect(page.locator("#question")).to_contain_text("Question 25 ")
        expect(page.locator("#count")).to_have_text("13 of 250")
    other = page.context.new_page()
    other.goto(link)
    expect(other.locator("#question")).to_contain_text("Question 25 ")
    expect(other.locator("#filter")).to_have_value("fixed")


@pytest.fixture(scope="module")
def long_report():
    def long(arm, index):
        """In the last question, each arm parts from greedy at another step, and its first three letters are pushed."""
        parting = 100 * arm if index == 2 and arm else 800
        texts = [f"Step {at:03} goes {'on' if at < parting else f'{arm:02}'}. " for at in range(800)]
        steps = tuple(Step(18 * at, 18 * at + 18, 20, at % 5, steered=at >= parting) for at in range(800))
        pushed = tuple(Span(18 * at, 18 * at + 3, 20 * at, 2) for at in range(parting, 800))
        text = "".join(texts)
        made = Generation(f"{text}שלום 7", 16_010, 2 * len(pushed), "end", True, steps, len(text), pushed=pushed)
        return replace(made_up.answer(list(arms)[arm], index), correct=True, generation=made)

    others = [
        made_up.baseline("deer"),
        made_up.baseline("nowait"),
        *(made_up.baseline("budget", cap=n) for n in (8, 9)),
    ]
    arms = made_up.named([GREEDY, made_up.recipe("sophia"), *others])
    answers = tuple(long(arm, index) for arm in range(6) for index in range(3))
    return formats.text([Scores.of(replace(made_up.run(), arms=arms, answers=answers, replays=()))], "html")


def test_a_long_trace_fits_one_strip_and_any_arms_are_compared(open_page, long_report):
    page = open_page(long_report)
    expect(page.locator("#count")).to_have_text("3 of 3")
    for name in ("deer", "nowait", "budget:8", "budget:9"):
        page.locator("#arms").get_by_label(name).check()
    expect(page.locator(".strip")).to_have_count(6)
    assert page.inner_text("#texts").count("Step 099") == 1
    assert page.inner_text("#texts").count("Step 799") == 6
    strip = page.locator(".strip").nth(1)
    assert strip.bounding_box()["width"] < page.viewport_size["width"]
    strip.locator(".band").nth(700).dispatch_event("click")
    assert page.locator(".block:focus").inner_text().endswith("Step 700 goes 01.")


def test_exactly_the_pushed_tokens_are_marked(open_page, long_report):
    page = open_page(long_report)
    expect(page.locator("mark")).to_have_count(700)
    assert set(page.locator("mark").all_inner_texts()) == {"Ste"}
    shares = page.locator(".push").evaluate_all("all => all.map(each => parseFloat(each.style.width))")
    assert sum(shares) == pytest.approx(100 * 1400 / 16_010, rel=1e-3)


@pytest.mark.parametrize("width", [1280, 390])
def test_the_keyboard_reaches_each_step_and_the_controls_stay_in_view(open_page, long_report, width):
    page = open_page(long_report)
    page.set_viewport_size({"width": width, "height": 800})
    expect(page.locator("#count")).to_have_text("3 of 3")
    for step in (100, 101):
        page.keyboard.press("s")
        expect(page.locator(".block:focus")).to_contain_text(f"Step {step} goes")
    page.locator(".strip").nth(1).press("ArrowRight")
    assert page.locator(".band.here").get_attribute("title").startswith("Step 103")
    page.keyboard.press("a")
    answer = page.locator(".block:focus .words")
    expect(answer).to_have_text("שלום 7")
    assert answer.evaluate("each => getComputedStyle(each).direction") == "rtl"
    for each in (answer, page.locator("#next"), page.locator("#strips b").last, page.locator(".branch h3").last):
        expect(each).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_demo_shows_a_loop_and_its_way_out_as_plain_text():
    told = example.story(made_up.scores(arm={"method": "finish"}, text="One \x1b[2J two. " + "Again. " * 200))
    assert "Greedy goes on (cut off, 100 tokens)" in told
    assert "Steered, it goes on (correct, 40 tokens):\n    Done." in told
    assert "\x1b" not in told
    assert max(map(len, told.splitlines())) <= 100
