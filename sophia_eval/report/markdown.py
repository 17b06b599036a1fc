"""Tables and paragraphs as Markdown, in which names from a run stay text."""

import re
import textwrap
from dataclasses import replace

from tabulate import tabulate

from sophia_eval.report.table import Table

TERMINAL = 100  # columns


def escaped(text: str) -> str:
    return re.sub(r"[\\|<>*`&]|\](?=\()|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def paragraph(text: str) -> str:
    return _wrapped(escaped(text)) + "\n"


def table(shown: Table, fit: bool = False) -> str:
    """With `fit`, it goes on below itself where it would be wider than a terminal."""
    shown = _without_constants(shown) if fit else shown
    parts = shown.in_parts(lambda part: not fit or len(_grid(part).partition("\n")[0]) <= TERMINAL)
    return (
        "\n\n".join(filter(None, [f"### {escaped(shown.title)}", *map(_grid, parts), _wrapped(escaped(shown.note))]))
        + "\n"
    )


def _wrapped(text: str) -> str:
    return textwrap.fill(text, TERMINAL, break_long_words=False, break_on_hyphens=False)


def _grid(shown: Table) -> str:
    head, *rows = (list(map(escaped, row)) for row in [shown.headings, *shown.rows])
    return tabulate(rows, head, "github", disable_numparse=True)


def _without_constants(shown: Table) -> Table:
    """What every row has in common moves to the title. A row keeps its last key."""
    same = [at for at in range(shown.keys - 1) if len({row[at] for row in shown.rows}) == 1]
    title = ", ".join([shown.title, *(shown.rows[0][at] for at in same)])
    if len(f"### {title}") > TERMINAL:
        return shown
    return replace(shown.only([at for at in range(len(shown.columns)) if at not in same]), title=title)
