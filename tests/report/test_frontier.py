"""The distance from the budget curve."""

import made_up
import numpy as np
import pytest

from sophia_eval.report import figures, formats, frontier
from sophia_eval.report.standings import standings
from sophia_eval.store.arms import GREEDY

CURVE = [
    (GREEDY, (90, 1000)),
    (made_up.baseline("nothink"), (50, 200)),
    (made_up.baseline("budget", cap=256), (70, 400)),
    (made_up.baseline("budget", cap=512), (80, 800)),
]


def run(curve=CURVE, dataset="gsm8k", **methods):
    """Each arm has so many of 100 answers right, in so many tokens each."""
    arms = [*curve, *((made_up.baseline(name), each) for name, each in methods.items())]
    made = [(arm, [(at < right, tokens) for at in range(100)]) for arm, (right, tokens) in arms]
    return made_up.of_answers(made, dataset=dataset, max_tokens=2000)


def scored(*runs):
    return {each.name: each for each in frontier.distances(standings(runs))}


def test_the_distance_in_accuracy_and_in_tokens():
    found = scored(run(good=(85, 600), bad=(60, 600), cheap=(50, 100)))
    assert {name: each.above.value for name, each in found.items()} == pytest.approx(
        {"good": 0.1, "bad": -0.15, "cheap": 0.25}
    )
    assert {name: each.saved.value for name, each in found.items()} == pytest.approx(
        {"good": 1 - 600 / 900, "bad": -1, "cheap": 0.5}
    )


@pytest.mark.parametrize("point", [each for _, each in CURVE] + [(60, 300), (85, 900)])
def test_a_fixed_budget_under_another_name_or_a_mixture_of_two_scores_nothing(point):
    found = scored(run(disguised=point))["disguised"]
    assert (found.above.value, found.saved.value) == pytest.approx((0, 0))


def test_a_dip_in_the_curve_flatters_nobody():
    dipping = [*CURVE[:3], (CURVE[3][0], (40, 800))]
    assert scored(run(dipping, lucky=(70, 800)))["lucky"].above.value == pytest.approx(0)
    drawn = figures.accuracy_against_tokens(standings([run(dipping)])).axes[0].lines[-1]
    assert np.interp([200, 800, 1000], *drawn.get_data()) == pytest.approx([50, 70, 90])


def test_methods_that_the_data_cannot_tell_apart_are_level():
    found = run(first=(88, 400), second=(87, 400), third=(60, 400))
    assert [each.rank for each in scored(found).values()] == [1, 1, 3]
    assert "| 1=" in formats.text([found], "markdown")


def test_datasets_are_pooled_with_one_setting_a_method():
    easy, hard = run(ours=(90, 400), only_here=(90, 200)), run(dataset="math", ours=(70, 400))
    assert {name: each.above.value for name, each in scored(easy, hard).items()} == pytest.approx({"ours": 0.1})


def test_its_interval_covers_the_truth_when_the_curve_is_noisy_too():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(60):
        ease, arms = rng.random(60), [*CURVE, (made_up.baseline("ours"), (80, 600))]
        luck = (np.where(rng.random(60) < 0.5, ease, rng.random(60)) for _ in arms)
        made = [
            (arm, list(zip(own < right / 100, rng.gamma(4, tokens / 4, 60), strict=True)))
            for (arm, (right, tokens)), own in zip(arms, luck, strict=True)
        ]
        above = scored(made_up.of_answers(made, max_tokens=10**4))["ours"].above
        covered += above.low <= 0.05 <= above.high
    assert covered >= 54
