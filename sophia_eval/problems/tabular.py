"""Streaming the rows of files that users bring: JSONL, JSON, CSV, Excel and Parquet, compressed or not."""

import csv
import io
import json
import logging
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any

from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.problems.row import LONGEST_ROW, Row, column_key, is_conversation

logger = logging.getLogger(__name__)

LARGEST_FILE = 2**38  # 256 GiB; 100,000 traces of 32,000 tokens take about 13
_HEAD = 2**22  # bytes from which a file's encoding, delimiter and decimal mark are told
_WHOLE = 2**27  # bytes up to which a JSON array is read at once
_TITLE_ROWS = 30
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
_SUMMARY = re.compile(r"\W*(?:(?:grand |sub)?totals?|sum|average|mean|count)\W*", re.IGNORECASE)

_Rows = Iterator[tuple[int, Row | None]]  # None: a row with nothing to read


def read_rows(path: Path, headers: Collection[str] = ()) -> Iterator[Row]:
    """Rows are numbered from 1, a header included. A table's header is its first row with one of these names."""
    if not path.is_file():
        raise SophiaError(f"there is no file {path}: check the path")
    if path.stat().st_size > LARGEST_FILE:
        raise SophiaError(f"{path} is larger than the limit of 256 GiB: split it")
    number = 0
    try:
        kind = _kind(path)
        for number, row in _READERS[kind](path, set(map(column_key, headers))):  # noqa: B007
            if row and any(value is not None and str(value).strip() for value in row.cells.values()):
                yield row
    except UnicodeDecodeError as error:
        raise SophiaError(f"{path.name} mixes text encodings: save it as UTF-8") from error
    except SophiaError:
        raise
    except Exception as error:  # each library has its own kinds
        raise SophiaError(
            f"{path.name}, row {number + 1}: cannot read it ({first_line(error)}): mend the file"
        ) from error


def _kind(path: Path) -> str:
    name = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            if len(names := archive.namelist()) != 1:
                raise SophiaError(f"{path.name} holds {len(names)} files: unpack it, and name one")
        name = Path(names[0])
    require_choice("file type", name.suffix.lower(), _READERS)
    return name.suffix.lower()


@contextmanager
def _bytes(path: Path) -> Iterator[IO[bytes]]:
    import fsspec

    # Given the open file, fsspec cannot take brackets in its name for a pattern.
    with (
        path.open("rb") as raw,
        fsspec.compression.compr[fsspec.utils.infer_compression(path.name)](raw, mode="rb") as file,
    ):
        yield file


@contextmanager
def _text(path: Path) -> Iterator[IO[str]]:
    from bs4 import UnicodeDammit

    with _bytes(path) as file:
        encoding = UnicodeDammit(
            file.read(_HEAD) + file.readline(LONGEST_ROW), user_encodings=["utf-8"]
        ).original_encoding
    with _bytes(path) as file, io.TextIOWrapper(file, _KEEPS_NO_MARK.get(encoding or "utf-8", encoding)) as text:
        yield text


_KEEPS_NO_MARK = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16"}


def _object(path: Path, number: int, value: object) -> tuple[int, Row]:
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object")
    return number, Row(f"{path.name}, row {number}", value)


def _is_array(path: Path) -> bool:
    with _text(path) as file:
        return file.read(4096).lstrip().startswith("[")


def _json_lines(path: Path, headers: set[str]) -> _Rows:
    if _is_array(path):
        yield from _json(path, headers)
        return
    with _text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise ValueError(f"longer than the limit of {LONGEST_ROW} characters")
            yield _object(path, number, json.loads(line)) if line.strip() else (number, None)


