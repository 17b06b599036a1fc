"""Tables and paragraphs as Markdown, in which names from a run stay text."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from tabulate import tabulate

from sophia_eval.report.tables import Table

TERMINAL = 100  # columns


def escaped(text: str) -> str:
    return re.sub(r"[\\|<>*`&]|\](?=\()|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def paragraph(text: str) -> str:
    return _wrapped(escaped(text)) + "\n"


def table(shown: Table, fit: bool = False) -> str:
    """With `fit`, it goes on below itself where it would be wider than a terminal."""
    shown = _without_constants(shown) if fit else shown
    keys, parts = list(range(shown.keys)), [list(range(shown.keys))]
    for column in range(shown.keys, len(shown.columns)):
        if fit and parts[-1] != keys and len(_grid(shown, [*parts[-1], column]).partition("\n")[0]) > TERMINAL:
            parts.append(keys[:])
        parts[-1].append(column)
    blocks = [f"### {escaped(shown.title)}", *(_grid(shown, part) for part in parts), _wrapped(shown.note)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, TERMINAL, break_long_words=False, break_on_hyphens=False)


def _grid(shown: Table, columns: Sequence[int]) -> str:
    head, *rows = ([escaped(row[at]) for at in columns] for row in [shown.columns, *shown.rows])
    return tabulate(rows, head, "github", disable_numparse=True)


def _without_constants(shown: Table) -> Table:
    """What every row has in common moves to the title. A row keeps its last key."""
    same = [at for at in range(shown.keys - 1) if len({row[at] for row in shown.rows}) == 1]
    head, *rows = ([cell for at, cell in enumerate(row) if at not in same] for row in [shown.columns, *shown.rows])
    title = ", ".join([shown.title, *(shown.rows[0][at] for at in same)])
    if len(f"### {title}") > TERMINAL:
        return shown
    return replace(shown, title=title, columns=head, rows=rows, keys=shown.keys - len(same))
