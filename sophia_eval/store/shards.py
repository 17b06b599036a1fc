"""A part of a run or of a set of traces: every Nth question, from the Ith."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

from sophia_eval.errors import SophiaError
from sophia_eval.store import files

T = TypeVar("T")


@dataclass(frozen=True, order=True)
class Shard:
    number: int  # from 1
    count: int

    def __post_init__(self) -> None:
        if not 1 <= self.number <= self.count:
            raise SophiaError(f"there is no shard {self}: they are numbered from 1, as in 1/8 to 8/8")

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def of(self, items: Sequence[T]) -> list[T]:
        return list(items[self.number - 1 :: self.count])


def interleave(parts: Sequence[Sequence[T]]) -> list[T]:
    """One from each in turn. For the shards in their order, that gives the whole back."""
    return [item for turn in zip_longest(*parts) for item in turn if item is not None]


def require_whole(folder: Path, shard: Shard | None) -> None:
    if shard:
        raise SophiaError(f"{folder} is only shard {shard}: join them all with `sophia-eval merge PART... --out WHOLE`")


def in_order(parts: Mapping[Path, tuple[Shard | None, Mapping[str, Any]]]) -> list[Path]:
    """From each folder's shard and other settings. Refuses a part that is missing, twice there, or of other work."""
    (first, (one, settings)), found = next(iter(parts.items())), dict[int, Path]()
    for folder, (shard, own) in parts.items():
        if shard is None or one is None:
            raise SophiaError(f"{folder} is no shard: name only folders that were made with --shard")
        if changed := files.differences({"shards": one.count, **settings}, {"shards": shard.count, **own}):
            raise SophiaError(f"{folder} is a part of other work than {first} ({changed}): leave it out")
        if found.setdefault(shard.number, folder) != folder:
            raise SophiaError(f"{found[shard.number]} and {folder} are both shard {shard}: leave one out")
    assert one
    if missing := [f"{number}/{one.count}" for number in range(1, one.count + 1) if number not in found]:
        raise SophiaError(f"shard {', '.join(missing)} is missing: finish it, and name its folder too")
    return [found[number] for number in sorted(found)]
