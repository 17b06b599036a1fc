"""`conclude`, `seal` and the published early exits, with no model."""

from dataclasses import replace

import numpy as np
import pytest
import wordy
from wordy import recite

from sophia_eval.bank.store import Fitted
from sophia_eval.errors import SophiaError
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.baselines import deer
from sophia_eval.steering.policy import Policy

THINK = Delimiters("[THINK]", "[/THINK]")
VECTOR = np.array([[3.0, 0, 0], [0, 4.0, 0]])
# The probe takes a piece with a lone "b" for a settled answer.
BANK = wordy.bank(
    recipes={
        "conclude": Fitted(0.1, {"conclude": VECTOR}, {"settled": np.eye(3)[1]}, {"bias": -0.1, "threshold": 0.5}),
        "seal": Fitted(2.0, {"seal": VECTOR}, settings={"layer": 2}),
    }
)


def count(text):
    return len(wordy.Words().encode(text))


def probing(bias):
    """Thinking's first working is six tokens here, and the threshold is 0.5."""
    fitted = BANK.recipes["conclude"]
    recipes = {"conclude": replace(fitted, settings=fitted.settings | {"bias": bias})}
    return replace(BANK, recipes=recipes, rules=replace(BANK.rules, thinking_piece=12), delimiters=THINK)


@pytest.mark.parametrize("condition", ["random", "negative", "sophia"])
def test_conclude_pushes_after_the_first_working_and_closes_at_the_marker_after_a_settled_step(condition):
    text = "[THINK]a. Wait a. Wait b. Wait no It is\n7"
    made, patched, _ = recite(text, Arm("conclude", condition), bank=probing(-0.1))
    assert (made.text, made.answer) == ("[THINK]a. Wait a. Wait b.\n[/THINK] It is\n7", "It is\n7")
    assert patched == ". Wait no"
    assert [step.steered for step in made.steps] == [False, False, True]
    assert made.tokens == count(made.text) + count(" Wait no") + 1
    assert not made.steps[-1].concludes


@pytest.mark.parametrize(("bias", "steps"), [(-0.4, 1), (-0.6, 2), (-1.1, 3)])
def test_conclude_closes_a_first_working_at_its_threshold_and_later_steps_at_even_odds(bias, steps):
    made, _, _ = recite("[THINK]b. Wait b. Wait b[/THINK]7", Arm("conclude"), bank=probing(bias))
    assert len(made.steps) == steps


def test_conclude_neither_starts_nor_closes_where_a_working_goes_on():
    text = "[THINK]a. So a. So b. So b. Wait no It is\n7"
    made, _, _ = recite(text, Arm("conclude"), bank=probing(-0.1))
    assert (made.text, made.steered_tokens) == ("[THINK]a. So a. So b. So b.\n[/THINK] It is\n7", 0)


def test_conclude_leaves_thinking_that_ends_by_itself_and_greedy_alone():
    for text, condition in (("[THINK]a. Wait a.[/THINK]7", "sophia"), ("[THINK]b. Wait b.[/THINK]7", "greedy")):
        made, _, _ = recite(text, Arm("conclude", condition), bank=BANK)
        assert (made.text, [step.concludes for step in made.steps]) == (text, [False, True])


def test_conclude_closes_thinking_that_overruns():
    made, _, _ = recite("[THINK]" + " Yes" * 14 + " 7", Arm("conclude"), bank=BANK)
    assert (made.steps[0].overran, made.answer, made.truncated) == (True, "7", False)


def test_a_replay_judges_the_push_where_conclude_would_close():
    words = wordy.Words()
    options = {
        "bank": BANK,
        "words": words,
        "prefix": words.encode("[THINK]b. Wait b"),
        "one_step": True,
        "fires": True,
    }
    hit, miss = (recite(text, Arm("conclude"), **options)[0] for text in (".[/THINK]7", ". Wait a"))
    assert (hit.steps[1].concludes, miss.steps[1].concludes, hit.steps[1].steered) == (True, False, True)


def test_seal_adds_its_vector_unscaled_at_one_layer_and_only_at_blank_lines_of_thinking():
    words = wordy.Words(pattern=r"\n\n| ?\w+|\W")
    made, patched, _ = recite("[THINK]a\n\nb\nc\n\nd[/THINK]\n\n7", Arm("seal"), bank=BANK, words=words)
    assert (patched, made.steered_tokens) == ("bd", 2)
    ours, random = (Policy(Arm("seal", name), BANK).patch(None, "q", 0) for name in ("sophia", "random"))
    assert (ours.layers, ours.offsets.tolist(), ours.relative) == ((2,), [[0, 8, 0]], False)
    assert np.linalg.norm(random.offsets) == pytest.approx(8)


def test_budget_closes_thinking_at_its_cap_and_lets_the_model_answer():
    made, _, _ = recite("[THINK]one two three So\n7", Arm.parse("budget:6"))
    assert (made.text, made.tokens) == ("[THINK]one two three\n[/THINK] So\n7", count(made.text) + 1)
    short = "[THINK]one[/THINK]and a long answer follows"
    assert recite(short, Arm.parse("budget:9"))[0].text == short


