import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sophia_eval.errors import SophiaError
from sophia_eval.grading import grade, grade_generation
from sophia_eval.problems import load_problems
from sophia_eval.records import Generation


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("dataset", "response", "right", "wrong"),
    [
        ("gsm8k", r"<think>\boxed{5}</think>That makes 12.", "12", "5"),
        ("gsm8k", r"<|channel>thought \boxed{5}<channel|>12", "12", "5"),
        ("gsm8k", "perhaps 5</think>12", "12", "5"),
        ("gsm8k", "She pays €1,250.50.", "1250.5", "250.50"),
        ("gsm8k", r"\boxed{\$12{,}400}", "12,400", "12"),
        ("gsm8k", "The answer is 12\u202f400", "12400", "12"),
        ("gsm8k", r"\boxed{36 \text{ m}^2}", "36", "2"),
        ("gsm8k", r"\boxed{x = 3 + 4 = 7}", "7", "3"),
        ("gsm8k", r"\boxed{1.5 \text{ million}}", "1500000", "1.5"),
        ("gsm8k", r"\boxed{2\frac{1}{2}}", "2.5", "2"),
        ("gsm8k", r"\boxed{-\dfrac34}", "-0.75", "0.75"),
        ("gsm8k", r"\boxed{4:00 \text{ pm}}", "4", "0"),
        ("gsm8k", "It fell to −8 degrees", "-8", "8"),
        ("gsm8k", "It is 1200", "1.200E+03", "1.2"),
        ("gsm8k", "Pages 10-14", "14", "-14"),
        ("gsm8k", "**Step 4:** add\nShe has **31** left after 2 days.", "31", "2"),
        ("gsm8k", "**Answer:** After 3 days he has **40** coins.", "40", "3"),
        ("gsm8k", "The answer is 6 * 7 = 42.", "42", "6"),
        ("gsm8k", "#### 72\n", "72", "7"),
        ("gsm8k", r"\boxed{1} or rather \boxed{2}", "2", "1"),
        ("math", r"\boxed{\frac{\sqrt2}{2}}", r"\frac{1}{\sqrt{2}}", r"\sqrt{2}"),
        ("math", r"\boxed{2\sqrt{5}}", r"\sqrt{20}", "2"),
        ("math", r"\boxed{45^\circ}", "45", "54"),
        ("math", r"\boxed{14 \text{ cm}}", "14", "15"),
        ("math", r"\boxed{\text{east}}", r"\text{East}", r"\text{seat}"),
        ("math", r"\boxed{101_{2}}", "101_2", "101_3"),
        ("math", r"\boxed{(x+1)^2}", "x^2+2x+1", "x^2+1"),
        ("math", r"\boxed{(1,2)}", r"\left( 1, 2 \right)", "(2,1)"),
        ("math", r"\boxed{\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}}", r"\begin{pmatrix} 0.5 \\ 3 \end{pmatrix}", "3"),
        ("math", r"The final answer is $\frac{3}{4}$.", "0.75", "3"),
        ("aqua", "A train is slower, so the answer is C.", "C", "A"),
        ("aqua", "Option B fails. Option D is correct.", "D", "B"),
        ("aqua", "The answer is a bit unclear, but I choose (E).", "E", "A"),
        ("aqua", r"\boxed{\text{A}}", "A", "B"),
        ("logiqa", "**Final answer**\n\n**B.** They agree.", "B", "A"),
        ("logiqa", "It follows that\nC) nobody came", "C", "A"),
    ],
)
def test_a_response_has_one_answer(dataset, response, right, wrong):
    assert grade(dataset, response, right)
    assert not grade(dataset, response, wrong)


@pytest.mark.parametrize(
    ("dataset", "response", "gold"),
    [
        ("gsm8k", r"<think>\boxed{4}", "4"),
        ("gsm8k", r"4, so \boxed{4", "4"),
        ("gsm8k", r"\boxed{4 \text{ or } 5}", "4"),
        ("gsm8k", r"\boxed{4\pi}", "4"),
        ("gsm8k", r"\boxed{4/0}", "4"),
        ("aqua", "The answer is A or B", "A"),
        ("aqua", "A) 1\nB) 2\nC) 3", "C"),
    ],
)
def test_no_answer_is_wrong(dataset, response, gold):
    assert not grade(dataset, response, gold)


@pytest.mark.parametrize(
    ("ending", "thinking", "expected"), [("end", False, True), ("budget", False, False), ("end", True, False)]
)
def test_what_is_cut_off_is_never_graded(ending, thinking, expected):
    assert grade_generation("gsm8k", Generation(r"\boxed{4}", 5, 0, ending, thinking, ()), "4") == expected


def test_an_answer_that_hangs_sympy_is_wrong_on_any_thread_and_grading_goes_on():
    responses = [r"\boxed{9^{9^{9^{9}}}+1}", r"\boxed{\frac{6}{2}}"]
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(lambda response: grade("math", response, "3"), responses, timeout=120)) == [False, True]


def test_a_gold_that_is_no_answer_is_an_error():
    with pytest.raises(SophiaError, match="not one number"):
        grade("gsm8k", "", "many")


FRAGMENTS = [
    r"\boxed{",
    "}",
    "{",
    "\\",
    r"\frac",
    "answer is ",
    "**",
    "$",
    "9" * 5000,
    "1",
    ",000",
    "/",
    "-",
    "²",
    "½",
    "٣",
    "\n",
]


@given(
    st.sampled_from(["gsm8k", "aqua", "math"]),
    st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=6), max_size=12).map("".join),
)
def test_arbitrary_text_never_crashes_and_never_hides_a_later_box(dataset, text):
    gold = "C" if dataset == "aqua" else "731"
    assert grade(dataset, text, gold) in (True, False)
    assert grade(dataset, f"{text}\n\\boxed{{{gold}}}", gold)


def test_the_shared_cases(data_dir):
    path = data_dir.parent / "cases" / "grading.jsonl"
    if not path.exists():
        pytest.skip("no grading cases beside the data")
    assert [
        case for case in rows(path) if grade(case["dataset"], case["response"], case["gold"]) != case["correct"]
    ] == []


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(("dataset", "column"), [("gsm8k", "answer"), ("math", "solution")])
def test_reference_solutions_are_right(data_dir, dataset, column, split):
    solutions = rows(data_dir / dataset / f"{split}.jsonl")
    right = sum(
        grade(dataset, solutions[each.index][column], each.gold) for each in load_problems(dataset, split, data_dir)
    )
    assert right >= 0.995 * len(solutions)
