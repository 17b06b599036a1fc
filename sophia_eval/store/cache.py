"""Work that is kept as it ends, under a key that names all that it depends on."""

import hashlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter

from sophia_eval.hashing import digest
from sophia_eval.reasoning.generation import Generation
from sophia_eval.reasoning.states import Array
from sophia_eval.store import files

_GENERATION = TypeAdapter(Generation)


class ArrayCache:
    """Arrays for each trace of a folder."""

    def __init__(self, traces: Path, kind: str, *depends_on: object) -> None:
        self._folder = traces / "cache" / f"{kind}-{digest(*depends_on)}"
        self._sound: set[int] = set()

    @classmethod
    def named(cls, traces: Path, name: str) -> "ArrayCache":
        """By its folder's name, whatever it depends on."""
        cache = cls(traces, "")
        cache._folder = cache._folder.with_name(name)
        return cache

    @classmethod
    def all_in(cls, traces: Path) -> dict[str, "ArrayCache"]:
        return {each.name: cls.named(traces, each.name) for each in traces.glob("cache/*")}

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:06}.safetensors"

    def __contains__(self, number: int) -> bool:
        return self._path(number).exists()

    def __getitem__(self, number: int) -> dict[str, Array]:
        with files.parsing(self._path(number)):
            arrays = safetensors.numpy.load_file(self._path(number))
            stored = arrays.pop("hash")
            if number not in self._sound and not np.array_equal(stored, _hash(number, arrays)):
                raise ValueError("its contents do not match its hash")
        self._sound.add(number)
        return arrays

    def array(self, number: int, name: str) -> Array:
        """Once a trace's file has been checked, only this part of it is read."""
        if number not in self._sound:
            return self[number][name]
        with safetensors.safe_open(self._path(number), "numpy") as file:
            return file.get_tensor(name)

    def __setitem__(self, number: int, arrays: dict[str, Array]) -> None:
        files.write_bytes(self._path(number), safetensors.numpy.save(arrays | {"hash": _hash(number, arrays)}))


def _hash(number: int, arrays: dict[str, Array]) -> Array:
    content = hashlib.sha256(digest(number, {name: array.shape for name, array in arrays.items()}).encode())
    for name in sorted(arrays):
        content.update(arrays[name].tobytes())
    return np.frombuffer(content.digest(), np.uint8)


class Journal:
    """Responses as they end, each under the key that names all that decided it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keys(self) -> list[str]:
        return [path.stem for path in self._folder.glob("*.json")]

    def get(self, key: str) -> Generation | None:
        path = self._folder / f"{key}.json"
        return files.read_hashed(path, _GENERATION) if path.exists() else None

    def __setitem__(self, key: str, generation: Generation) -> None:
        files.write_json(self._folder / f"{key}.json", files.hashed(asdict(generation)))
