import interval_coverage
import numpy as np
import pytest
from scipy.stats import binomtest

from sophia_eval import stats
from sophia_eval.report.measures import difference


def test_intervals_cover_the_truth_at_our_counts():
    assert min(min(row) for row in interval_coverage.table(300).values()) >= 0.93


@pytest.mark.parametrize("gained", range(9))
def test_a_paired_gain_is_clear_just_when_an_exact_test_says_so(gained):
    estimate = stats.paired([1] * gained + [0] * (100 - gained))
    assert estimate.low < estimate.value < estimate.high
    assert (estimate.low > 0) == (gained > 0 and binomtest(gained, gained).pvalue < 0.05)


def test_a_paired_interval_is_the_same_either_way_round():
    rng = np.random.default_rng(0)
    for count in (1, 2, 12, 40):
        one = rng.lognormal(6, 1, count)
        other, questions = np.where(rng.random(count) < 0.7, one * rng.random(count), one), list(range(count))
        there, back = (difference("tokens", *pair, questions, 10**5) for pair in ((one, other), (other, one)))
        assert (there.low, there.high) == pytest.approx((-back.high, -back.low))


@pytest.mark.parametrize("length", [100, 1000])
def test_an_effect_that_eleven_of_twelve_responses_show_is_clear(length):
    rng, greedy = np.random.default_rng(0), np.full(12, length)
    steered = (greedy - [0, *rng.integers(5, 30, 11)] for _ in range(100))
    assert sum(difference("tokens", each, greedy, list(range(12)), 10**5).high < 0 for each in steered) >= 95


def test_copies_of_a_question_do_not_narrow_an_interval():
    values, questions = [0, 1, 1, 0, 1, 0, 0, 0], [*range(8)]
    assert vars(stats.paired(values * 10, questions * 10)) == pytest.approx(vars(stats.paired(values)))
    assert stats.share(values * 10, questions * 10).high > stats.share(values).high > stats.share(values * 10).high


def test_one_question_says_next_to_nothing():
    assert stats.share([1] * 20, ["q"] * 20).low == pytest.approx(0.025)
    assert stats.mean([7], None, (0, 100)) == stats.Estimate(7, 0, 100)


@pytest.mark.parametrize(("worse", "better"), [(0, 0), (1, 0), (5, 0), (7, 2), (2, 7)])
def test_the_chance_of_a_loss_is_the_sign_tests_for_events(worse, better):
    exact = binomtest(worse, worse + better, alternative="greater").pvalue if worse + better else 1
    losses = [1] * worse + [-1] * better + [0] * 9
    assert stats.chances_of_loss([(losses, range(len(losses)))] * 2) == pytest.approx([exact] * 2, abs=0.025)


def test_each_further_independent_test_raises_the_chance():
    tests = [([1] * 5, range(start, start + 5)) for start in (0, 5, 10)]
    assert stats.chances_of_loss(tests) == pytest.approx([1 - (31 / 32) ** 3] * 3, abs=0.015)
