"""Tables and paragraphs as Markdown, in which names from a run stay text."""

import re
import textwrap

from tabulate import tabulate

from sophia_eval.report.table import Table

TERMINAL = 100  # columns


def escaped(text: str) -> str:
    return re.sub(r"[\\|<>*`&]|\](?=\()|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def paragraph(text: str) -> str:
    return _wrapped(escaped(text)) + "\n"


def table(shown: Table, fit: bool = False) -> str:
    """With `fit`, it goes on below itself where it would be wider than a terminal."""
    shown = _with_short_title(shown) if fit else shown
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


def _with_short_title(shown: Table) -> Table:
    shorter = shown.without_constants()
    return shorter if len(f"### {shorter.title}") <= TERMINAL else shown
