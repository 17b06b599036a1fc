"""Pools, prefixes, caps and calibration, with no model."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import wordy

from sophia_eval.bank import calibration, health, moves, prefixes
from sophia_eval.bank.calibration import Outcome, Trial
from sophia_eval.bank.moves import Move
from sophia_eval.bank.prefixes import read_trace
from sophia_eval.bank.presets import choose_layers, preset
from sophia_eval.bank.recipes import Reading, Recipe, Unsupported, advance, conclude, finish, paper
from sophia_eval.bank.recipes.seal import Seal
from sophia_eval.bank.shelf import Shelf
from sophia_eval.bank.splits import ROLES, Observed, Splits, split_questions, with_caps
from sophia_eval.bank.store import HeldOut
from sophia_eval.reasoning.states import States
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.reasoning.transcript import Piece
from sophia_eval.report.leaderboard import read_entries
from sophia_eval.report.measures import by_condition

GIVEN = SimpleNamespace(given=0.1)  # the alpha, so that nothing is calibrated


def pieces(count, size=10):
    return [Piece(step, size * step, size * (step + 1), size * (step + 1) + 2, True) for step in range(count)]


def observed(count, size=10, **changes):
    """The residual of step i is the number i."""
    values = np.arange(count, dtype=np.float32).reshape(-1, 1, 1)
    steps = [f"step {'x' * step}" for step in range(count)]
    trace = Observed(
        *(0, "q", False, False, True, count * size, pieces(count, size), steps),
        *(None, None, lambda: values, lambda: values + 0.5, lambda: values, lambda: 0),
    )
    return replace(trace, **changes)


def test_pools_look_forward_and_skip_first_and_last_steps():
    seen = moves.gather(moves.at_markers(observed(7), [0, 0, 0, 0, 1, 1, 2]))
    assert {move[:2]: pool.size for move, pool in seen.items()} == {(0, 0): 2, (0, 1): 1, (1, 1): 1, (1, 2): 1}
    found = [paper.difference(seen, paper.pools(seen, states)).item() for states in ({0}, {1}, {0, 1, 2})]
    assert found == pytest.approx([3 - 1.5, 5 - 4, 4 - 7 / 3])


def test_advance_values_a_state_by_how_soon_a_right_ending_follows():
    right, wrong = observed(3, 100), observed(3, 100, number=1)
    value = advance.values([right, wrong], [[0, 1, 2], [0, 0, 3]], {0})
    assert value == pytest.approx({0: np.exp(-2) / 3, 1: np.exp(-1), 2: 1, 3: 0})


def test_advance_aims_at_valued_states_and_away_from_stays_and_doubts():
    trace = observed(6, steps=["a", "So b", "So c", "So d", " Wait, no.", "So e"])
    seen = moves.gather(moves.at_ends(trace, [0, 0, 1, 0, 2, 0], trace.lasts()))
    toward, away = advance.progress(seen, {0}, {0: 0.1, 1: 0.25, 2: 0.9})
    assert (toward, set(away)) == ({Move(0, 1): 0.5, Move(0, None): 1.0}, {Move(0, 0), Move(0, 2, doubts=True)})
    assert paper.difference(seen, (toward, away)).item() == pytest.approx((0.5 * 1.5 + 5.5) / 1.5 - (0.5 + 3.5) / 2)


@pytest.mark.parametrize(
    ("count", "signal", "caution"),
    [(200, 3, ""), (200, 0, "does not separate unseen steps"), (10, 3, "has only 10 crossers and has only 10 stayers")],
)
def test_a_vector_with_few_steps_or_no_signal_is_called_noise(count, signal, caution):
    rng = np.random.default_rng(0)

    def steps(count):
        return [(Move(0, to), rng.standard_normal((2, 8)) + signal * to) for to in (0, 1) for _ in range(count)]

    seen = moves.gather(steps(count))
    sides = {"exit.0": paper.pools(seen, {0})}
    support = health.support(seen, sides, {"exit.0": paper.difference(seen, sides["exit.0"])}, steps(300))
    fitted = replace(wordy.bank().recipes["paper"], summary={"vectors": support})
    found = Recipe(wordy.bank(recipes={"paper": fitted})).cautions()
    assert [each.partition(" (")[0] for each in found] == [f"C0 {caution}"] * bool(caution)


def test_conclude_weighs_each_token_once_and_each_trace_once():
    long_last = [*pieces(2), Piece(2, 20, 50, 51, False), Piece(2, 50, 60, 61, True)]
    assert conclude.last_step_minus_rest(observed(4, pieces=long_last)).item() == (30 * 2 + 10 * 3) / 40 - 0.5
    traces = Splits([observed(2)] * 4 + [observed(10), observed(50, truncated=True)], [], [], {})
    fitted = conclude.Conclude.fit(traces, GIVEN)
    assert (fitted.vectors["conclude"].item(), fitted.settings) == (pytest.approx((4 * 1 + 5) / 5), {})


def test_the_probe_finds_a_planted_sign_of_a_settled_answer_and_seldom_closes_early():
    rng = np.random.default_rng(0)

    def trace():
        settled = int(rng.integers(1, 5))
        probes = rng.standard_normal((7, 8)) + 3 * np.outer(np.arange(7) >= settled, np.eye(8)[2])
        return observed(7, correct=True, probes=lambda: probes, first_right_step=lambda: settled)

    fit, development, unseen = ([trace() for _ in range(count)] for count in (300, 40, 200))
    fitted = conclude.Conclude.fit(Splits(fit, development, [], {}), GIVEN)
    recipe = conclude.Conclude(wordy.bank(layers=(1,), recipes={"conclude": fitted}))

    def closes_at(trace):
        return next((at for at, each in enumerate(read_trace(recipe, trace)) if each.score >= 0), 7)

    assert np.argmax(fitted.arrays["settled"]) == 2
    assert sum(closes_at(each) < each.first_right_step() for each in development) <= 4
    assert np.mean([closes_at(each) == each.first_right_step() for each in unseen]) > 0.7


def test_seal_subtracts_reflection_and_transition_from_execution_at_five_sevenths_of_the_depth():
    texts = {"So 2 + 2 = 4.": 7.0, " Wait, is it?": 1.0, "Let me verify.": 2.0, "Alternatively, count.": 3.0}
    paragraphs = [(text, np.full((3, 1), value)) for text, value in texts.items()] * 5
    fitted = Seal.fit(Splits([], [], [], {}, (18, 19, 20), 28, lambda traces: paragraphs), GIVEN)
    assert (fitted.vectors["seal"].ravel().tolist(), fitted.settings) == ([5, 5, 5], {"layer": 19})


def chosen(paths, kind=Recipe, count=30, **options):
    held_out = [HeldOut(0, "", "train", 0, key, tuple(pieces(len(path))), (1,) * 999) for key, path in paths.items()]
    readings = tuple(tuple(Reading(state) for state in path) for path in paths.values())
    fitted = replace(wordy.bank().recipes["paper"], readings=readings)
    bank = wordy.bank(recipes={"paper": fitted}, held_out=held_out, settings={"prefixes": count})
    return prefixes.choose(kind(bank, **options), held_out)


def test_prefixes_look_back_and_interleave_states():
    found = chosen({"q": [0, 0, 1, 1, 1, 0, 2, 2]})
    assert [prefix.state for prefix in found] == [0, 1, 1]
    assert sorted(prefix.step for prefix in found) == [2, 4, 5]  # 2 and 5 go on to leave: they must stay in
    assert all(len(prefix.tokens) == 10 * prefix.step + 2 for prefix in found)


def test_prefixes_are_where_the_recipes_own_gate_fires():
    class Changed(Recipe):
        def fires(self, history, open):
            return history.states[-2:] == [0, 1]

    path = {"q": [0, 0, 1, 1, 1, 0, 1]}
    assert sorted(prefix.step for prefix in chosen(path, Changed)) == [3, 7]
    assert [prefix.step for prefix in chosen(path, min_dwell=3)] == [5]


def test_prefixes_come_from_many_questions():
    found = chosen({"long": [0] * 50, "b": [0] * 2, "c": [0] * 2}, count=3)
    assert {prefix.question_hash for prefix in found} == {"long", "b", "c"}


def test_the_finish_direction_runs_from_going_on_to_concluding():
    concluding, going_on = finish.concluding_and_going_on([observed(3), observed(3), observed(6, truncated=True)] * 5)
    assert (paper.contrast(concluding, going_on).item(), concluding.size, going_on.size) == (pytest.approx(0.3), 10, 50)


def test_the_threshold_spares_nine_correct_traces_in_ten():
    sound, touched = finish.sound_traces([*[observed(2, correct=True)] * 20, observed(2)])
    peaks = [0.6 + number / 100 for number in range(len(sound))]
    assert [peak >= finish.lowest_threshold(peaks, touched) for peak in peaks] == [False] * 18 + [True] * 2


def test_the_cap_leaves_a_models_own_steps_alone_but_not_its_loops():
    collapsed = observed(1, pieces=[Piece(0, 0, 2000, 2001, True, overran=True)])
    traces = [*[observed(3, 100)] * 20, *[observed(2, 600)] * 10, collapsed, observed(1, 2000, truncated=True)]
    rules = with_caps(StepRules(), traces)
    assert (rules.thinking_cap, rules.plain_cap) == (768, 64)


def test_the_split_is_by_question_whatever_the_order():
    keys = [f"q{number}" for number in range(50)]
    roles = split_questions(keys * 2, 42)
    assert [len(roles[role]) for role in ROLES] == [30, 10, 10]
    assert sorted(key for role in roles.values() for key in role) == sorted(keys)
    assert roles == split_questions(reversed(keys), 42) != split_questions(keys, 1)


def test_states_are_numbered_by_mean_step():
    trace = np.array([[5.0, 1], [5, 1], [-3, 1], [9, 1], [9, 1]], np.float32)
    assert States.fit([trace] * 3, 3, 42).assign(trace) == [0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    ("name", "kind", "depth", "first", "alpha"),
    [
        ("Qwen/Qwen3-4B-Thinking-2507", "qwen3", 36, 18, 0.05),
        ("Qwen/Qwen3-32B", "qwen3", 64, 18, 0.05),
        ("/models/Qwen3-32B/", "qwen3", 64, 18, 0.05),
        ("/cache/models--Qwen--Qwen3-32B/snapshots/0a1b", "qwen3", 64, 18, 0.05),
        ("my-copy", "qwen3", 64, 18, None),
        ("google/gemma-4-E2B-it", "gemma4_text", 35, 17, 0.025),
        ("another/model", "llama", 36, 18, None),
    ],
)
def test_presets_carry_the_papers_settings(name, kind, depth, first, alpha):
    config = SimpleNamespace(model_type=kind, num_hidden_layers=depth)
    assert (choose_layers(config, None), preset(name).alpha) == (tuple(range(first, first + 18)), alpha)


def test_seal_takes_its_authors_layer_or_none():
    with pytest.raises(Unsupported, match="it patches layer 54"):
        Seal.fit(Splits([], [], [], {}, tuple(range(18, 36)), 64), GIVEN)


SOUND = Outcome(correct=True, truncated=False, collapsed=False, tokens=100)


class KnownReplay:
    """At each alpha, the first responses change as `changes[alpha]` says."""

    given = None

    def __init__(self, greedy, changes):
        self.greedy, self.changes = greedy, changes

    def count(self, fitted):
        return len(self.greedy)

    def __call__(self, fitted, alphas):
        def steered(count=0, **fields):
            return [replace(each, **fields) if at < count else each for at, each in enumerate(self.greedy)]

        return [Trial(alpha, self.greedy, steered(**self.changes.get(alpha, {}))) for alpha in alphas]


@pytest.mark.parametrize(
    ("responses", "changes", "alpha"),
    [
        (40, {}, 3),
        (40, {3: {"count": 1, "correct": False}}, 3),
        (40, {3: {"count": 2, "collapsed": True}}, 2),
        (40, {3: {"count": 4, "collapsed": True}, 2: {"count": 3, "correct": False}}, 1),
        (40, {3: {"count": 30, "tokens": 120}}, 2),
        (40, {alpha: {"count": 9, "collapsed": True} for alpha in (1, 2, 3)}, None),
        (20, {3: {"count": 1, "collapsed": True}, 2: {"count": 1, "tokens": 16384}}, 1),
        (19, {}, None),
        (0, {}, None),
    ],
)
def test_the_strongest_alpha_that_does_no_harm_or_none(responses, changes, alpha):
    summary = calibration.strongest_safe(KnownReplay([SOUND] * responses, changes), None, (1, 2, 3))
    assert summary["alpha"] == alpha
    assert calibration.describe(summary).startswith("no alpha" if alpha is None else f"alpha {alpha}")


@pytest.mark.parametrize(
    ("ended", "collapses", "alpha"),
    [((5, 19, 20), (), 2), ((5, 10, 20), (), 3), ((5, 10, 20), (3,), 2), ((5, 10, 20), (1, 2, 3), None)],
)
def test_the_gentlest_alpha_that_ends_as_many_as_any(ended, collapses, alpha):
    changes = {
        rung: {"count": count, "truncated": False, "collapsed": rung in collapses}
        for rung, count in enumerate(ended, 1)
    }
    replay = KnownReplay([replace(SOUND, truncated=True)] * 20, changes)
    assert calibration.gentlest_that_ends(replay, None, (1, 2, 3))["alpha"] == alpha


LOSES_THREE = pytest.mark.xfail(strict=True, reason="it loses 5 of greedy's answers, and gains 2: see docs/results.md")


@pytest.mark.parametrize("recipe", ["advance", pytest.param("conclude", marks=LOSES_THREE)])
def test_the_thinking_models_defaults_did_no_harm_on_test_questions(recipe):
    """Its bank was given its alphas, so the committed records stand in for a calibration."""
    alpha = Shelf(None, "SmolLM3-3B")["gsm8k"].recipes[recipe].alpha
    greedy, steered = next(
        [
            [Outcome(each.correct, each.truncated, each.truncated, each.tokens) for each in answers[name]]
            for name in ("greedy", own)
        ]
        for run in read_entries(Path(__file__).parents[2] / "leaderboards").values()
        for own, arm in run.arms.items()
        if "3B" in run.setup.model.name and own in (answers := by_condition(run.answers))
        if (run.setup.dataset, arm.method, arm.steers, arm.settings.get("alpha")) == ("gsm8k", recipe, True, alpha)
    )
    assert Trial(alpha, greedy, steered).harms == []
    assert len(steered) >= calibration.FEWEST_RESPONSES


def test_paper_has_no_default_on_the_thinking_model_since_every_alpha_that_was_tried_did_harm():
    assert {bank.recipes["paper"].alpha for bank in Shelf(None, "SmolLM3-3B").banks.values()} == {None}


def test_a_shipped_default_did_no_harm_on_whole_responses():
    fitted = Shelf(None, "SmolLM2-1.7B-Instruct")["gsm8k"].recipes["paper"]
    ladder = fitted.summary["calibration"]["ladder"]
    assert ladder[str(fitted.alpha)]["collapsed"] <= ladder["greedy"]["collapsed"]
    assert fitted.summary["calibration"]["responses"] >= calibration.FEWEST_RESPONSES
