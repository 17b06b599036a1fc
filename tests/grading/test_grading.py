import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sophia_eval.errors import SophiaError
from sophia_eval.grading import grade
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.questions import Problem
from sophia_eval.reasoning.generation import Generation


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
        ("gsm8k", "Answer: 3 pens cost $4.", "4", "3"),
        ("gsm8k", "Since a box has 6 eggs, she needs 2 boxes for 12 guests.", "2", "12"),
        ("gsm8k", "The answer is 7, since 3 * 7 = 21.", "7", "21"),
        ("gsm8k", "He walks 90 minutes, or 1.5 hours.\n(Note: 60 minutes make an hour.)", "90", "60"),
        ("math", "Therefore, x = 5.", "5", "x"),
        ("math", r"The answer is $2$ when $n = 3$.", "2", "3"),
        ("aqua", "The correct choice is **B** because (A) is too small.", "B", "A"),
        ("gsm8k", "So Tom has 14 marbles left after giving 6 to Ann.", "14", "6"),
        ("gsm8k", "The answer is 20. Wait, I forgot the tax. So she pays $22.", "22", "20"),
        ("gsm8k", "**Final Answer:**\n- Apples: 12\n- Pears: 8\n- **Total: 20**", "20", "12"),
        ("gsm8k", "So x = 12.\n\nLet's verify: 12 + 24 = 36. Correct!", "12", "36"),
        ("gsm8k", "#### 18\n\nQuestion: And 5 + 2?\nAnswer: 7", "18", "7"),
        ("gsm8k", "I must use \\boxed{}.\nThe answer is forty-two." + "<pad>" * 1000, "42", "2"),
        ("gsm8k", "The profit is $70k.", "70000", "70"),
        ("math", "There are 12 possible values of $n$.", "12", "n"),
        ("math", "The area is 9π square units.", r"9\pi", "9"),
        ("math", r"So $x=\boxed{2}$ or $x=\boxed{-3}$.", "2, -3", "-3"),
        ("math", r"\boxed{1 1/2}", "1.5", "5.5"),
        ("aqua", "Answer: B takes 12 days, so option D.", "D", "B"),
        ("logiqa", "D is correct. I don't think C is correct.", "D", "C"),
        ("logiqa", "Therefore, option C most weakens the argument.", "C", "A"),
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
        ("gsm8k", "The answer is 4 or 5.", "5"),
        ("gsm8k", "The answer is between 12 and 15.", "15"),
        ("gsm8k", "The answer is not 15.", "15"),
        ("logiqa", "The answer is not (B).", "B"),
        ("aqua", "The answer is A or B", "A"),
        ("aqua", "A) 1\nB) 2\nC) 3", "C"),
        ("aqua", "The options:\nA\nB\nC", "C"),
        ("aqua", "Let me rule some out.\nWrong: C", "C"),
        ("math", "Ida is fast, but Marta is the fastest.", r"\text{Ida}"),
    ],
)
def test_no_answer_is_wrong(dataset, response, gold):
    assert not grade(dataset, response, gold)


@pytest.mark.parametrize(
    ("ending", "thinking", "expected"), [("end", False, True), ("budget", False, False), ("end", True, False)]
)
def test_what_is_cut_off_is_never_graded(ending, thinking, expected):
    made = Generation(r"\boxed{4}", 5, 0, ending, thinking, (), None if thinking else 0)
    assert find_benchmark("gsm8k").grade(made, Problem("gsm8k", "test", 0, "?", "4")) == expected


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


@pytest.mark.parametrize("name", ["grading.jsonl", "grading-2.jsonl", "grading-3.jsonl"])
def test_the_known_cases(name):
    cases = rows(Path(__file__).parents[1] / "cases" / name)
    assert [case for case in cases if grade(case["dataset"], case["response"], case["gold"]) != case["correct"]] == []


def test_worked_solutions_are_read_without_their_final_line(data_dir):
    """GSM8K's solutions are written by people, and the gold answer stands apart from them."""
    solutions = [row["answer"].partition("####") for row in rows(data_dir / "gsm8k" / "test.jsonl")]
    right = sum(grade("gsm8k", re.sub("<<.*?>>", "", working), gold) for working, _, gold in solutions)
    assert right >= 0.98 * len(solutions)


def test_no_math_answer_passes_for_its_neighbours(data_dir):
    golds = [each.gold for each in find_benchmark("math").problems("test", data_dir)]
    passed = [(one, other) for one, other in pairwise(golds) if grade("math", f"The answer is ${one}$.", other)]
    assert [pair for pair in passed if pair[0] != pair[1]] == [("5", "x=5")]
    assert [gold for gold in golds if not grade("math", f"So we are done. The answer is ${gold}$.", gold)] == []


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("\\boxed{J}", "J"),
        ("\\boxed{I}", "I"),
        ("The answer is (G).", "G"),
        ("The answer is I.", "I"),
        ("The answer is I think option F.", "F"),
        ("The answer is B, I believe.", "B"),
        ("Option H is correct.", "H"),
    ],
)
def test_letters_go_up_to_j_and_the_word_i_is_none(response, letter):
    assert [each for each in "ABCDEFGHIJ" if grade("aqua", response, each)] == [letter]
