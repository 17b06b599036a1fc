"""The rollout and every gate, with no model."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import wordy
from wordy import recite

from sophia_eval.bank.recipes import Action, Recipe, Unsupported
from sophia_eval.reasoning.thinking import STYLES, Delimiters
from sophia_eval.steering.arms import CONDITIONS, Arm, Sampling
from sophia_eval.steering.policy import Policy
from sophia_eval.steering.request import Request
from sophia_eval.steering.rollout import Rollout
from sophia_eval.steering.turn import Traits

LOOP = "Take a. So a. So b. So b. So c. So c. So done"
CUE = "\n\nThe final answer is \\boxed{"


def acting(action):
    """The paper's gate, with another action."""
    globals()["Acting"] = type("Acting", (Recipe,), {"act": lambda self, history: action})
    return f"{__name__}:Acting"


def fired(made):
    return [at for at, step in enumerate(made.steps) if step.fired]


def test_these_tests_need_no_torch():
    script = """
import sys
sys.modules.update(torch=None, transformers=None)
import wordy
from sophia_eval.steering.arms import Arm
print(wordy.recite("a. So a. So b is steered", Arm("paper"))[1])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(wordy.__file__).parent, capture_output=True, text=True
    )
    assert done.stdout == " So b is steered\n", done.stderr


@pytest.mark.parametrize("condition", CONDITIONS)
def test_all_conditions_share_the_papers_gate_which_skips_a_state_with_no_vector(condition):
    made, patched, _ = recite(LOOP, Arm("paper", condition))
    assert [step.state for step in made.steps] == [0, 0, 1, 1, 2, 2, None]  # no gate sees the last
    assert fired(made) == [2, 4]
    # A marker is known one token late. It is written again under the patch, which lasts until the next is known.
    assert patched == ("" if condition == "greedy" else " So b. So b So c. So c")
    assert made.steered_tokens == len(wordy.Words().encode(patched))
    assert (made.text, made.tokens) == (LOOP, len(wordy.Words().encode(LOOP)) + 1 + 4 * (condition != "greedy"))


def test_a_push_that_goes_on_has_chosen_the_next_marker_already():
    text = "Take a. So a. So a. So a. So b"
    assert recite(text, Arm("paper"))[0].tokens == len(wordy.Words().encode(text)) + 1 + 2


@pytest.mark.parametrize("instead", [" Total b.", "\n\nThen b.", " b"])
def test_what_takes_a_markers_place_is_one_step_with_or_without_a_marker(instead):
    made, _, _ = recite("Take a. So a. So x", Arm("paper"), instead=f"{instead}\nNow c")
    assert [made.text[step.start : step.end] for step in made.steps] == ["Take a.", " So a.", f"{instead}\n", "Now c"]


def test_a_stop_string_is_found_across_a_marker_that_was_taken_back():
    made, _, _ = recite("Take a. So a. So x", Arm("paper"), instead=" Q b", stop=("a. Q",))
    assert (made.text, made.ending) == ("Take a. So ", "stop")


def test_min_dwell_makes_the_gate_wait():
    assert fired(recite("Take a. So a. So a. So a. So b", Arm("paper", settings={"min_dwell": 3}))[0]) == [3, 4]


def test_a_long_step_keeps_its_patch_until_it_passes_the_cap():
    def long_step(length):
        words = " ".join(f"w{number}" for number in range(length))
        made, patched, _ = recite(f"Take a. So a. So {words}. So end", Arm("paper"))
        return made.steps[2].overran, patched.split()[-1]

    assert long_step(12) == (False, "end")
    assert long_step(30) == (True, "w15")


def test_finish_opens_on_a_repeat_and_stays_open_until_a_step_overruns():
    filler = " ".join(f"w{number}" for number in range(11))
    made, _, _ = recite(
        f"Take a x y. So b x y. So b y x. So c x y. So {filler}. So end",
        Arm("finish"),
        bank=wordy.bank(rules=replace(wordy.bank().rules, plain_cap=99)),
    )
    assert fired(made) == [3, 4, 5]
    unlike = replace(wordy.bank().rules, plain_cap=8)
    made, patched, _ = recite(
        f"Take a x y. So a y x. So b {filler}. So end", Arm("finish"), bank=wordy.bank(rules=unlike)
    )
    assert (fired(made), patched.split()[-1]) == ([2], "w6")


def test_a_gate_can_force_text_which_counts_and_is_not_steered():
    made, _, _ = recite("Take a. So a. So b is it", Arm(acting(Action(force=", in short,"))))
    assert made.text == "Take a. So a. So b, in short, is it"
    assert (made.tokens, made.steered_tokens) == (15, 3)
    assert (
        recite("Take a. So a. So b is it", Arm(acting(Action(force="!")), "greedy"))[0].text
        == "Take a. So a. So b is it"
    )


def test_a_gate_can_ban_words_until_it_is_next_asked():
    assert recite("Take a. So a. So b x. So c y", Arm(acting(Action(patch=False, ban=("x",)))))[1:] == (
        "",
        " x. So c",
    )


def test_a_gate_can_stop():
    made, _, _ = recite(LOOP, Arm(acting(Action(stop=True))))
    assert (made.text, made.ending, [step.state for step in made.steps]) == ("Take a. So a. So b", "stop", [0, 0, None])


def test_cut_drops_the_marker_prompts_for_the_answer_and_pays_for_both():
    made, _, _ = recite("Take a. So a. So b7}\nmore", Arm("paper", "cut"))
    assert (made.text, made.ending) == (f"Take a. So a.{CUE}}}", "stop")
    assert made.tokens == 8 + len(wordy.Words().encode(CUE)) + 2
    assert recite(LOOP, Arm("paper", "cut"), max_tokens=12)[0].ending == "budget"


def test_cut_closes_the_thinking_in_the_models_own_way():
    made, _, _ = recite("[THINK]Take a. Wait a. Wait b 7}", Arm("paper", "cut"))
    assert (made.text, made.answer) == (f"[THINK]Take a. Wait a.\n[/THINK]{CUE} 7}}", f"{CUE.lstrip()} 7}}")


def test_nowait_bans_markers_only_while_the_model_reasons():
    assert recite("<think>Hmm</think> 7", Arm("nowait"))[2] == "<think>Hmm</think>"


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.start)
def test_a_model_with_no_sign_of_thinking_may_still_think_in_a_known_style(style):
    made, _, _ = recite(f"{style.start}Is it? Wait, no.{style.end}7? Yes", Arm(), stop=("?", style.start[0]))
    assert (made.thinking, made.answer, len(made.steps)) == (True, "7", 2)


def test_a_stop_string_that_waited_for_a_delimiter_fires_when_none_comes():
    assert recite("\nNo thinking", Arm(), delimiters=STYLES[0], stop=("\n",))[0].text == ""
    assert recite("<", Arm(), stop=("<",))[0].text == ""
    assert recite("\n<think>a\n</think>7", Arm(), delimiters=STYLES[0], stop=("\n",))[0].answer == "7"


def test_with_an_end_alone_every_response_starts_in_thinking():
    style = Delimiters("", "ANSWER")
    assert [recite(text, Arm(), delimiters=style)[0].answer for text in ("5 ANSWER 7", "5")] == ["7", None]


def test_forked_arms_go_their_own_ways_and_draw_the_same_numbers():
    words, sampling = wordy.Words(), Sampling(1.0, seed=3)
    request = Request(words.encode("?"), 99, (Arm(), Arm("penalty")), sample="q", sampling=sampling)
    one = Rollout(0, request, Traits(words, frozenset([wordy.END]), 99))
    one.push(*words.encode("x"))
    other = one.fork([1])
    for rollout, word in ((one, "y"), (other, "z")):
        rollout.push(*words.encode(word))
    assert one.draws()[0].chance == other.draws()[0].chance
    for rollout in (one, other):
        rollout.push(wordy.END)
    assert [(each.arm, each.generation.text) for each in (*one.results(), *other.results())] == [(0, "xy"), (1, "xz")]


def test_the_random_control_is_one_seeded_direction_of_the_same_length():
    policy, again = (Policy(Arm("paper", "random"), wordy.bank()) for _ in range(2))
    offsets = policy.patch(0, "sample", 1).offsets
    np.testing.assert_allclose(np.linalg.norm(offsets, axis=1), 0.1, rtol=1e-6)
    assert (offsets[0] == offsets[1]).all()
    assert (offsets == again.patch(0, "sample", 1).offsets).all()
    others = ((1, "sample", 1), (0, "other", 1), (0, "sample", 2))
    assert all((offsets != policy.patch(*key).offsets).any() for key in others)


def test_a_bank_with_no_safe_alpha_steers_only_with_one_given():
    bank = wordy.bank(recipes={"paper": replace(wordy.bank().recipes["paper"], alpha=None)})
    with pytest.raises(Unsupported, match="no safe alpha"):
        Policy(Arm("paper"), bank)
    arms = Arm("paper", settings={"alpha": 0.2}), Arm("paper", "cut")
    assert [Policy(arm, bank).stored.settings.get("alpha") for arm in arms] == [0.2, None]
