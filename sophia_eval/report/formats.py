"""A report as Markdown, LaTeX, CSV, JSON or HTML. Names from a run stay text in each."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict

import pandas as pd
from tabulate import tabulate

from sophia_eval.errors import SophiaError
from sophia_eval.report import markdown
from sophia_eval.report.findings import findings
from sophia_eval.report.measures import Measure, check_comparable, compare, measure
from sophia_eval.report.standings import standings
from sophia_eval.report.tables import Table, comparison, tables
from sophia_eval.store.formats import REPORT
from sophia_eval.store.records import Scores

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "–": "--"}


def _latex_table(table: Table) -> str:
    caption = re.sub(
        r"[\\~^–&%$#_{}]", lambda found: _LATEX.get(found[0], "\\" + found[0]), f"{table.title}. {table.note}"
    )
    grid = tabulate(table.rows, table.columns, "latex_booktabs", disable_numparse=True).replace("–", "--")
    return f"\\begin{{table}}\n\\caption{{{caption.strip()}}}\n{grid}\n\\end{{table}}\n"


def _csv(measures: Sequence[Measure]) -> str:
    def inert(cell: object) -> object:  # a spreadsheet would run it as a formula
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    rows = [{name: inert(cell) for name, cell in asdict(each).items()} for each in measures]
    return pd.DataFrame(rows, dtype=object).to_csv(index=False, lineterminator="\n")


def _json(runs: Sequence[Scores], measures: Sequence[Measure]) -> str:
    described = [{**asdict(run.settings), **run.environment} for run in runs]
    return json.dumps({"format": REPORT.version, "runs": described, "measures": list(map(asdict, measures))}, indent=1)


def text(runs: Sequence[Scores], kind: str, arms: Sequence[str] | None = None) -> str:
    """The findings and all tables, or with two `arms` the difference between those."""
    if kind in ("csv", "json"):
        measures = compare(runs, *arms) if arms else measure(runs)
        return _csv(measures) if kind == "csv" else _json(runs, measures) + "\n"
    shown = [comparison(runs, *arms)] if arms else tables(runs)
    if kind == "html":
        from sophia_eval.report.viewer import report_page  # matplotlib is slow to import

        return report_page(runs, shown)
    if kind == "latex":
        return "\n".join(map(_latex_table, shown))
    opening = [] if arms else map(markdown.paragraph, findings(runs))
    return "\n".join([*opening, *(markdown.table(each, fit=True) for each in shown)])


def figure(runs: Sequence[Scores], against: str, kind: str) -> bytes:
    """Of accuracy against tokens, alpha or the budget."""
    from sophia_eval.report import curves, figures

    if kind not in ("png", "svg", "pdf"):
        raise SophiaError("a figure needs a file: pass --out with a name that ends in .png, .svg or .pdf")
    if not any(run.answers for run in runs):
        raise SophiaError("these runs have only a hit rate, and no answers to plot: run them with --limit above 0")
    check_comparable(runs)
    if against == "tokens":
        return figures.render(figures.accuracy_against_tokens(standings(runs)), kind)
    return figures.render((curves.against_alpha if against == "alpha" else curves.against_budget)(runs), kind)
