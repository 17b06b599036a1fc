"""Intervals and tests. All are at 95%, and seeded."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import comb, sqrt

import numpy as np

_Z = 1.959964
_RESAMPLES = 4000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def wilson(successes: int, trials: int) -> Estimate:
    share, pull = successes / trials, _Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = _Z * sqrt(share * (1 - share) / trials + pull / (4 * trials)) / (1 + pull)
    return Estimate(share, max(centre - half, 0.0), min(centre + half, 1.0))


def bootstrap_mean(values: Sequence[float], questions: Sequence[Hashable] | None = None) -> Estimate:
    """The mean, with questions resampled whole: prefixes of one question are not independent."""
    groups = (
        np.arange(len(values)) if questions is None else np.unique(list(map(str, questions)), return_inverse=True)[1]
    )
    sums, sizes = np.bincount(groups, np.asarray(values, float)), np.bincount(groups)
    draws = np.random.default_rng(0).integers(len(sums), size=(_RESAMPLES, len(sums)), dtype=np.int32)
    low, high = np.quantile(sums[draws].sum(1) / sizes[draws].sum(1), [0.025, 0.975])
    return Estimate(float(sums.sum() / sizes.sum()), float(low), float(high))


def clearly_more(these: Sequence[bool], those: Sequence[bool]) -> bool:
    """Whether paired events are more common in the first list: an exact one-sided sign test at 5%."""
    gained = sum(this and not that for this, that in zip(these, those, strict=True))
    changed = sum(this != that for this, that in zip(these, those, strict=True))
    return sum(comb(changed, count) for count in range(gained, changed + 1)) / 2**changed < 0.05
