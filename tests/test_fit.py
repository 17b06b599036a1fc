"""Pools, prefixes and the gate, with no model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny

from sophia_eval.bank import fit, prefixes
from sophia_eval.bank.recipes import Finish, History, Recipe, find_recipe
from sophia_eval.engine.controller import Controller, Policy
from sophia_eval.presets import choose_layers, preset
from sophia_eval.states import States
from sophia_eval.transcript import Piece


def observed(states, question="q", truncated=False, repeats=None, similarity=None):
    """The residual of step i is the number i."""
    pieces = [Piece(step, 10 * step, 10 * step + 10, 10 * step + 12, True) for step in range(len(states))]
    values = np.arange(len(states), dtype=np.float32).reshape(-1, 1, 1)
    none = [False] * len(states)
    return fit.Observed(
        0,
        question,
        False,
        truncated,
        pieces,
        states,
        repeats or none,
        similarity or none,
        lambda: values,
        lambda: values,
    )


def test_pools_look_forward_and_skip_first_and_last_steps():
    vectors, counts = fit.transition_vectors([observed([0, 0, 0, 0, 1, 1, 2])], 3)
    assert counts.tolist() == [[2, 1, 0], [0, 1, 1], [0, 0, 0]]
    assert {name: vector.item() for name, vector in vectors.items()} == pytest.approx(
        {"exit.0": 3 - 1.5, "exit.1": 5 - 4, "global": 4 - 7 / 3}
    )


def test_prefixes_look_back_and_interleave_states():
    chosen = prefixes.stayers([observed([0, 0, 1, 1, 1, 0, 0])], [0, 1], 30, 0, longest=999)
    assert [firing.state for firing in chosen] == [0, 1, 1]
    assert sorted(firing.piece.step for firing in chosen) == [1, 3, 4]  # 1 and 4 go on to leave: they must stay in


def test_prefixes_come_from_many_questions():
    traces = [observed([0] * length, question) for question, length in (("long", 50), ("b", 3), ("c", 3))]
    assert {firing.trace.question for firing in prefixes.stayers(traces, [0], 3, 0, 999)} == {"long", "b", "c"}


def test_the_finish_direction_runs_from_going_on_to_concluding():
    ended, looped = observed([0] * 3), observed([0] * 6, truncated=True)
    vector, concluding, going_on = fit.finish_vector([ended, ended, looped] * 5)
    assert (vector.item(), concluding, going_on) == (pytest.approx(2 - 17 / 10), 10, 50)
    assert fit.finish_vector([looped] * 5)[0] is None


def test_the_threshold_spares_nine_correct_traces_in_ten():
    right = [replace(observed([0, 0], similarity=[0.6 + n / 100, 1.0]), correct=True) for n in range(20)]
    sound, touched = fit.sound_traces([*right, observed([0, 0], similarity=[0.99, 1.0])])
    threshold = fit.finish_threshold((trace.similarity for trace in sound), touched)
    assert [bool(trace.first_firing(threshold)) for trace in right] == [False] * 18 + [True] * 2


def test_the_split_is_by_question_whatever_the_order():
    hashes = [f"q{number}" for number in range(50)]
    roles = fit.split_questions(hashes * 2, 42)
    assert [len(roles[role]) for role in fit.ROLES] == [30, 10, 10]
    assert sorted(question for role in roles.values() for question in role) == sorted(hashes)
    assert roles == fit.split_questions(reversed(hashes), 42) != fit.split_questions(hashes, 1)


def test_states_are_numbered_by_mean_step():
    trace = np.array([[5.0, 1], [5, 1], [-3, 1], [9, 1], [9, 1]], np.float32)
    assert States.fit([trace] * 3, 3, 42).assign(trace) == [0, 0, 1, 2, 2]


def test_presets_carry_the_papers_settings():
    for name, depth, first, alpha in (
        ("Qwen/Qwen3-4B-Thinking-2507", 36, 18, 0.05),
        ("Qwen/Qwen3-32B", 64, 18, 0.05),
        ("google/gemma-4-E2B-it", 35, 17, 0.025),
    ):
        assert (choose_layers(name, depth, None), preset(name).alpha) == (tuple(range(first, first + 18)), alpha)
    assert choose_layers("another/model", 6, None) == (3, 4, 5)


@pytest.fixture(scope="module")
def bank():
    return tiny.bank(tiny.model(), tiny.model())


@pytest.mark.parametrize(
    ("history", "fires"),
    [
        (History([0]), False),
        (History([0, 1]), False),
        (History([0, 1, 1]), True),
        (History([1, 1], overran=True), False),
        (History([7, 7]), False),
    ],
)
def test_all_conditions_share_the_papers_gate(bank, history, fires):
    for condition in ("greedy", "random", "negative", "sophia"):
        controller = Controller(Policy(Recipe(bank), condition), "sample")
        controller.consult(history, 3)
        assert (controller.fired, controller.patch is not None) == (
            {3} if fires else set(),
            fires and condition != "greedy",
        )


def test_finish_stays_on_until_a_step_overruns(bank):
    asked = [(0.9, False, False), (0.1, False, False), (0.1, False, True), (0.1, True, True), (0.9, True, True)]
    assert [Finish(bank).fires(History([], [near], overran), open) for near, overran, open in asked] == [
        True,
        False,
        True,
        False,
        True,
    ]


def test_the_random_control_is_one_seeded_direction_of_the_same_length(bank):
    policy = Policy(Recipe(bank), "random")
    offsets = policy.patch(0, "sample", 1).offsets
    np.testing.assert_allclose(np.linalg.norm(offsets, axis=1), bank.alpha, rtol=1e-6)
    assert (offsets[0] == offsets[1]).all()
    assert (offsets == Policy(Recipe(bank), "random").patch(0, "sample", 1).offsets).all()
    assert all(
        (offsets != policy.patch(*key).offsets).any() for key in ((1, "sample", 1), (0, "other", 1), (0, "sample", 2))
    )


def test_the_recipe_in_the_docs_works(bank, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs" / "method.md").read_text(encoding="utf-8")
    (tmp_path / "my_recipes.py").write_text(manual.split("```python")[1].split("```")[0])
    monkeypatch.syspath_prepend(tmp_path)
    recipe = find_recipe("my_recipes:PingPong")(bank)
    assert [recipe.fires(History(states), False) for states in ([0, 1, 0, 1], [0, 0, 0, 1])] == [True, False]
