"""`merge`: the shards of a run, of a record or of a set of traces, as the whole that one process would have made."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from sophia_eval.errors import SophiaError
from sophia_eval.store import files, records, runs, shards, traces
from sophia_eval.store.cache import ArrayCache
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet, TraceWriter

Stored = TypeVar("Stored", Run, Scores)


def merge(folders: Sequence[Path], out: Path, overwrite: bool = False) -> str:
    """Returns what it made. The parts stay as they are."""
    if out.resolve() in (folder.resolve() for folder in folders):
        raise SophiaError(f"{out} is one of the parts: choose another --out")
    if (folders[0] / traces.MANIFEST).exists():
        return f"{len(_merge_traces(folders, out, overwrite))} traces"
    if (folders[0] / records.MANIFEST).exists():
        whole = joined_runs({folder: Scores.load(folder, part=True) for folder in folders})
        whole.save(out, overwrite)
        return f"a record of {len(whole.answers)} answers and {len(whole.replays)} replays"
    made = joined_runs({folder: Run.load(folder) for folder in folders})
    with files.locked(out):
        if not (out / runs.SETTINGS).exists():
            files.require_empty(out)
        elif not overwrite and Run.load(out) != made:
            raise SophiaError(f"{out} holds another run: choose another --out, or pass --overwrite")
        made.save(out)
    return f"a run of {len(made.answers)} answers and {len(made.replays)} replays"


def joined_runs(parts: Mapping[Path, Stored]) -> Stored:
    described = {
        folder: (each.shard, asdict(each.setup) | {name: asdict(arm) for name, arm in each.arms.items()})
        for folder, each in parts.items()
    }
    ordered = [parts[folder] for folder in shards.in_order(described)]
    return replace(
        ordered[0],
        shard=None,
        environment=runs.together(each.environment for each in ordered),
        answers=_joined_rows([each.answers for each in ordered], list(ordered[0].arms)),
        replays=_joined_rows([each.replays for each in ordered], list(ordered[0].arms)),
    )


def _joined_rows(parts: Sequence[Sequence[Any]], arms: Sequence[str]) -> Any:
    """Arm by arm, and within each the shards' questions in turn. The samples of a question stay together."""

    def questions(part: Sequence[Any], arm: str) -> list[list[Any]]:
        own = (row for row in part if row.condition == arm)
        return [list(rows) for _, rows in groupby(own, lambda row: getattr(row, "index", id(row)))]

    return tuple(
        row for arm in arms for rows in shards.interleave([questions(part, arm) for part in parts]) for row in rows
    )


def _merge_traces(folders: Sequence[Path], out: Path, overwrite: bool) -> TraceSet:
    parts = {folder: TraceSet(folder, part=True) for folder in folders}
    described = {folder: (each.origin.shard, asdict(each.origin) | {"shard": None}) for folder, each in parts.items()}
    ordered = [parts[folder] for folder in shards.in_order(described)]
    places = shards.interleave([[(part, number) for number in range(len(part))] for part in ordered])
    with files.locked(out):
        writer = TraceWriter(out, replace(ordered[0].origin, shard=None, whole=None), overwrite)
        for number, (part, own) in enumerate(places):
            if (present := writer.get(number)) and present != part[own] and not overwrite:
                raise SophiaError(f"{out} holds other traces: choose another --out, or pass --overwrite")
            if present not in (None, part[own]):
                files.remove(*writer.folder.glob(f"cache/*/{number:06}.*"))
            for name, cache in ArrayCache.all_in(part.folder).items():
                if own in cache:
                    ArrayCache.named(writer.folder, name)[number] = cache[own]
            writer[number] = part[own]
        return writer.seal(len(places))
