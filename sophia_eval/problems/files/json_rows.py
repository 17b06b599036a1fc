"""Rows from JSON, in each of its usual layouts."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from sophia_eval.problems.files.opening import Rows, open_text
from sophia_eval.problems.files.row import LONGEST_ROW, Row, column_key, is_conversation

_WHOLE = 2**27  # bytes up to which an array is read at once


def object_row(path: Path, number: int, value: object) -> tuple[int, Row]:
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object")
    return number, Row(f"{path.name}, row {number}", value)


def _is_array(path: Path) -> bool:
    with open_text(path) as file:
        return file.read(4096).lstrip().startswith("[")


def json_lines(path: Path, headers: set[str]) -> Rows:
    if _is_array(path):
        yield from json_rows(path, headers)
        return
    with open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise ValueError(f"longer than the limit of {LONGEST_ROW} characters")
            yield object_row(path, number, json.loads(line)) if line.strip() else (number, None)


def json_rows(path: Path, headers: set[str]) -> Rows:
    """An array, an object around one, or JSON lines, which `datasets` and pandas write under this suffix too."""
    with open_text(path) as file:
        lines = list(islice(filter(str.strip, iter(partial(file.readline, LONGEST_ROW), "")), 2))
    if len(lines) == 2 and all(line.lstrip().startswith("{") for line in lines):
        yield from json_lines(path, headers)
        return
    if _is_array(path) and path.stat().st_size > _WHOLE:
        rows = _streamed_array(path)
    else:
        with open_text(path) as file:
            value = json.load(file)
        rows = iter(value if isinstance(value, list) else _unwrapped(value, headers))
    yield from (object_row(path, number, row) for number, row in enumerate(rows, 1))


def _streamed_array(path: Path) -> Iterator[Any]:
    """It takes strict JSON only, and Python's own reader also takes the NaN that Python writes."""
    import ijson

    with open_text(path) as file:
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
