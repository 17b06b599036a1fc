"""A table as every format gets it, and how a measure is written in a cell."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from sophia_eval.report.measures import Measure
from sophia_eval.store.arms import StoredArm

MISSING = "–"


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    keys: int = 1  # how many of the first columns say what a row is
    groups: Sequence[str] = ()  # if given, a heading above each column. Neighbours with the same one share it
    links: Sequence[str] = ()  # if given, the entry that each row leads to

    @property
    def headings(self) -> list[str]:
        """For a format with one row of headings."""
        return (
            [f"{group} {name}".strip() for group, name in zip(self.groups, self.columns, strict=True)]
            if self.groups
            else self.columns
        )

    @property
    def spans(self) -> list[tuple[str, int]]:
        """Each group's heading, with its number of columns."""
        return [(group, len(list(columns))) for group, columns in groupby(self.groups)]

    def only(self, columns: Sequence[int]) -> "Table":
        def own(row: Sequence[str]) -> list[str]:
            return [row[at] for at in columns] if row else []

        keys = sum(at < self.keys for at in columns)
        return replace(
            self, columns=own(self.columns), rows=list(map(own, self.rows)), groups=own(self.groups), keys=keys
        )

    def in_parts(self, fits: Callable[["Table"], bool]) -> list["Table"]:
        """Split into tables that each fit, and each start with the key columns. A group stays whole if it can."""
        keys = list(range(self.keys))
        units: list[list[int]] = []
        for at in range(self.keys, len(self.columns)):
            same = units and self.groups and self.groups[at] and self.groups[at] == self.groups[at - 1]
            if same and fits(self.only([*keys, *units[-1], at])):
                units[-1].append(at)
            else:
                units.append([at])
        parts = [keys]
        for unit in units:
            parts[-1:] = (
                [parts[-1] + unit]
                if parts[-1] == keys or fits(self.only(parts[-1] + unit))
                else [parts[-1], keys + unit]
            )
        return list(map(self.only, parts))

    def without_constants(self) -> "Table":
        """What every row has in common moves to the title. A row keeps its last key."""
        same = [at for at in range(self.keys - 1) if len({row[at] for row in self.rows}) == 1]
        title = ", ".join([self.title, *(self.rows[0][at] for at in same)])
        return replace(self.only([at for at in range(len(self.columns)) if at not in same]), title=title)

    def without_empty_columns(self) -> "Table":
        return self.only(
            [at for at in range(len(self.columns)) if at < self.keys or any(row[at] != MISSING for row in self.rows)]
        )


def show(found: Measure | None, interval: bool = True, count: bool = True) -> str:
    """Tokens as a number and all else in percent; a difference carries its sign."""
    if found is None:
        return MISSING
    scale, digits = (1, 0) if found.name.startswith("tokens") else (100, 1)
    value, low, high = (number(part * scale, digits, found.paired) for part in (found.value, found.low, found.high))
    value += f" ({found.k}/{found.n})" if count and found.k is not None else ""
    return f"{value} [{low}, {high}]" if interval else value


def number(value: float, digits: int = 0, signed: bool = False) -> str:
    return f"{round(value, digits) + 0.0:{'+' * signed}.{digits}f}"


def listed(names: Iterable[str]) -> str:
    *others, last = list(names) or ["none"]
    return f"{', '.join(others)} and {last}" if others else last


def caveats(arms: Iterable[tuple[str, StoredArm]]) -> str:
    """What every table must say of these arms, each of which comes with the name of its dataset."""
    arms = list(arms)
    doubted = {f"{arm.title} on {dataset}": "; ".join(arm.cautions) for dataset, arm in arms if arm.cautions}
    sentences = [f" Some vectors of {who} may be noise: {why}." for who, why in doubted.items()]
    elsewhere = " † Decoded elsewhere, with a prompt, precision and budget that we do not know."
    return "".join(sentences) + elsewhere * any(arm.outside for _, arm in arms)
