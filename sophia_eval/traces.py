"""A folder of cached traces, one file each, with the arrays computed from them."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.numpy
from pydantic import TypeAdapter

from sophia_eval import storage
from sophia_eval.problems import question_hash
from sophia_eval.records import ModelId
from sophia_eval.states import Array
from sophia_eval.steps import StepRules

_MANIFEST = "traces.json"
_SEAL = "complete.json"


@dataclass(frozen=True)
class Trace:
    split: str
    index: int
    question: str
    gold: str | None
    response: str
    correct: bool | None  # None without a gold answer
    truncated: bool
    thinking: bool  # the response's reasoning ends at a closing delimiter
    tokens: list[int] | None = None  # as generated; None if imported

    @property
    def hash(self) -> str:
        return question_hash(self.question)


@dataclass(frozen=True)
class Origin:
    """What made the traces. Only `dataset`, `source` and `rules` apply to imported ones."""

    dataset: str
    source: str  # a split, or the hash of a file and of how it was read
    rules: StepRules
    model: ModelId | None = None
    dtype: str | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    layers: tuple[int, ...] | None = None


@dataclass(frozen=True)
class _Seal:
    count: int
    hash: str


_TRACE, _ORIGIN, _SEALED = TypeAdapter(Trace), TypeAdapter(Origin), TypeAdapter(_Seal)


class ArrayCache:
    """Arrays for each trace, under a key that names everything they depend on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:06}.safetensors"

    def __contains__(self, number: int) -> bool:
        return self._path(number).exists()

    def __getitem__(self, number: int) -> dict[str, Array]:
        with storage.reading(self._path(number)):
            return safetensors.numpy.load_file(self._path(number))

    def __setitem__(self, number: int, arrays: dict[str, Array]) -> None:
        storage.write_bytes(self._path(number), safetensors.numpy.save(arrays))


class TraceWriter:
    """Adds traces to a folder. The caller holds its lock."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def claim(self, origin: Origin, overwrite: bool) -> None:
        storage.claim(self.folder / _MANIFEST, asdict(origin), (_SEAL, "traces", "cache"), overwrite)

    def __contains__(self, number: int) -> bool:
        return _trace_path(self.folder, number).exists()

    def __setitem__(self, number: int, trace: Trace) -> None:
        storage.write_json(_trace_path(self.folder, number), asdict(trace))

    def seal(self, count: int) -> "TraceSet":
        """Declare the first `count` traces whole."""
        content = hashlib.sha256()
        for number in range(count):
            content.update(_trace_path(self.folder, number).read_bytes())
        storage.write_json(
            self.folder / _SEAL, {"format": storage.FORMAT, "count": count, "hash": content.hexdigest()[:16]}
        )
        return TraceSet(self.folder)


class TraceSet:
    """A finished folder. Traces are read from disk one at a time."""

    def __init__(self, folder: Path | str, limit: int | None = None) -> None:
        self.folder = Path(folder)
        with storage.reading(self.folder):
            self.origin = _ORIGIN.validate_python(storage.read_manifest(self.folder / _MANIFEST, "collect"))
            seal = _SEALED.validate_python(storage.read_manifest(self.folder / _SEAL, "collect"))
        self._count = min(seal.count, limit or seal.count)
        self.hash = storage.digest(seal.hash, self._count)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Trace:
        return storage.read_json(_trace_path(self.folder, number), _TRACE)

    def __iter__(self) -> Iterator[Trace]:
        return map(self.__getitem__, range(len(self)))


def array_cache(folder: Path, kind: str, *depends_on: object) -> ArrayCache:
    return ArrayCache(folder / "cache" / f"{kind}-{storage.digest(*depends_on)}")


def _trace_path(folder: Path, number: int) -> Path:
    return folder / "traces" / f"{number:06}.json"
