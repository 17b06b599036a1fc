"""Streaming the rows of files that users bring: JSONL, JSON, CSV, Excel and Parquet, compressed or not."""

import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.problems.files.json_rows import json_lines, json_rows, object_row
from sophia_eval.problems.files.opening import Rows, open_bytes
from sophia_eval.problems.files.row import Row, column_key
from sophia_eval.problems.files.spreadsheets import delimited, workbook

LARGEST_FILE = 2**38  # 256 GiB; 100,000 traces of 32,000 tokens take about 13
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")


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


def _parquet(path: Path, headers: set[str]) -> Rows:
    import pyarrow.parquet

    with open_bytes(path) as raw, pyarrow.parquet.ParquetFile(raw) as file:
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        yield from (object_row(path, number, row) for number, row in enumerate(rows, 1))


_READERS: dict[str, Callable[[Path, set[str]], Rows]] = {
    ".jsonl": json_lines,
    ".ndjson": json_lines,
    ".json": json_rows,
    ".csv": delimited,
    ".tsv": delimited,
    ".txt": delimited,
    ".xlsx": workbook,
    ".parquet": _parquet,
}
