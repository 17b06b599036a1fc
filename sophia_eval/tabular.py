"""Streaming the rows of files that users bring: JSONL, JSON, CSV and Parquet."""

import csv
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sophia_eval.errors import SophiaError, first_line, require_choice

LARGEST_FILE = 2**38  # 256 GiB; 100,000 traces of 32,000 tokens take about 13
LONGEST_ROW = 2**24  # characters


@dataclass(frozen=True)
class Row:
    place: str  # for messages: the file and the row
    cells: dict[str, Any]  # by lower-case column name; a nested one is `doc.question`

    def fault(self, column: str, problem: str) -> SophiaError:
        return SophiaError(f"{self.place}, column {column!r}: {problem}")

    def find(
        self, role: str, names: tuple[str, ...], required: bool = True, agree: bool = True
    ) -> tuple[str, str] | None:
        """The name and text of the first of these columns that is filled. With `agree`, rivals must hold the same."""
        filled = [(name, text) for name in map(_key, names) if (text := self._text(name)).strip()]
        if agree and len({text for _, text in filled}) > 1:
            raise self.fault(filled[0][0], f"{filled[1][0]!r} could also be the {role}: name one with --{role}-column")
        if filled or not required:
            return next(iter(filled), None)
        if present := [name for name in map(_key, names) if name in self.cells]:
            raise self.fault(present[0], f"the {role} is empty: fill it, or remove the row")
        raise self.fault(names[0], f"not among {', '.join(self.cells):.300}: name the {role} with --{role}-column")

    def _text(self, name: str) -> str:
        value = self.cells.get(name)
        # lm-eval nests a response in lists, and logs it twice where it padded a short rank.
        while isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        if isinstance(value, list | dict | bool | bytes):
            raise self.fault(name, f"holds a {type(value).__name__}, not one text or number: name another column")
        if value is None or value != value:
            return ""
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        if len(text) > LONGEST_ROW:
            raise self.fault(name, f"is longer than the limit of {LONGEST_ROW} characters: remove the row")
        return text.replace("\r\n", "\n").encode(errors="replace").decode()  # no tokenizer takes a lone surrogate


def _key(name: object) -> str:
    return str(name).strip().casefold()


def read_rows(path: Path) -> Iterator[Row]:
    """Rows are numbered from 1, a header included. Blank ones are passed over."""
    require_choice("file type", path.suffix.lower(), _READERS)
    if not path.is_file():
        raise SophiaError(f"there is no file {path}: check the path")
    if path.stat().st_size > LARGEST_FILE:
        raise SophiaError(f"{path} is larger than the limit of 256 GiB: split it")
    number = 0
    try:
        for number, pairs in _READERS[path.suffix.lower()](path):
            row = Row(f"{path.name}, row {number}", {})
            for name, value in pairs:
                nested = value.items() if isinstance(value, dict) else ()
                for key, cell in [
                    (_key(name), value),
                    *((f"{_key(name)}.{_key(inner)}", cell) for inner, cell in nested),
                ]:
                    if key and row.cells.setdefault(key, cell) is not cell:
                        raise row.fault(key, "two columns have this name: rename one")
            if any(value is not None and str(value).strip() for value in row.cells.values()):
                yield row
    except UnicodeDecodeError as error:
        raise SophiaError(f"{path.name} is not UTF-8 text: save it as UTF-8") from error
    except SophiaError:
        raise
    except Exception as error:  # each library has its own kinds
        raise SophiaError(
            f"{path.name}, row {number + 1}: cannot read it ({first_line(error)}): mend the file"
        ) from error


_Rows = Iterator[tuple[int, list[tuple[Any, Any]]]]


def _pairs(value: object) -> list[tuple[Any, Any]]:
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object")
    return list(value.items())


def _json_lines(path: Path) -> _Rows:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise ValueError(f"longer than the limit of {LONGEST_ROW} characters")
            yield number, _pairs(json.loads(line)) if line.strip() else []


def _json_array(path: Path) -> _Rows:
    import ijson

    with path.open(encoding="utf-8-sig") as file:
        if file.read(4096).lstrip().startswith("{"):  # `datasets` and pandas write JSON lines under this suffix too
            yield from _json_lines(path)
            return
        file.seek(0)
        chunks = iter(lambda: file.read(2**16).encode(), b"")
        yield from enumerate(map(_pairs, ijson.items(ijson.from_iter(chunks), "item", use_float=True)), 1)


def _delimited(path: Path) -> _Rows:
    import pandas as pd

    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    header: list[str] = []
    options: dict[str, Any] = {"dtype": str, "na_filter": False, "encoding": "utf-8-sig", "engine": "python"}
    with path.open(encoding="utf-8-sig") as file:
        first = next((line for line in file if line.strip()), "")
    with pd.read_csv(path, sep=max(",;\t", key=first.count), header=None, chunksize=256, **options) as chunks:
        for chunk in chunks:
            for index, *cells in chunk.itertuples(name=None):
                if header:
                    yield index + 1, list(zip(header, cells, strict=True))
                elif any(cells):
                    header = cells


def _parquet(path: Path) -> _Rows:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        yield from enumerate((_pairs(row) for batch in file.iter_batches(256) for row in batch.to_pylist()), 1)


_READERS: dict[str, Callable[[Path], _Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_array,
    ".csv": _delimited,
    ".tsv": _delimited,
    ".parquet": _parquet,
}
