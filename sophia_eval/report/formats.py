"""A report as Markdown, LaTeX, CSV, JSON or HTML. Names from a run stay text in each."""

import json
from collections.abc import Sequence
from dataclasses import asdict

import pandas as pd

from sophia_eval.errors import SophiaError
from sophia_eval.report import latex, markdown, numbers
from sophia_eval.report.findings import findings
from sophia_eval.report.standings import Standing, standings
from sophia_eval.report.subsets import split_by
from sophia_eval.report.tables import comparison, tables
from sophia_eval.store.formats import REPORT
from sophia_eval.store.records import Scores


def text(runs: Sequence[Scores], kind: str, arms: Sequence[str] | None = None, by: str | None = None) -> str:
    """The findings and all tables, or with two `arms` the difference between those. `by` names a question's column."""
    found = _standings(runs, by)
    if kind in ("csv", "json"):
        rows = numbers.between(found, *arms) if arms else numbers.numbers(found)
        return _csv(rows) if kind == "csv" else _json(found, rows) + "\n"
    shown = comparison(found, *arms) if arms else tables(found)
    if kind == "html":
        from sophia_eval.report.viewer import report_page  # matplotlib is slow to import

        return report_page(found, shown)
    if kind == "latex":
        return "\n".join(map(latex.table, shown))
    opening = [] if arms else map(markdown.paragraph, findings(found))
    return "\n".join([*opening, *(markdown.table(each, fit=True) for each in shown)])


def figure(runs: Sequence[Scores], against: str, kind: str, by: str | None = None) -> bytes:
    """Of accuracy against tokens, alpha or the budget."""
    from sophia_eval.report import curves, figures

    if kind not in ("png", "svg", "pdf"):
        raise SophiaError("a figure needs a file: pass --out with a name that ends in .png, .svg or .pdf")
    if not (found := [each for each in _standings(runs, by) if each.entrants]):
        raise SophiaError("these runs have only a hit rate, and no answers to plot: run them with --limit above 0")
    draw = {"tokens": figures.accuracy_against_tokens, "alpha": curves.against_alpha, "budget": curves.against_budget}
    return figures.render(draw[against](found), kind)


def _standings(runs: Sequence[Scores], by: str | None) -> list[Standing]:
    found = standings(runs, together=True)
    return [part for each in found for part in split_by(each, by)] if by else found


def _csv(rows: Sequence[numbers.Row]) -> str:
    def inert(cell: object) -> object:  # a spreadsheet would run it as a formula
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    cells = [{name: inert(cell) for name, cell in row.items()} for row in rows]
    return pd.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\n")


def _json(found: Sequence[Standing], rows: Sequence[numbers.Row]) -> str:
    runs = [each.run for each in found]
    described = [
        asdict(run.setup) | {"arms": {name: asdict(arm) for name, arm in run.arms.items()}} | run.environment
        for run in runs
    ]
    return json.dumps({"format": REPORT.version, "runs": described, "measures": rows}, indent=1)
