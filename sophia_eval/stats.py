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
    """The mean of paired differences. One change is at most `largest`, and with none seen could well be `typical`.

    Steering may change few responses, and a sample then misses changes that happen. So one change in each direction
    is added, as in Bonett and Price's interval for paired shares. It is as large as the largest that was seen, or as
    `typical` times the square of the share of questions that did not change, if that is more.
    """
    untouched = np.mean(_by_question(np.abs(changes).tolist(), questions)[0] == 0)
    size = max(typical * float(untouched) ** 2, *map(abs, changes))
    return mean(changes, questions, (-largest, largest), (-size, size))


def median(values: Sequence[float], questions: Sequence[Hashable]) -> Estimate:
    """Woodruff's interval: that of the share of values below the median, read back through their distribution."""
    value = float(np.median(values))
    below = mean([(each < value) + (each == value) / 2 for each in values], questions, (0, 1))
    spread = (below.high - below.low) / 2
    return Estimate(value, *map(float, np.quantile(values, np.clip([0.5 - spread, 0.5 + spread], 0, 1))))


def resampled_means(columns: Sequence[tuple[Sequence[float], Sequence[Hashable]]], seed: str) -> _Floats:
    """[resample, column]: each column's mean as it is, and then with the same questions drawn anew for all of them."""
    places = {each: at for at, each in enumerate(dict.fromkeys(columns[0][1]))}
    rng, count = np.random.default_rng(list(seed.encode())), len(places)
    weights = np.vstack([np.ones(count), rng.multinomial(count, np.full(count, 1 / count), _RESAMPLES // 2)])
    numbered = [(np.asarray(values, float), [places[each] for each in questions]) for values, questions in columns]
    sums = np.array([np.bincount(questions, values, count) for values, questions in numbered])
    sizes = np.array([np.bincount(questions, minlength=count) for _, questions in numbered])
    return (weights @ sums.T) / (weights @ sizes.T)


def chances_of_loss(tests: Sequence[tuple[Sequence[float], Sequence[Hashable]]]) -> list[float]:
    """For each test's paired losses and their questions: the chance that, by luck, any test shows one so clear.

    This is Westfall and Young's adjustment. It flips the signs of a question's losses in all the tests together,
    so measures that move as one are not paid for twice.
    """
    columns = {each: at for at, each in enumerate(dict.fromkeys(each for _, questions in tests for each in questions))}
    sums = np.array([np.bincount([columns[each] for each in asked], losses, len(columns)) for losses, asked in tests])
    scaled = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-9)
    rng = np.random.default_rng(0)

    def clearest(signs: _Floats, axis: int) -> _Floats:
        return (signs @ scaled.T).max(-1)

    def signs(size: tuple[int, ...]) -> _Floats:
        return rng.choice([-1.0, 1.0], size)

    options = {"n_resamples": _RESAMPLES, "alternative": "greater", "batch": 500}
    by_luck = stats.monte_carlo_test(np.ones(len(columns)), signs, clearest, **options).null_distribution
    return [float(((by_luck >= seen - 1e-9).sum() + 1) / (_RESAMPLES + 1)) for seen in scaled.sum(1)]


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
