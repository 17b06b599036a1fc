"""A bank, and its folder: `bank.json` and `vectors.safetensors`. Opening one runs no code."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import FiniteFloat, NonNegativeInt, TypeAdapter

from sophia_eval import storage
from sophia_eval.errors import SophiaError
from sophia_eval.records import ModelId
from sophia_eval.states import Array, Scale, States
from sophia_eval.steps import StepRules

MANIFEST = "bank.json"
ARRAYS = "vectors.safetensors"
_LARGEST_FILE = 2**30
_FITTED = ("feature.mean", "feature.std", "centroids", "probe.mean", "probe.std")


@dataclass(frozen=True)
class Prefix:
    """A held-out response up to the token at which a gate fires."""

    split: str
    index: NonNegativeInt
    question_hash: str
    step: NonNegativeInt  # the step that the last token opens
    state: int | None  # None under `finish`
    tokens: tuple[NonNegativeInt, ...]
    question: str | None = None  # only for questions that are in no public split

    @property
    def id(self) -> str:
        return f"{self.question_hash}:{self.step}"


@dataclass(frozen=True)
class Description:
    """Everything in a bank but its arrays."""

    target: ModelId
    embedder: ModelId
    dataset: str
    prompt: str  # the hash of the instruction in the target's chat template
    max_tokens: int  # the traces' budget
    rules: StepRules
    layers: tuple[NonNegativeInt, ...]
    probe: NonNegativeInt
    seed: int
    alpha: FiniteFloat
    finish_alpha: FiniteFloat
    threshold: FiniteFloat
    questions: dict[str, tuple[str, ...]]  # hashes, under fit, development and held_out
    prefixes: tuple[Prefix, ...]
    finish_prefixes: tuple[Prefix, ...]
    settings: dict[str, Any]  # what `build` was asked, with the hash of its traces
    summary: dict[str, Any]  # support, calibration and health, for people to read


_DESCRIPTION = TypeAdapter(Description)


@dataclass(frozen=True)
class Bank(Description):
    states: States
    probe_scale: Scale
    vectors: dict[str, Array]  # [layer, width] each: exit.I, goto.I.J, global, finish

    @property
    def width(self) -> int:
        return len(self.probe_scale.mean)

    @cached_property
    def hash(self) -> str:
        return self._files()[0]["hash"]

    def _files(self) -> tuple[dict[str, Any], bytes]:
        scale = self.states.scale
        fitted = (scale.mean, scale.std, self.states.centroids, self.probe_scale.mean, self.probe_scale.std)
        arrays = {**dict(zip(_FITTED, fitted, strict=True)), **self.vectors}
        data = safetensors.numpy.save({name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()})
        manifest = asdict(Description(**{part.name: getattr(self, part.name) for part in fields(Description)}))
        manifest = json.loads(json.dumps(manifest))
        return {**manifest, "hash": _hash(manifest, data)}, data

    def save(self, folder: Path) -> None:
        manifest, data = self._files()
        head = storage.json_bytes({"format": storage.FORMAT, **manifest})
        storage.write_files({folder / ARRAYS: data, folder / MANIFEST: head})

    @classmethod
    def load(cls, folder: Path | str) -> "Bank":
        folder = Path(folder)
        for path in (folder / MANIFEST, folder / ARRAYS):
            if path.resolve().parent != folder.resolve():
                raise SophiaError(f"{path} is a link out of its bank: replace it with the file itself")
            if path.exists() and not (path.is_file() and path.stat().st_size <= _LARGEST_FILE):
                raise SophiaError(f"{path} is not a plain file of at most 1 GiB: fetch the bank again")
        manifest = storage.read_manifest(folder / MANIFEST, "build")
        with storage.reading(folder):
            data = (folder / ARRAYS).read_bytes()
            stored = manifest.pop("hash")
            if stored != _hash(manifest, data):
                raise ValueError("its contents do not match its hash")
            arrays = safetensors.numpy.load(data)
            if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
                raise ValueError(f"{broken[0]} is not finite")
            mean, std, centroids, *probe = (arrays.pop(name) for name in _FITTED)
            description = vars(_DESCRIPTION.validate_python(manifest))
            bank = cls(
                **description, states=States(Scale(mean, std), centroids), probe_scale=Scale(*probe), vectors=arrays
            )
            if any(vector.shape != (len(bank.layers), bank.width) for vector in arrays.values()):
                raise ValueError("a vector does not match its layers")
            if not (centroids.shape[1:] == mean.shape == std.shape and (std > 0).all() and (probe[1] > 0).all()):
                raise ValueError("its states do not match their scale")
        vars(bank)["hash"] = stored
        return bank


def _hash(manifest: dict[str, Any], arrays: bytes) -> str:
    return storage.digest(manifest, hashlib.sha256(arrays).hexdigest())
