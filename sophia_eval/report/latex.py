"""Tables as LaTeX that fits a column of 5.5 inches. They need the package booktabs alone."""

import re
from dataclasses import replace

from sophia_eval.report.table import Table

_WIDTH = 397  # points
_LINES, _HEAD = 52, 4  # of a float, and of those for the headings and rules of one tabular
_LETTER, _GAP = 4.5, 6  # points for a character at \footnotesize, and between two columns
_SPECIAL = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"–": "--", "−": "$-$", "†": r"\dag{}", "±": r"$\pm$"},
}


def escaped(text: str) -> str:
    text = re.sub("|".join(map(re.escape, _SPECIAL)), lambda found: _SPECIAL[found[0]], " ".join(text.split()))
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text)


def table(shown: Table) -> str:
    """One that is too wide goes on below itself, and one that is too long goes on in another float."""
    floats: list[list[Table]] = [[]]
    for part in shown.in_parts(lambda part: _width(part) <= _WIDTH):
        for start in range(0, len(part.rows), _LINES - _HEAD):
            chunk = replace(part, rows=part.rows[start : start + _LINES - _HEAD])
            if sum(len(each.rows) + _HEAD for each in (*floats[-1], chunk)) > _LINES:
                floats.append([])
            floats[-1].append(chunk)
    captions = [f"{shown.title}. {shown.note}", *[f"{shown.title}, continued."] * (len(floats) - 1)]
    return "\n".join(map(_float, captions, floats))


def _float(caption: str, parts: list[Table]) -> str:
    body = "\n\n\\medskip\n".join(map(_tabular, parts))
    style = f"\\centering\\footnotesize\\setlength{{\\tabcolsep}}{{{_GAP / 2}pt}}"
    return f"\\begin{{table}}[htbp]\n\\caption{{{escaped(caption)}}}\n{style}\n{body}\n\\end{{table}}\n"


def _lines(heading: str, width: int) -> list[str]:
    """A heading that is wider than its column is broken at its spaces."""
    lines: list[str] = []
    for word in heading.split():
        lines[-1:] = [f"{lines[-1]} {word}"] if lines and len(f"{lines[-1]} {word}") <= width else [*lines[-1:], word]
    return lines


def _headings(shown: Table) -> list[list[str]]:
    widths = (max(10, *(len(row[at]) for row in shown.rows)) for at in range(len(shown.columns)))
    return list(map(_lines, shown.columns, widths))


def _width(shown: Table) -> float:
    columns = zip(_headings(shown), zip(*shown.rows, strict=True), strict=True)
    widths = [_GAP + _LETTER * max(map(len, (*heading, *cells))) for heading, cells in columns]
    ends = [sum(count for _, count in shown.spans[: at + 1]) for at in range(len(shown.spans))]
    spans = zip(shown.spans, ends, strict=True)
    return sum(max(sum(widths[end - count : end]), _GAP + _LETTER * len(name)) for (name, count), end in spans) or sum(
        widths
    )


def _tabular(shown: Table) -> str:
    lines = [f"\\begin{{tabular}}{{{'l' * shown.keys}{'r' * (len(shown.columns) - shown.keys)}}}", r"\toprule"]
    if shown.groups:
        lines.append(_row([f"\\multicolumn{{{count}}}{{c}}{{{escaped(name)}}}" for name, count in shown.spans]))
        start = 1
        for name, count in shown.spans:
            lines += [f"\\cmidrule(lr){{{start}-{start + count - 1}}}"] * bool(name)
            start += count
    stacked = ("\\\\".join(map(escaped, each)) for each in _headings(shown))
    lines += [_row([f"\\shortstack[r]{{{each}}}" if "\\\\" in each else each for each in stacked]), r"\midrule"]
    return "\n".join([*lines, *(_row(list(map(escaped, row))) for row in shown.rows), r"\bottomrule", r"\end{tabular}"])


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
