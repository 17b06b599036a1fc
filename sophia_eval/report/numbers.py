"""A report as one row for each number, for CSV and JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from sophia_eval.report import frontier, tables
from sophia_eval.report.measures import OTHER_ANSWERS, OTHER_REPLAYS, PAIRED_ANSWERS, PAIRED_REPLAYS, Measure, measure
from sophia_eval.report.standings import CONTROLS, Entrant, HitRate, Standing, by_model

Row = dict[str, Any]
_BETWEEN = ("acc", "tokens", "truncated")
_ELSEWHERE = "(decoded elsewhere)"


def numbers(found: Sequence[Standing]) -> list[Row]:
    rows = [row for standing in found for row in _of_answers(standing)]
    rows += [row for standing in found for rate in standing.hit_rates for row in _of_replays(standing, rate)]
    for own in by_model(found).values():
        for some in filter(None, [frontier.poolable(own), *([each] for each in own if frontier.has_curve(each))]):
            rows += _of_distances(some)
    return rows


def between(found: Sequence[Standing], arm: str, rival: str) -> list[Row]:
    return [
        _row(standing, *_who(standing, one), one.of(name, other), versus=other.name)
        for standing, one, other in tables.compared(found, arm, rival)
        for name in _BETWEEN
    ]


def _row(
    standing: Standing, recipe: str, condition: str, found: Measure, state: int | None = None, versus: str | None = None
) -> Row:
    place = {"model": standing.model, "dataset": standing.dataset, "recipe": recipe, "condition": condition}
    values = {name: getattr(found, name) for name in ("value", "low", "high", "k", "n", "questions")}
    return place | {"name": found.name, "state": state, "versus": versus} | values


def _who(standing: Standing, entrant: Entrant) -> tuple[str, str]:
    """A recipe and its condition. A baseline has no recipe, and its name is its condition."""
    if entrant.arm.outside:
        return _ELSEWHERE, entrant.name.rstrip("†")
    return standing.recipe_of(entrant.arm), entrant.arm.control or entrant.name


def _of_answers(standing: Standing) -> Iterator[Row]:
    paired = [*PAIRED_ANSWERS, *["pass"] * (standing.run.setup.samples > 1)]
    for entrant in standing.entrants:
        who, controls = _who(standing, entrant), standing.controls_of(entrant)
        for name in paired:
            yield _row(standing, *who, entrant.of(name))
            for rival in filter(None, [standing.greedy, *controls] if entrant is not standing.greedy else ()):
                yield _row(standing, *who, entrant.of(name, rival), versus=rival.arm.control or "greedy")
        yield from (_row(standing, *who, found) for name in OTHER_ANSWERS if (found := entrant.measure(name)))
    for one, other in tables.rivals(standing):
        for name in () if other.is_control else _BETWEEN:
            yield _row(standing, *_who(standing, one), one.of(name, other), versus=other.name)


def _of_replays(standing: Standing, rate: HitRate) -> Iterator[Row]:
    for state in (None, *range(rate.arm.states)):
        replays = {name: [row for row in rows if state in (None, row.state)] for name, rows in rate.replays.items()}
        for condition, rows in replays.items():
            rivals = [] if condition == "greedy" else ["greedy", *(CONTROLS if condition == "sophia" else ())]
            for name in (*PAIRED_REPLAYS, *OTHER_REPLAYS):
                for rival in (None, *(each for each in rivals if each in replays and name in PAIRED_REPLAYS)):
                    if found := measure(name, rows, replays[rival] if rival else None):
                        yield _row(standing, rate.name, condition, found, state, rival)


def _of_distances(some: Sequence[Standing]) -> Iterator[Row]:
    for each in frontier.distances(some):
        entrants = [next(one for one in standing.entrants if one.name == each.name) for standing in some]
        counts = sum(one.accuracy.n for one in entrants), sum(one.accuracy.questions for one in entrants)
        for name, found in (("acc_above_curve", each.above), ("saved_at_equal_acc", each.saved)):
            measured = Measure(name, True, found.value, found.low, found.high, None, *counts)
            row = _row(some[0], *_who(some[0], entrants[0]), measured, versus="curve")
            yield row | {"dataset": frontier.POOLED} if len(some) > 1 else row
