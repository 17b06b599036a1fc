"""One score that a fixed budget cannot game: a method's distance from the curve of budget forcing.

The curve joins `nothink`, each `budget` arm and greedy with straight lines, and never falls, since one may always
take a cheaper setting. It starts from no tokens and no accuracy. A budget therefore lies on it or below it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sophia_eval.reasoning.states import Array
from sophia_eval.report.standings import Entrant, Standing
from sophia_eval.report.table import Table, caveats, number
from sophia_eval.stats import Estimate, resampled_means

ON_CURVE = ("nothink", "budget", "greedy")
POOLED = "pooled"
_NOTE = (
    "The curve runs through nothink, each budget and greedy. A method above it is more accurate than a fixed budget "
    "that takes as many tokens. Intervals resample the questions, and the curve with them. Methods of one rank are "
    "level: the data cannot tell them from the first of that rank."
)


@dataclass(frozen=True)
class Distance:
    name: str
    accuracy: float
    tokens: float
    above: Estimate  # accuracy, minus the curve's at equal tokens
    saved: Estimate  # the share of the curve's tokens at equal accuracy that it saves
    rank: int


def has_curve(standing: Standing) -> bool:
    """Where no arm does better than a constant answer, accuracy says nothing, and nor would a curve."""
    capped = any(on_curve(each) and each.arm.method == "budget" for each in standing.entrants)
    return capped and bool(standing.greedy) and not standing.guessing


def poolable(found: Sequence[Standing]) -> list[Standing]:
    """Those with a curve, one for each dataset, if they are several and share a budget's cap."""
    chosen = list({each.dataset: each for each in reversed(found) if has_curve(each)}.values())[::-1]
    shared = _shared(chosen) if len(chosen) > 1 else []
    return chosen if {"greedy", "budget"} <= {each.arm.method for each in shared} else []


def distances(found: Sequence[Standing]) -> list[Distance]:
    """Best first. Over several datasets, each counts equally, and only arms that all of them have are scored."""
    entrants = _shared(found)
    points = np.mean([_resampled(each, [one.name for one in entrants]) for each in found], axis=0)
    curve = [at for at, each in enumerate(entrants) if on_curve(each)]
    scores = np.array([_against(each[curve], each) for each in points])  # [resample, above or saved, arm]
    order = sorted((at for at in range(len(entrants)) if at not in curve), key=lambda at: tuple(-scores[0, :, at]))
    made, leader, rank = [], 0, 0
    for place, at in enumerate(order, 1):
        if not rank or _estimate(scores[:, 0, leader] - scores[:, 0, at]).low > 0:
            leader, rank = at, place
        (accuracy, tokens), above, saved = points[0, at], _estimate(scores[:, 0, at]), _estimate(scores[:, 1, at])
        made.append(Distance(entrants[at].name, accuracy, tokens, above, saved, rank))
    return made


def tables(model: str, found: Sequence[Standing]) -> Iterator[Table]:
    pooled = poolable(found)
    for dataset, some in [
        *[(POOLED, pooled)] * bool(pooled),
        *((each.dataset, [each]) for each in found if has_curve(each)),
    ]:
        if scored := distances(some):
            ranks = [each.rank for each in scored]
            rows = [
                [
                    each.name,
                    f"{each.rank}{'=' * (ranks.count(each.rank) > 1)}",
                    *(number(100 * each.accuracy, 1), number(each.tokens)),
                    *(_percent(each.above, 1), _percent(each.saved, 0)),
                ]
                for each in scored
            ]
            columns = [
                "Method",
                "Rank",
                "Accuracy %",
                "Tokens",
                "Points above the curve",
                "Tokens saved at equal accuracy %",
            ]
            where = f"{dataset} over {', '.join(each.dataset for each in some)}" if len(some) > 1 else dataset
            doubts = caveats((each.dataset, one.arm) for each in some for one in each.entrants)
            yield Table(f"Against the budget curve: {model}, {where}", columns, rows, _NOTE + doubts)


def on_curve(entrant: Entrant) -> bool:
    return entrant.arm.method in ON_CURVE and not entrant.arm.outside


def _shared(found: Sequence[Standing]) -> list[Entrant]:
    """An arm is pooled only under one name, so no method gets a setting of its own for each dataset."""

    def chosen(entrant: Entrant) -> tuple[str, object]:
        # Each bank calibrates its own alpha, on its training questions.
        return entrant.name, {name: value for name, value in entrant.arm.settings.items() if name != "alpha"}

    return [
        each for each in found[0].entrants if all(chosen(each) in map(chosen, other.entrants) for other in found[1:])
    ]


def _resampled(standing: Standing, names: Sequence[str]) -> Array:
    """[resample, arm, accuracy or tokens]. The first is the sample itself."""
    by_name = {each.name: each.answers for each in standing.entrants}
    columns = [
        ([getattr(row, field) for row in by_name[name]], [row.question_hash for row in by_name[name]])
        for name in names
        for field in ("correct", "tokens")
    ]
    return resampled_means(columns, seed=standing.dataset).reshape(-1, len(names), 2)


def height(curve: Array, at: Array) -> Array:
    """The curve's accuracy at these numbers of tokens. `curve` has the (accuracy, tokens) of each of its points."""
    accuracy, tokens = _in_order(curve)
    floor = np.maximum.accumulate(accuracy)[np.searchsorted(tokens, at, side="right") - 1]
    return np.maximum(np.interp(at, tokens, accuracy), floor)


def _in_order(curve: Array) -> Array:
    return np.vstack([[0, 0], curve[np.argsort(curve[:, 1])]]).T


def _against(curve: Array, arms: Array) -> tuple[Array, Array]:
    """From (accuracy, tokens) of the curve's points and of the arms: points above it, and the share of tokens saved."""
    accuracy, tokens = _in_order(curve)
    best, above = np.maximum.accumulate(accuracy), arms[:, 0] - height(curve, arms[:, 1])
    # Where the curve first reaches an arm's accuracy. If it never does, its best point is a lower bound.
    wanted = np.minimum(arms[:, 0], best[-1])
    after = np.maximum(np.searchsorted(best, wanted - 1e-12), 1)
    rise = accuracy[after] - accuracy[after - 1]
    part = np.divide(wanted - accuracy[after - 1], rise, out=np.ones_like(rise), where=rise > 0)
    needed = tokens[after - 1] + part * (tokens[after] - tokens[after - 1])
    return above, 1 - arms[:, 1] / np.maximum(needed, 1)


def _estimate(resampled: Array) -> Estimate:
    low, high = np.quantile(resampled[1:], (0.025, 0.975))
    return Estimate(float(resampled[0]), float(min(low, resampled[0])), float(max(high, resampled[0])))


def _percent(found: Estimate, digits: int) -> str:
    return "{} [{}, {}]".format(*(number(100 * each, digits, True) for each in (found.value, found.low, found.high)))
