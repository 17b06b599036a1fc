"""Rows from CSV files and Excel workbooks, with the titles, totals and decimal commas that people give them."""

import csv
import logging
import re
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from sophia_eval.errors import SophiaError
from sophia_eval.problems.files.opening import HEAD, Rows, open_bytes, open_text
from sophia_eval.problems.files.row import LONGEST_ROW, Row, column_key

logger = logging.getLogger(__name__)

_TITLE_ROWS = 30
_SUMMARY = re.compile(r"\W*(?:(?:grand |sub)?totals?|sum|average|mean|count)\W*", re.IGNORECASE)


def delimited(path: Path, headers: set[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    with open_text(path) as file:
        head = file.readlines(HEAD)

    def header_cells(delimiter: str) -> tuple[bool, int]:
        rows = [next(csv.reader([line], delimiter=delimiter), []) for line in head[:_TITLE_ROWS]]
        at = _header_at(rows, headers)
        return (True, len(rows[at])) if at is not None else (False, len(next(filter(None, rows), [])))

    delimiter = max(",;\t|", key=header_cells)
    first = list(csv.reader(head, delimiter=delimiter))
    header_at = _header_at(first, headers)
    decimals = {
        column_key(name): _decimal_mark(cells, delimiter)
        for name, *cells in zip_longest(*first[header_at:], fillvalue="")
    }
    with open_text(path) as file:
        rows = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
        yield from _table(path, rows, header_at, decimals)


def _decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """By the numbers that can be read only one way. Semicolons alone leave it open: they go with either."""
    numbers = [cell for cell in (cell.strip(" -−$€£%") for cell in cells) if re.fullmatch(r"[\d.,\s]{3,40}", cell)]
    marks = [
        mark
        for mark in ".,"
        if any(
            re.fullmatch(rf"[^{mark}]*[{mark}](?:\d\d?|\d{{4,}})|(?:0|\d{{4,}}|.*[^\d{mark}]\d{{3}})[{mark}]\d+", each)
            for each in numbers
        )
    ]
    if delimiter == "," and len(marks) > 1:  # then those commas make lists
        return "."
    return marks[0] if len(marks) == 1 else None if marks or delimiter == ";" else "."


def _header_at(rows: Iterable[Sequence[Any]], headers: set[str]) -> int | None:
    """A title may be one of the names too, so the row must have a second cell."""
    named = (
        at
        for at, row in enumerate(islice(rows, _TITLE_ROWS))
        if headers & set(map(column_key, row)) and sum(cell not in (None, "") for cell in row) > 1
    )
    return next(named, None)


def _table(path: Path, rows: Iterable[Sequence[Any]], header_at: int | None, decimals: dict[str, str | None]) -> Rows:
    header: list[Any] = []
    for number, cells in enumerate(map(list, rows), 1):
        place = f"{path.name}, row {number}"
        while cells and (cells[-1] is None or not str(cells[-1]).strip()):
            cells.pop()
        if not header:
            header = cells if number > (header_at or 0) else []
            cells = []
        elif _sums_up(cells):
            logger.warning("%s is left out: it sums up the others", place)
            cells = []
        # Files that were joined repeat their header, and those that were pasted from a chat end in a fence.
        yield number, None if cells in ([], header, ["```"]) else _row(place, header, cells, decimals)


def _sums_up(cells: list[Any]) -> bool:
    """A word such as "Total", among nothing but numbers."""
    words = [str(cell) for cell in cells if re.search(r"[^\W\d]{2}", str(cell or ""))]
    return len(words) == 1 and bool(_SUMMARY.fullmatch(words[0]))


def _row(place: str, header: list[Any], cells: list[Any], decimals: dict[str, str | None]) -> Row:
    if len(cells) > len(header):
        raise ValueError("it has more cells than the header")
    names = [str(name or "").strip() or f"column {at + 1}" for at, name in enumerate(header)]
    row = Row(place, dict(zip_longest(names, cells)), decimals)
    if len(row.data) < len(names):
        raise row.fault(column_key(max(names, key=names.count)), "two columns have this name: rename one")
    return row


def workbook(path: Path, headers: set[str]) -> Rows:
    import openpyxl

    with open_bytes(path) as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        found = {sheet: at for sheet in sheets if (at := _header_at(sheet.values, headers)) is not None}
        if len(found) > 1:
            names = ", ".join(sheet.title for sheet in found)
            raise SophiaError(f"{path.name} has questions on each of the sheets {names}: put them on one")
        sheet = next(iter(found), sheets[0])
        yield from _table(path, (list(map(_shown, cells)) for cells in sheet.rows), found.get(sheet), {})


def _shown(cell: Any) -> Any:
    percent = isinstance(cell.value, int | float) and "%" in cell.number_format
    return f"{100 * cell.value:.15g}%" if percent else cell.value
