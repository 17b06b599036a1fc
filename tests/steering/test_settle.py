"""`settle`, and what it asks of a rollout: trial answers, a push of one token, and no write-up. With no model."""

from dataclasses import replace

import pytest
import wordy
from wordy import recite

from sophia_eval.bank.store import Fitted
from sophia_eval.problems.benchmark import BOXED_CUE
from sophia_eval.steering.arms import Arm

PAPER = wordy.bank().recipes["paper"]
VECTORS, ARRAYS = ({f"advance.{name}": each for name, each in some.items()} for some in (PAPER.vectors, PAPER.arrays))
BANK = wordy.bank(recipes={"advance": Fitted(None, VECTORS, ARRAYS, {"states_from": "target"})})
BANK = replace(BANK, rules=replace(BANK.rules, thinking_piece=40, thinking_cap=None))
ANSWER = f"[/THINK]{BOXED_CUE}"


def count(text):
    return len(wordy.Words().encode(text))


def settle(text, control="sophia", spacing=99, at_doubts=99, **options):
    arm = Arm("settle", control, {"spacing": spacing, "spacing_at_doubts": at_doubts})
    return recite(text, arm, bank=BANK, **options)


def test_it_answers_after_a_sure_trial_and_pays_for_that_trial():
    made, _, _ = settle("[THINK]a. Wait,7}7}\n", at_doubts=4, probability=0.99)
    assert (made.text, made.truncated) == (f"[THINK]a.\n{ANSWER}7}}", False)
    assert made.tokens == count(f"{made.text}\n") + count(" Wait,") + count(f"\n{ANSWER}7}}")


@pytest.mark.parametrize(("trial", "probability"), [("7}", 0.97), ("7+1}", 0.99), ("}", 1.0), (" 7" * 24, 1.0)])
def test_it_thinks_on_if_the_whole_answer_is_unsure_or_empty_or_unfinished(trial, probability):
    made, _, _ = settle(f"[THINK]a. Wait,{trial} b[/THINK]8}}\n", at_doubts=4, probability=probability)
    assert made.text == f"[THINK]a. Wait, b{ANSWER}8}}"


def test_trials_are_spaced_and_come_sooner_at_a_doubt():
    text = "[THINK]c. So, c. But,1} c. But, c. So, c. So,2} c[/THINK]8}\n"
    made, _, _ = settle(text, spacing=12, at_doubts=6, probability=0.5)
    assert made.text == "[THINK]c. So, c. But, c. But, c. So, c. So, c" + ANSWER + "8}"


def test_a_trial_has_the_benchmarks_own_cue_and_ends_with_its_line():
    made, _, _ = settle("[THINK]a. Wait, 7\n 7\n", at_doubts=4, cue="\n####")
    assert made.text == "[THINK]a.\n[/THINK]\n#### 7"


@pytest.mark.parametrize("control", ["sophia", "random"])
def test_only_the_marker_of_a_doubt_in_a_self_loop_is_chosen_again(control):
    made, patched, _ = settle(
        "[THINK]a. Wait, a. So, a. Wait,", control, instead=" Thus, a b[/THINK]8}\n", probability=0.5
    )
    assert made.text == f"[THINK]a. Wait, a. So, a. Thus, a b{ANSWER}8}}"
    assert (patched, made.steered_tokens) == (" Thus", 1)


@pytest.mark.parametrize("arm", [Arm("settle"), Arm("brief")])
def test_thinking_that_ends_by_itself_is_followed_by_the_answer_alone(arm):
    made, _, _ = recite("[THINK]a\n[/THINK]8}\nand a long solution", arm, bank=BANK)
    assert (made.text, made.steps[-1].concludes) == (f"[THINK]a\n{ANSWER}8}}", True)
    assert made.thinking_tokens == count("[THINK]a\n[/THINK]")


def test_under_greedy_its_gate_changes_nothing():
    text = "[THINK]a. Wait, a. Wait, a[/THINK]A long solution"
    assert settle(text, "greedy", at_doubts=1)[0].text == text


def test_it_answers_when_its_share_of_the_budget_is_spent_or_a_step_collapses():
    made, _, _ = settle("[THINK]" + "".join(f" w{n}" for n in range(36)) + ". So,7}\n", max_tokens=66)
    assert (made.text.endswith(f"w35.\n{ANSWER}7}}"), made.truncated) == (True, False)
    made, _, _ = settle("[THINK]" + " Yes" * 38 + " 7}\n")
    assert (made.steps[0].overran, made.text.endswith(f"{ANSWER} 7}}")) == (True, True)


def test_a_replay_neither_tries_nor_answers():
    words, step = wordy.Words(), "".join(f" w{n}" for n in range(90))
    options = {"words": words, "prefix": words.encode("[THINK]a. So, a. So,"), "one_step": True, "fires": True}
    made, patched, _ = settle("", spacing=1, state=0, instead=f"{step}. So,", max_tokens=120, **options)
    assert (made.ending, made.steps[2].tokens, patched) == ("step", count(f"{step}."), " w0")


def test_brief_prompts_for_the_answer_at_its_cap():
    assert recite("[THINK]one two7}\nmore", Arm.parse("brief:4"))[0].text.startswith(f"[THINK]one\n{ANSWER}")
