import interval_coverage
import pytest
from scipy.stats import binomtest

from sophia_eval import stats


def test_intervals_cover_the_truth_at_our_counts():
    assert min(min(row) for row in interval_coverage.table(300).values()) >= 0.93


@pytest.mark.parametrize("gained", range(9))
def test_a_paired_gain_is_clear_just_when_an_exact_test_says_so(gained):
    estimate = stats.paired([1] * gained + [0] * (100 - gained))
    assert estimate.low < estimate.value < estimate.high
    assert (estimate.low > 0) == (gained > 0 and binomtest(gained, gained).pvalue < 0.05)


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
