"""Laying measures out as the tables that people read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sophia_eval import grading
from sophia_eval.report.measures import Measure, labels, measure
from sophia_eval.store.records import Scores

MISSING = "–"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


def show(found: Measure | None, interval: bool = True) -> str:
    """Tokens as a number and all else in percent; a difference carries its sign."""
    if found is None:
        return MISSING
    scale, digits = (1, 0) if found.name.startswith("tokens") else (100, 1)
    sign = "+" if found.versus else ""
    value, low, high = (
        f"{round(part * scale, digits) + 0.0:{sign}.{digits}f}" for part in (found.value, found.low, found.high)
    )
    count = "" if found.k is None else f" ({found.k}/{found.n})"
    return f"{value}{count} [{low}, {high}]" if interval else value + count


class _Lookup:
    def __init__(self, measures: Sequence[Measure], model: str) -> None:
        self._found = {
            (m.dataset, m.recipe, m.condition, m.name, m.state, m.versus): m for m in measures if m.model == model
        }

    def get(
        self, row: tuple[str, str, str], name: str, versus: str | None = None, state: int | None = None
    ) -> Measure | None:
        return self._found.get((*row, name, state, versus))

    def rows(self, name: str) -> list[tuple[str, str, str]]:
        """The (dataset, recipe, condition) triples that have this measure."""
        return list(dict.fromkeys(key[:3] for key in self._found if key[3] == name))


def tables(runs: Sequence[Scores]) -> list[Table]:
    measures = measure(runs)
    made: list[Table] = []
    for model in dict.fromkeys(run.settings.model_label for run in runs):
        found = _Lookup(measures, model)
        own = [(run, label) for run, label in zip(runs, labels(runs), strict=True) if run.settings.model_label == model]
        made += [
            _accuracy(model, found, {run.settings.grader for run, _ in own if run.answers}),
            _tokens(model, found),
            *_hit_rates(model, found, own),
            _controls(model, found),
        ]
    return [table for table in made if table.rows]


_WHO = ["Dataset", "Recipe", "Condition"]


def _accuracy(model: str, found: _Lookup, graders: set[int]) -> Table:
    rows = [
        [*row, show(found.get(row, "acc")), show(found.get(row, "acc", "greedy")), show(found.get(row, "boxed"), False)]
        for row in found.rows("acc")
    ]
    note = (
        "Brackets are 95% intervals, clustered by question. 'Boxed' is among the responses that end. "
        f"Marked by grader {' and '.join(map(str, sorted(graders)))}"
    )
    note += (
        "."
        if graders == {grading.VERSION}
        else f"; this release has {grading.VERSION}, and `regrade` applies it to a run."
    )
    return Table(f"Accuracy: {model}", [*_WHO, "Accuracy %", "Minus greedy", "Boxed %"], rows, note)


def _tokens(model: str, found: _Lookup) -> Table:
    columns = {
        "Tokens": ("tokens", None, True),
        "Minus greedy": ("tokens", "greedy", True),
        "Correct": ("tokens_correct", None, False),
        "Incorrect": ("tokens_incorrect", None, False),
        "Cut off %": ("truncated", None, True),
        "Cut off minus greedy": ("truncated", "greedy", True),
        "Steered %": ("steered", None, False),
        "Repeated steps %": ("repeated", None, False),
    }
    rows = [
        [*row, *(show(found.get(row, name, versus), interval) for name, versus, interval in columns.values())]
        for row in found.rows("tokens")
    ]
    return Table(f"Token count: {model}", [*_WHO, *columns], rows, "Means over responses, as generated.")


def _hit_rates(model: str, found: _Lookup, runs: list[tuple[Scores, str]]) -> Iterator[Table]:
    """The layout of the paper's Table 1: conditions down, and each dataset's states across."""
    for recipe in dict.fromkeys(label for run, label in runs if run.replays):
        own = [run for run, label in runs if label == recipe and run.replays]
        conditions = list(dict.fromkeys(replay.condition for replay in own[0].replays))
        columns, rows = ["Condition"], [[condition] for condition in conditions]
        behind = ["Questions"]
        for run in own:
            dataset = run.settings.dataset
            states = list(range(run.settings.states)) if run.replays[0].state is not None else []
            columns += [*(f"{dataset} C{state}" for state in states), f"{dataset} all", "Minus greedy"]
            for cells, condition in zip(rows, conditions, strict=True):
                row = dataset, recipe, condition
                for state in [*states, None]:
                    overran = found.get(row, "overran", state=state)
                    cells.append(
                        show(found.get(row, "hit_rate", state=state)) + (f", {overran.k} over" if overran else "")
                    )
                cells.append(show(found.get(row, "hit_rate", "greedy")))
            counted = [found.get((dataset, recipe, "greedy"), "hit_rate", state=state) for state in [*states, None]]
            behind += [*(str(each.questions) if each else MISSING for each in counted), ""]
        goto = own[0].settings.target is not None
        goal = "in the target state" if goto else "in another state" if states else "and repeats no earlier one"
        note = f"A hit is a next step that closes {goal}. 'Over' counts overruns, which are never hits."
        yield Table(f"{'Reach' if goto else 'Hit'} rate %: {model}, {recipe}", columns, [*rows, behind], note)


def _controls(model: str, found: _Lookup) -> Table:
    columns = {"Accuracy %": "acc", "Tokens": "tokens", "Cut off %": "truncated", "Hit rate %": "hit_rate"}
    rows = [
        [*row[:2], rival, *(show(found.get(row, name, rival)) for name in columns.values())]
        for row in dict.fromkeys(found.rows("acc") + found.rows("hit_rate"))
        if row[2] == "sophia"
        for rival in ("greedy", "random", "negative")
    ]
    return Table(f"Sophia minus each control, paired: {model}", [*_WHO[:2], "Control", *columns], rows)