def _json(path: Path, headers: set[str]) -> _Rows:
    """An array, an object around one, or JSON lines, which `datasets` and pandas write under this suffix too."""
    with _text(path) as file:
        lines = list(islice(filter(str.strip, iter(partial(file.readline, LONGEST_ROW), "")), 2))
    if len(lines) == 2 and all(line.lstrip().startswith("{") for line in lines):
        yield from _json_lines(path, headers)
        return
    if _is_array(path) and path.stat().st_size > _WHOLE:
        rows = _streamed_array(path)
    else:
        with _text(path) as file:
            value = json.load(file)
        rows = iter(value if isinstance(value, list) else _unwrapped(value, headers))
    yield from (_object(path, number, row) for number, row in enumerate(rows, 1))


def _streamed_array(path: Path) -> Iterator[Any]:
    """It takes strict JSON only, and Python's own reader also takes the NaN that Python writes."""
    import ijson

    with _text(path) as file:
        yield from ijson.items(ijson.from_iter(iter(lambda: file.read(2**16).encode(), b"")), "item", use_float=True)


def _unwrapped(value: Any, headers: set[str]) -> list[Any]:
    """The rows of one object: a list in it, its values, or its columns as pandas writes them. Else it is one row."""
    if not isinstance(value, dict):
        return [value]

    def is_row(each: Any) -> bool:
        return isinstance(each, dict) and bool(headers & set(map(column_key, each)))

    lists = {name: rows for name, rows in value.items() if isinstance(rows, list) and rows and is_row(rows[0])}
    if len(lists) > 1:
        raise ValueError(f"it has rows under each of {', '.join(lists)}, and must have one list of them")
    if lists or all(map(is_row, value.values())):
        return next(iter(lists.values()), list(value.values()))
    if {"columns", "data"} <= value.keys():
        return [dict(zip(value["columns"], cells, strict=True)) for cells in value["data"]]
    if is_row(value) and all(isinstance(each, dict | list) and not is_conversation(each) for each in value.values()):
        columns = {name: each if isinstance(each, dict) else dict(enumerate(each)) for name, each in value.items()}
        return [{name: each.get(key) for name, each in columns.items()} for key in next(iter(columns.values()))]
    return [value]


def _delimited(path: Path, headers: set[str]) -> _Rows:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    with _text(path) as file:
        head = file.readlines(_HEAD)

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
    with _text(path) as file:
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


def _table(path: Path, rows: Iterable[Sequence[Any]], header_at: int | None, decimals: dict[str, str | None]) -> _Rows:
    header: Sequence[Any] = ()
    for number, cells in enumerate(rows, 1):
        place, filled = (
            f"{path.name}, row {number}",
            [at for at, cell in enumerate(cells) if str(cell or "").strip() or cell == 0],
        )
        row, words = None, [str(cells[at]) for at in filled if re.search(r"[^\W\d]{2}", str(cells[at]))]
        if not header:
            header = cells if filled and number > (header_at or 0) else ()
        elif [bool(_SUMMARY.fullmatch(word)) for word in words] == [True]:
            logger.warning("%s is left out: it sums up the others", place)
        elif filled and list(cells) not in (
            list(header),
            ["```"],
        ):  # joined files repeat it, and pasted ones are fenced
            if filled[-1] >= len(header):
                raise ValueError("it has more cells than the header")
            names = [str(name or "").strip() or f"column {at + 1}" for at, name in enumerate(header)]
            if len(set(names)) < len(names):
                raise Row(place, {}).fault(
                    column_key(max(names, key=names.count)), "two columns have this name: rename one"
                )
            row = Row(place, dict(zip(names, [*cells, *[None] * len(names)], strict=False)), decimals)
        yield number, row


def _workbook(path: Path, headers: set[str]) -> _Rows:
    import openpyxl

    with _bytes(path) as file:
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


def _parquet(path: Path, headers: set[str]) -> _Rows:
    import pyarrow.parquet

    with _bytes(path) as raw, pyarrow.parquet.ParquetFile(raw) as file:
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        yield from (_object(path, number, row) for number, row in enumerate(rows, 1))


_READERS: dict[str, Callable[[Path, set[str]], _Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".txt": _delimited,
    ".xlsx": _workbook,
    ".parquet": _parquet,
}
