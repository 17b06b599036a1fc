"""One row of a file, whose columns are named plainly or by a JMESPath expression."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache, cached_property, lru_cache
from typing import Any

from sophia_eval.errors import SophiaError

LONGEST_ROW = 2**24  # characters
_INPUTS = ("doc", "request", "arguments", "config", "params", "events")  # these say nothing of a response


@lru_cache(maxsize=4096, typed=True)
def column_key(name: object) -> str:
    """Case, and a space or hyphen for an underscore, make no other column."""
    return "_".join(str(name).replace("-", " ").casefold().split())


@dataclass(frozen=True)
class Row:
    place: str  # for messages: the file and the row
    data: Mapping[str, Any]
    # A column's decimal mark where it is no dot, or None where a dot and a comma could each be it.
    decimals: Mapping[str, str | None] = field(default_factory=dict)

    @cached_property
    def cells(self) -> dict[str, Any]:
        """By `column_key`."""
        cells: dict[str, Any] = {}
        for name, value in self.data.items():
            if cells.setdefault(column_key(name), value) is not value:
                raise self.fault(column_key(name), "two columns have this name: rename one")
        return cells

    @cached_property
    def _with_plain_doc(self) -> dict[str, Any]:
        """lm-eval logs a dataset's own row under `doc`."""
        doc = self.cells.get("doc")
        return self.cells | ({"doc": Row(self.place, doc).cells} if isinstance(doc, dict) else {})

    def fault(self, column: str, problem: str) -> SophiaError:
        return SophiaError(f"{self.place}, column {column!r}: {problem}")

    def has(self, column: str) -> bool:
        """A path counts as there if the column that it starts from is."""
        return column_key(column) in self.cells or _compiled(column)[0] in self.cells

    def shallowest(self, names: Collection[str]) -> list[Any]:
        """The values under these names, in any spelling, at the least depth that has one."""
        wanted, level = {name.replace("_", "") for name in names}, [dict(self.data)]
        while level:
            pairs = [(column_key(name).replace("_", ""), value) for each in level for name, value in each.items()]
            if found := [value for name, value in pairs if name in wanted and value not in (None, "", [], {})]:
                return found
            inner = [value if isinstance(value, list) else [value] for name, value in pairs if name not in _INPUTS]
            level = [each for values in inner for each in values if isinstance(each, dict)]
        return []

    def value(self, column: str) -> Any:
        if (key := column_key(column)) in self.cells:
            return self.cells[key]
        root, path = _compiled(column)
        if path is None or (root and root not in self.cells):
            return None
        try:
            found = path.search(self._with_plain_doc)
            return path.search(dict(self.data)) if found is None else found
        except ValueError:  # a function was given what this row does not have
            return None

    def texts(self, column: str, speakers: Collection[str] = ()) -> list[str]:
        """A cell's text, or each text of a list. Of a conversation, it gives the turns of these speakers."""
        value = self.value(column)
        if is_conversation(value):
            value = [turn.get("content", turn.get("value")) for turn in value if speaker(turn) in speakers]
        return list(self._texts(column, value))

    def text(self, column: str, speakers: Collection[str] = ()) -> str:
        if len(found := list(dict.fromkeys(self.texts(column, speakers)))) > 1:
            raise self.fault(column, "holds a list, not one text or number: name one part of it, as in `name[-1]`")
        return "".join(found)

    def filled(self, columns: Iterable[str], speakers: Collection[str] = ()) -> list[str]:
        """A usual name, such as `output`, may hold a whole object, which another name reaches into."""
        return [
            column
            for column in columns
            if not isinstance(self.value(column), dict | None) and any(map(str.strip, self.texts(column, speakers)))
        ]

    def find(self, role: str, *tiers: Iterable[str], speakers: Collection[str] = ()) -> str | None:
        """The first filled column of the first tier that has one. Its rivals in that tier must hold the same."""
        for tier in tiers:
            if filled := self.filled(tier, speakers):
                if rivals := [each for each in filled if self.texts(each, speakers) != self.texts(filled[0], speakers)]:
                    raise self.fault(
                        filled[0], f"{rivals[0]!r} could also be the {role}: name one with --{role}-column"
                    )
                return filled[0]
        return None

    def missing(self, role: str, columns: Iterable[str]) -> SophiaError:
        columns = list(columns)
        if present := [column for column in columns if column_key(column) in self.cells]:
            return self.fault(present[0], f"the {role} is empty: fill it, or remove the row")
        return self.fault(columns[0], f"not among {', '.join(self.cells):.300}: name the {role} with --{role}-column")

    def _texts(self, column: str, value: Any) -> Iterable[str]:
        if isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value):
            value = "".join(self._part(column, part) for part in value)
        if isinstance(value, list):
            yield from (text for each in value for text in self._texts(column, each))
        elif isinstance(value, date | time | timedelta):
            raise self.fault(column, f"a spreadsheet has made it a date or time ({value}): type it as text")
        elif isinstance(value, dict | bool | bytes):
            raise self.fault(column, f"holds a {type(value).__name__}, not one text or number: name another column")
        elif value is not None and value == value:
            # Spreadsheets keep 15 digits, and what lies past them is rounding.
            text = f"{Decimal(f'{value:.15g}'):f}" if isinstance(value, float) else str(value)
            if len(text) > LONGEST_ROW:
                raise self.fault(column, f"is longer than the limit of {LONGEST_ROW} characters: remove the row")
            yield text.replace("\r\n", "\n").encode(errors="replace").decode()  # no tokenizer takes a lone surrogate

    def _part(self, column: str, part: dict[str, Any]) -> str:
        """Chat APIs give a message's content as typed parts."""
        if part["type"] in ("thinking", "reasoning") and isinstance(thought := part.get(part["type"]), str):
            return f"<think>{thought}</think>"
        if part["type"] == "redacted_thinking":
            return ""
        if isinstance(inner := part.get("content") or part.get("summary"), list):
            text = "".join(self._texts(column, inner))
            return f"<think>{text}</think>" if part["type"] == "reasoning" else text
        if not isinstance(part.get("text"), str):
            raise self.fault(column, f"has a part of the type {part['type']!r}, which is no text: remove the row")
        return part["text"]


def speaker(turn: dict[str, Any]) -> Any:
    return turn.get("role", turn.get("from"))


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and speaker(each) for each in value)


@cache
def _compiled(column: str) -> tuple[str, Any]:
    """The column that a path starts from, if that is plain to see, and the path. A mere name is no path."""
    import jmespath  # the engine must import without it

    root = column.replace("[", ".").partition(".")[0]
    try:
        return column_key(root) if root.isidentifier() else "", None if column.isidentifier() else jmespath.compile(
            column
        )
    except jmespath.exceptions.JMESPathError:
        return "", None
