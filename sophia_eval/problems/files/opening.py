"""A user's file as bytes or as text, whatever its compression and encoding."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from sophia_eval.problems.files.row import LONGEST_ROW, Row

HEAD = 2**22  # bytes from which a file's encoding, delimiter and decimal marks are told
_DROPPING_THE_MARK = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16"}

Rows = Iterator[tuple[int, Row | None]]  # what a reader gives. None is a row with nothing to read


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    import fsspec

    # Given the open file, fsspec cannot take brackets in its name for a pattern.
    with (
        path.open("rb") as raw,
        fsspec.compression.compr[fsspec.utils.infer_compression(path.name)](raw, mode="rb") as file,
    ):
        yield file


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    from bs4 import UnicodeDammit

    with open_bytes(path) as file:
        encoding = UnicodeDammit(
            file.read(HEAD) + file.readline(LONGEST_ROW), user_encodings=["utf-8"]
        ).original_encoding
    with (
        open_bytes(path) as file,
        io.TextIOWrapper(file, _DROPPING_THE_MARK.get(encoding or "utf-8", encoding)) as text,
    ):
        yield text
