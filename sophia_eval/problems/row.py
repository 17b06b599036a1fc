"""One row of a file, whose columns are named plainly or by a JMESPath expression."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jmespath

from sophia_eval.errors import SophiaError

LONGEST_ROW = 2**24  # characters


def column_key(name: object) -> str:
    """Case, and a space or hyphen for an underscore, make no other column."""
    return "_".join(str(name).replace("-", " ").casefold().split())


@dataclass(frozen=True)
class Row:
    place: str  # for messages: the file and the row
    data: Mapping[str, Any]
    decimal: str | None = "."  # the file's decimal mark, or None where a dot and a comma could each be it

    @cached_property
    def cells(self) -> dict[str, Any]:
        """By `column_key`."""
        cells: dict[str, Any] = {}
        for name, value in self.data.items():
            if cells.setdefault(column_key(name), value) is not value:
                raise self.fault(column_key(name), "two columns have this name: rename one")
        return cells

    def fault(self, column: str, problem: str) -> SophiaError:
        return SophiaError(f"{self.place}, column {column!r}: {problem}")

    def has(self, column: str) -> bool:
        return column_key(column) in self.cells

    def value(self, column: str) -> Any:
        if (key := column_key(column)) in self.cells:
            return self.cells[key]
        root, path = _compiled(column)
        if path is None or (root and root not in self.cells):
            return None
        try:
            found = path.search(self.cells)
            return path.search(dict(self.data)) if found is None else found
        except jmespath.exceptions.JMESPathError:  # a function was given what this row does not have
            return None

    def texts(self, column: str) -> list[str]:
        """A cell's text, or each text of a list. lm-eval logs a response twice where it padded a short rank."""
        found = list(self._texts(column, self.value(column)))
        return found[:1] if len(set(found)) == 1 else found

    def text(self, column: str) -> str:
        if len(found := self.texts(column)) > 1:
            raise self.fault(column, "holds a list, not one text or number: name another column")
        return "".join(found)

    def filled(self, columns: Iterable[str]) -> list[str]:
        return [column for column in columns if self.value(column) not in (None, "", []) and self._has_text(column)]

    def find(self, role: str, *tiers: Iterable[str]) -> str | None:
        """The first filled column of the first tier that has one. Its rivals in that tier must hold the same."""
        for tier in tiers:
            if filled := self.filled(tier):
                if rival := next((each for each in filled if self.texts(each) != self.texts(filled[0])), None):
                    raise self.fault(filled[0], f"{rival!r} could also be the {role}: name one with --{role}-column")
                return filled[0]
        return None

    def missing(self, role: str, columns: Iterable[str]) -> SophiaError:
        columns = list(columns)
        if present := [column for column in columns if self.has(column)]:
            return self.fault(present[0], f"the {role} is empty: fill it, or remove the row")
        return self.fault(columns[0], f"not among {', '.join(self.cells):.300}: name the {role} with --{role}-column")

    def _has_text(self, column: str) -> bool:
        """A usual name, such as `output`, may hold a whole object, which another name reaches into."""
        return not isinstance(self.value(column), dict) and any(text.strip() for text in self.texts(column))

    def _texts(self, column: str, value: Any) -> Iterable[str]:
        if isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value):
            value = "".join(self._part(column, part) for part in value)
        if isinstance(value, list):
            yield from (text for each in value for text in self._texts(column, each))
        elif isinstance(value, dict | bool | bytes):
            raise self.fault(column, f"holds a {type(value).__name__}, not one text or number: name another column")
        elif value is not None and value == value:
            text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
            if len(text) > LONGEST_ROW:
                raise self.fault(column, f"is longer than the limit of {LONGEST_ROW} characters: remove the row")
            yield text.replace("\r\n", "\n").encode(errors="replace").decode()  # no tokenizer takes a lone surrogate

    def _part(self, column: str, part: dict[str, Any]) -> str:
        """Chat APIs give a message's content as typed parts."""
        if part["type"] in ("thinking", "reasoning") and isinstance(thought := part.get(part["type"]), str):
            return f"<think>{thought}</think>"
        if not isinstance(part.get("text"), str):
            raise self.fault(column, f"has a part of the type {part['type']!r}, which is no text: remove the row")
        return part["text"]


@cache
def _compiled(column: str) -> tuple[str, Any]:
    """The column that a path starts from, if that is plain to see, and the path. A mere name is no path."""
    root = column.replace("[", ".").partition(".")[0]
    try:
        return column_key(root) if root.isidentifier() else "", None if column.isidentifier() else jmespath.compile(
            column
        )
    except jmespath.exceptions.JMESPathError:
        return "", None
