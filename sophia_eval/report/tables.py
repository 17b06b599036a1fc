"""Laying measures out as the tables that people read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sophia_eval import grading
from sophia_eval.bank.presets import layers_text
from sophia_eval.bank.recipes import RECIPES
from sophia_eval.report.measures import Measure, compare, each_step, labels, measure
from sophia_eval.steering.conditions import CONDITIONS
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import RunSettings

MISSING = "–"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    keys: int = 1  # how many of the first columns say what a row is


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

    def rivals(self, row: tuple[str, str, str]) -> list[str]:
        """Those from which it has a paired difference: the controls, then other arms."""
        found = dict.fromkeys(key[5] for key in self._found if key[:3] == row and key[5])
        return sorted(found, key=lambda rival: rival not in CONDITIONS)


def tables(runs: Sequence[Scores]) -> list[Table]:
    measures, runs = measure(runs), each_step(runs)
    made: list[Table] = []
    for model in dict.fromkeys(run.settings.model_label for run in runs):
        found = _Lookup(measures, model)
        own = [(run, label) for run, label in zip(runs, labels(runs), strict=True) if run.settings.model_label == model]
        made += [
            _settings(model, own),
            _accuracy(model, found, [run.settings for run, _ in own if run.answers]),
            _tokens(model, found),
            *_hit_rates(model, found, own),
            _controls(model, found),
        ]
    return [table for table in made if table.rows]


_WHO = ["Dataset", "Recipe", "Condition"]


def _settings(model: str, runs: Sequence[tuple[Scores, str]]) -> Table:
    columns = ["Dataset", "Recipe", "Alpha", "Layers", "Budget", "Seed", "Dtype", "Bank"]
    rows = [
        [each.dataset, label, each.alpha, layers_text(each.layers), each.max_tokens, each.seed, each.dtype, each.bank]
        for each, label in ((run.settings, label) for run, label in runs)
    ]
    cells = [[MISSING if cell in (None, "") else str(cell) for cell in row] for row in rows]
    return Table(f"Settings: {model}", columns, cells, keys=2)


def _accuracy(model: str, found: _Lookup, runs: Sequence[RunSettings]) -> Table:
    columns = {"Accuracy %": ("acc", None, True), "Minus greedy": ("acc", "greedy", True)}
    note = "Brackets are 95% intervals, clustered by question. 'Boxed' is among the responses that end."
    if counts := " or ".join(sorted({str(each.samples) for each in runs if each.samples > 1})):
        columns |= {f"pass@{counts} %": ("pass", None, True), "Pass minus greedy": ("pass", "greedy", True)}
        note += f" Accuracy is avg@{counts}."
    if any(each.sampling for each in runs):
        note += " Under sampling, 'greedy' is the unsteered model."
    if graders := sorted({each.grader for each in runs if not each.metric}):
        note += f" Marked by grader {' and '.join(map(str, graders))}"
        current = graders == [grading.VERSION]
        note += "." if current else f"; this release has {grading.VERSION}, and `regrade` applies it to a run."
    if any(each.metric for each in runs):
        note += " A task is marked by its own metric, and a response that is cut off is wrong."
    columns["Boxed %"] = "boxed", None, False
    return Table(f"Accuracy: {model}", [*_WHO, *columns], _rows(found, "acc", columns), note, len(_WHO))


def _rows(found: _Lookup, having: str, columns: Mapping[str, tuple[str, str | None, bool]]) -> list[list[str]]:
    """Each column is a measure, the rival that it is paired with, and whether to show its interval."""
    return [
        [*row, *(show(found.get(row, name, versus), interval) for name, versus, interval in columns.values())]
        for row in found.rows(having)
    ]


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
    rows = _rows(found, "tokens", columns)
    return Table(f"Token count: {model}", [*_WHO, *columns], rows, "Means over responses, as generated.", len(_WHO))


def _hit_rates(model: str, found: _Lookup, runs: list[tuple[Scores, str]]) -> Iterator[Table]:
    """The layout of the paper's Table 1: conditions down, and each dataset's states across."""
    for recipe in dict.fromkeys(label for run, label in runs if run.replays):
        own = [run for run, label in runs if label == recipe and run.replays]
        conditions = replayed_conditions(own)
        columns = {"Condition": [*conditions, "Prefixes", "Questions"]}
        for run in own:
            dataset = run.settings.dataset
            rows = [(dataset, recipe, condition) for condition in conditions]
            pooled = {"all": ("hit_rate", None), "minus greedy": ("hit_rate", "greedy"), "overran": ("overran", None)}
            for state in range(run.settings.states) if run.replays[0].state is not None else ():
                cells = [found.get(row, "hit_rate", state=state) for row in rows]
                columns[f"{dataset} C{state}"] = [*map(_in_brief, cells), *_behind(cells)]
            for title, (name, versus) in pooled.items():
                cells = [found.get(row, name, versus) for row in rows]
                shown = [show(each, interval=name == "hit_rate") for each in cells]
                columns[f"{dataset} {title}"] = [*shown, *(_behind(cells) if title == "all" else ("", ""))]
        title = f"{'Hit' if own[0].settings.target is None else 'Reach'} rate %: {model}, {recipe}"
        note = f"{what_a_hit_is(own[0])} A step that overran is never a hit."
        yield Table(title, list(columns), list(map(list, zip(*columns.values(), strict=True))), note)


def replayed_conditions(runs: Sequence[Scores]) -> list[str]:
    return list(dict.fromkeys(replay.condition for run in runs for replay in run.replays))


def what_a_hit_is(run: Scores) -> str:
    name = run.settings.recipe
    return f"A hit is a next step {RECIPES[name].goal if name in RECIPES else 'that its recipe accepts'}."


def _in_brief(share: Measure | None) -> str:
    return f"{100 * share.value:.1f} [{100 * share.low:.0f}, {100 * share.high:.0f}]" if share else MISSING


def _behind(cells: Sequence[Measure | None]) -> tuple[str, str]:
    found = next(filter(None, cells), None)
    return (str(found.n), str(found.questions)) if found else (MISSING, MISSING)


def _controls(model: str, found: _Lookup) -> Table:
    columns = {"Accuracy %": "acc", "Tokens": "tokens", "Cut off %": "truncated", "Hit rate %": "hit_rate"}
    rows = [
        [*row[:2], rival, *(show(found.get(row, name, rival)) for name in columns.values())]
        for row in dict.fromkeys(found.rows("acc") + found.rows("hit_rate"))
        if row[2] == "sophia"
        for rival in found.rivals(row)
    ]
    return Table(f"Sophia minus each control, paired: {model}", [*_WHO[:2], "Control", *columns], rows, keys=3)


def comparison(runs: Sequence[Scores], arm: str, rival: str) -> Table:
    rows: dict[tuple[str, ...], list[str]] = {}
    for each in compare(runs, arm, rival):
        rows.setdefault((each.model, each.dataset, each.recipe), []).append(show(each))
    columns = ["Model", "Dataset", "Run", "Accuracy %", "Tokens", "Cut off %"]
    return Table(f"{arm} minus {rival}, paired", columns, [[*who, *cells] for who, cells in rows.items()], keys=3)
