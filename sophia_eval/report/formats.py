"""A report as Markdown, LaTeX, CSV, JSON or HTML. Names from a run stay text in each."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict

import pandas as pd
from tabulate import tabulate

from sophia_eval.report.measures import measure
from sophia_eval.report.tables import Table, tables
from sophia_eval.store.formats import REPORT
from sophia_eval.store.records import Scores

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "–": "--"}


def markdown_text(text: str) -> str:
    return re.sub(r"[\\|<>*`&]|\](?=\()|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def markdown_table(table: Table) -> str:
    rows = [[markdown_text(cell) for cell in row] for row in [table.columns, *table.rows]]
    grid = tabulate(rows[1:], rows[0], "github", disable_numparse=True)
    return "\n\n".join(filter(None, [f"### {markdown_text(table.title)}", grid, table.note])) + "\n"


def _latex_table(table: Table) -> str:
    caption = re.sub(
        r"[\\~^–&%$#_{}]", lambda found: _LATEX.get(found[0], "\\" + found[0]), f"{table.title}. {table.note}"
    )
    grid = tabulate(table.rows, table.columns, "latex_booktabs", disable_numparse=True).replace("–", "--")
    return f"\\begin{{table}}\n\\caption{{{caption.strip()}}}\n{grid}\n\\end{{table}}\n"


def _csv(runs: Sequence[Scores]) -> str:
    def inert(cell: object) -> object:  # a spreadsheet would run it as a formula
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    rows = [{name: inert(cell) for name, cell in asdict(each).items()} for each in measure(runs)]
    return pd.DataFrame(rows, dtype=object).to_csv(index=False, lineterminator="\n")


def _json(runs: Sequence[Scores]) -> str:
    described = [{**asdict(run.settings), **run.environment} for run in runs]
    return (
        json.dumps(
            {"format": REPORT.version, "runs": described, "measures": [asdict(each) for each in measure(runs)]},
            indent=1,
        )
        + "\n"
    )


def _html(runs: Sequence[Scores]) -> str:
    from sophia_eval.report.viewer import report_page  # matplotlib is slow to import

    return report_page(runs)


FORMATS: dict[str, Callable[[Sequence[Scores]], str]] = {
    "markdown": lambda runs: "\n".join(map(markdown_table, tables(runs))),
    "latex": lambda runs: "\n".join(map(_latex_table, tables(runs))),
    "csv": _csv,
    "json": _json,
    "html": _html,
}