def test_budget_prompts_a_model_without_thinking_for_its_answer():
    assert recite("one two three 7}\nmore", Arm.parse("budget:3"))[0].text.endswith(
        "three\n\nThe final answer is \\boxed{ 7}"
    )


def test_budget_without_a_cap_fires_at_half_of_what_the_context_leaves():
    made, _, _ = recite("[THINK]" + " a" * 600 + "[/THINK]7", Arm("budget"), max_tokens=10**6)
    assert made.text.startswith("[THINK]" + " a" * (998 // 2 - count("[THINK]")) + "\n[/THINK]")


def test_budget_can_write_its_authors_cue():
    made, _, _ = recite("[THINK]one two 7", Arm.parse("budget:5@cue=Final Answer:"))
    assert made.answer == "Final Answer: 7"


def test_after_a_forced_close_a_model_may_think_on_and_close_again():
    made, _, _ = recite("[THINK]one two more\n\nstill[/THINK]7\n\nQ", Arm.parse("budget:5"), stop=("\n\n",))
    assert (made.answer, made.ending) == ("7", "stop")
    made, _, _ = recite("[THINK]one two 7\n\nQ", Arm.parse("budget:5"), stop=("\n\n",))
    assert (made.answer, made.ending) == ("7", "stop")


@pytest.mark.parametrize(
    ("answer", "ending"), [("\\frac{1}{2} and so on", "budget"), ("\\frac{1}{2}} and so on", "stop")]
)
def test_a_forced_box_ends_with_its_own_brace(answer, ending):
    made, _, _ = recite("one two three" + answer + " x" * 40, Arm.parse("budget:3"))
    assert made.ending == ending


def test_a_forced_answer_uses_the_benchmarks_cue_and_is_refused_without_one():
    assert recite("one two 7\n", Arm.parse("budget:2"), cue="\n####")[0].text == "one two\n#### 7"
    with pytest.raises(SophiaError, match="answer_cue="):
        recite("one two three", Arm.parse("budget:2"), cue=None)


@pytest.mark.parametrize(("probability", "text"), [(0.96, "a.\n[/THINK] b[/THINK]8"), (0.94, "a. Wait, b[/THINK]8")])
def test_deer_exits_only_on_a_confident_trial_answer_and_pays_for_it(probability, text):
    made, _, _ = recite("[THINK]a. Wait,{7} b[/THINK]8", Arm("deer"), probability=probability)
    assert made.text == "[THINK]" + text
    dropped = count(deer.CUE) + count("{7}") + count(" Wait,") * (probability > 0.95)
    assert made.tokens == count(made.text) + 1 + dropped


def test_deer_tries_only_at_wait_at_most_ten_times_and_within_the_budget():
    text = "[THINK]a. But a." + " Wait,{7} a." * 10 + " Wait, no[/THINK]8"
    assert recite(text, Arm("deer"), max_tokens=900, probability=0.5)[0].text == text.replace("{7}", "")
    made, _, _ = recite(text, Arm.parse("deer@share=1"), max_tokens=15, probability=0.5)
    assert (made.text, made.tokens, made.truncated) == ("[THINK]a. But a. Wait,", 15, True)


def test_deer_closes_the_thinking_at_its_cap_and_answers():
    made, _, _ = recite("[THINK]" + " a" * 9 + " 7", Arm("deer"), max_tokens=20)
    assert (made.answer, made.truncated) == ("7", False)


@pytest.mark.parametrize(("trial", "exits"), [("{7}</think>", True), ("{7}" + " a" * 17, False)])
def test_for_qwen3_deer_wants_the_trial_to_close_the_thinking(trial, exits):
    arm = Arm("deer", settings=deer.Deer.defaults_for("qwen3_moe"))
    made, _, _ = recite(f"<think>a. Wait,{trial} b</think>8", arm, probability=0.99)
    assert made.text.startswith("<think>a.\n</think>" if exits else "<think>a. Wait, b")


@pytest.mark.parametrize("name", ["budget:0", "budget:0.5", "deer:95", "cut:3", "deer:", "budget@cup=3", "nowait:1"])
def test_a_setting_that_makes_no_sense_is_refused(name):
    with pytest.raises(SophiaError, match=r"cap|confidence|cup|takes no setting"):
        Policy(Arm.parse(name))


def test_a_cap_before_any_thought_leaves_one_empty_step():
    made, _, _ = recite("[THINK]7", Arm("budget", settings={"cap": count("[THINK]")}))
    assert (made.text, len(made.steps), made.repeated) == ("[THINK]\n[/THINK]7", 1, 0)


def test_seal_sees_a_blank_line_of_two_tokens():
    assert recite("[THINK]a\n\nb\nc[/THINK]7", Arm("seal"), bank=BANK)[1] == "b"
