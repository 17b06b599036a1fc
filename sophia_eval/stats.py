"""Intervals at 95%, and a test. Samples of one question are not independent, so each takes the questions too."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

_RESAMPLES = 4000

Questions = Sequence[Hashable] | None
_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def share(events: Sequence[float], questions: Questions = None) -> Estimate:
    """Wilson's interval. Where questions recur, Korn and Graubard's, on as many samples as they are worth."""
    sums, sizes = _by_question(events, questions)
    count, total = round(sums.sum()), len(events)
    value = count / total
    if len(sizes) == total:
        return Estimate(value, *map(float, stats.binomtest(count, total).proportion_ci(method="wilson")))
    error = _half_width(sums, sizes)
    worth = value * (1 - value) * (stats.norm.ppf(0.975) / error) ** 2 if error else 0
    worth = min(max(worth, _effective_questions(sizes)), total)  # at worst, a question's samples are all one
    low = stats.beta.ppf(0.025, value * worth, (1 - value) * worth + 1) if count else 0.0
    high = stats.beta.ppf(0.975, value * worth + 1, (1 - value) * worth) if count < total else 1.0
    return Estimate(value, float(low), float(high))


def mean(
    values: Sequence[float], questions: Questions, limits: tuple[float, float], unseen: Sequence[float] = ()
) -> Estimate:
    """Student's interval with a jackknife over questions, kept within `limits`. Each `unseen` value adds a question."""
    sums, sizes = _by_question(values, questions)
    value = float(sums.sum() / sizes.sum())
    sums, sizes = np.append(sums, np.multiply(unseen, sizes.mean())), np.append(sizes, [sizes.mean()] * len(unseen))
    centre, error = float(sums.sum() / sizes.sum()), _half_width(sums, sizes)
    return Estimate(value, min(max(centre - error, limits[0]), value), max(min(centre + error, limits[1]), value))


def paired(
    changes: Sequence[float], questions: Questions = None, typical: float = 1.0, largest: float = 1.0
) -> Estimate:
    """The mean of paired differences. One change is at most `largest`, and could well be `typical`.

    Steering may change few responses, and a sample then misses changes that happen. So one change in each direction
    is added, as in Bonett and Price's interval for paired shares.
    """
    size = max(typical, *map(abs, changes))
    return mean(changes, questions, (-largest, largest), (-size, size))


def chance_of_loss(losses: Sequence[float], questions: Questions = None) -> float:
    """The one-sided p-value of a paired loss this large, by flipping the sign of each question's own."""
    sums = _by_question(losses, questions)[0]
    changed = sums[np.abs(sums) > 1e-12]
    if len(changed) < 2:
        return 0.5 if changed.sum() > 0 else 1.0
    rng = np.random.default_rng(0)

    def flipped(size: tuple[int, ...]) -> _Floats:
        return changed * rng.choice([-1.0, 1.0], size)

    test = stats.monte_carlo_test(changed, flipped, np.sum, n_resamples=_RESAMPLES, alternative="greater", batch=500)
    return float(test.pvalue)


def bootstrap_mean(values: Sequence[float]) -> Estimate:
    """For measures with no natural limits."""
    value = float(np.mean(values))
    if len(values) < 2:
        return Estimate(value, value, value)
    options = {"n_resamples": _RESAMPLES, "method": "percentile", "batch": 500, "rng": 0}
    return Estimate(
        value, *map(float, stats.bootstrap([np.asarray(values, float)], np.mean, **options).confidence_interval)
    )


def _by_question(values: Sequence[float], questions: Questions) -> tuple[_Floats, _Floats]:
    numbers: dict[Hashable, int] = {}
    groups = [
        numbers.setdefault(each, len(numbers)) for each in (range(len(values)) if questions is None else questions)
    ]
    return np.bincount(groups, np.asarray(values, float)).astype(float), np.bincount(groups).astype(float)


def _effective_questions(sizes: _Floats) -> float:
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _half_width(sums: _Floats, sizes: _Floats) -> float:
    if len(sizes) < 2:
        return np.inf
    without_each = (sums.sum() - sums) / (sizes.sum() - sizes)
    error = np.sqrt((len(sizes) - 1) * without_each.var())
    return float(stats.t.ppf(0.975, max(_effective_questions(sizes) - 1, 1)) * error) if error > 1e-12 else 0.0
