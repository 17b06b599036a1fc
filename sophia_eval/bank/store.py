"""A bank, and its folder: `bank.json` and `vectors.safetensors`. Opening one runs no code."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import safetensors.numpy
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    TypeAdapter,
    model_validator,
)
from pydantic.dataclasses import dataclass

from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.method import Reading
from sophia_eval.problems.identity import KeySet, loose_key, stem_key
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.reasoning.transcript import Piece
from sophia_eval.store import files
from sophia_eval.store.formats import BANK
from sophia_eval.store.identity import ModelId

MANIFEST = "bank.json"
ARRAYS = "vectors.safetensors"
FOLDS = 3  # among the questions for fitting, so that each is as large as the held-out fifth
_LARGEST_FILE = 2**30
_ARRAY_FIELDS = ("vectors", "arrays")
_WITH_ARRAYS = ConfigDict(arbitrary_types_allowed=True)


def _finite(array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError("it is not finite")
    return np.ascontiguousarray(array, np.float32)


_Arrays = dict[str, Annotated[np.ndarray, AfterValidator(_finite)]]


@dataclass(frozen=True)
class Prefix:
    """A held-out response up to the token at which a gate fires."""

    split: str
    index: NonNegativeInt
    question_hash: str  # the bank's key for the question
    step: NonNegativeInt  # the step that the last token opens
    state: int | None  # None for a recipe without states
    tokens: tuple[NonNegativeInt, ...]
    question: str | None = None  # only for questions that are in no public split
    readings: tuple[Reading, ...] = ()  # of its pieces, where they are all that its recipe needs of them

    @property
    def id(self) -> str:
        return f"{self.question_hash}:{self.step}"


@dataclass(frozen=True)
class HeldOut:
    """A response that gives hit-rate prefixes, up to its last marker. Any gate can be replayed over it."""

    number: NonNegativeInt  # among the bank's traces
    trace: str  # that trace's hash
    split: str
    index: NonNegativeInt
    key: str
    pieces: tuple[Piece, ...]
    # A user's own questions and responses leave these two empty, unless the user asks to share them.
    tokens: tuple[NonNegativeInt, ...] = ()
    question: str | None = None


@dataclass(frozen=True, eq=False, config=_WITH_ARRAYS)
class Fitted:
    """All that a bank stores for one recipe.

    Args:
        alpha: The default strength, or None where calibration found no safe one.
        vectors: Directions, each [layer, width] over the bank's layers. `export` can write them.
        arrays: Any other arrays, such as centroids. Names must be unique in a bank.
        settings: JSON values that the recipe reads, such as a threshold.
        summary: JSON values for people to read.

    Example:
        >>> Fitted(0.025, {"calm": np.ones((2, 8))}, settings={"patience": 3}).settings["patience"]
        3
    """

    alpha: FiniteFloat | None = None
    vectors: _Arrays = field(default_factory=dict)
    arrays: _Arrays = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    # `build` adds the rest.
    source: str | None = None  # the version of the code of a user's recipe
    folds: tuple[_Arrays, ...] = ()  # its vectors again, each time without one fold of the questions for fitting
    readings: tuple[tuple[Reading, ...], ...] = ()  # by piece, for each response in `held_out` that it may score
    remembers: bool = True  # `read` carries something from one step to the next
    prefixes: tuple[Prefix, ...] | None = None  # format 1 kept these, chosen by one gate, and no whole responses


@dataclass(frozen=True, eq=False, config=_WITH_ARRAYS)
class Bank:
    """What recipes have fitted for one model, dataset and prompt. `sophia-eval build` makes one.

    Args:
        target: The model that it steers.
        dataset: The benchmark of its traces.
        prompt: The hash of that benchmark's instruction in the model's chat template.
        layers: The layers that its vectors cover.
        recipes: What each recipe has fitted, by the recipe's name.
        questions: The keys of the questions that it has seen, under `fit`, `development` and `held_out`.

    Example:
        >>> bank = Bank.load(files.package_data("bank") / "SmolLM2-135M-Instruct" / "starter")
        >>> sorted(bank.recipes), bank.vectors["finish"].shape
        (['advance', 'finish', 'paper'], (15, 576))
    """

    target: ModelId
    dataset: str
    prompt: str
    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    recipes: dict[str, Fitted]
    embedder: ModelId | None = None
    max_tokens: int = 0  # the traces' budget
    rules: StepRules = field(default_factory=StepRules)
    delimiters: Delimiters | None = None
    seed: int = 42
    questions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    question_keys: Literal["loose", "stem"] = "loose"
    held_out: tuple[HeldOut, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # what `build` was asked, with the hash of its traces
    unsupported: dict[str, str] = field(default_factory=dict)  # why a recipe could not be fitted
    windowed: int = 0  # passes over a trace that outran a model's context

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [name for name, _ in self._arrays()]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"two recipes store an array named {min(twice)}")
        folds = [fold for fitted in self.recipes.values() for fold in fitted.folds]
        shapes = {vector.shape for vectors in (self.vectors, *folds) for vector in vectors.values()}
        if len(shapes) > 1 or any(shape[:-1] != (len(self.layers),) for shape in shapes):
            raise ValueError("a vector does not match its layers")
        sizes = [len(each.pieces) for each in self.held_out]
        for readings in filter(None, (fitted.readings for fitted in self.recipes.values())):
            if any(len(own) not in (0, size) for own, size in zip(readings, sizes, strict=True)):
                raise ValueError("its readings do not match its held-out responses")
        return self

    @cached_property
    def vectors(self) -> dict[str, np.ndarray]:
        """Every recipe's directions, by name."""
        return {name: vector for fitted in self.recipes.values() for name, vector in fitted.vectors.items()}

    @property
    def portable(self) -> bool:
        """It was read from a control vector, and belongs to no weights, dataset or prompt."""
        return not self.target.fingerprint

    def key(self, question: str) -> str:
        return loose_key(question) if self.question_keys == "loose" else stem_key(question)

    def has_seen(self, question: str) -> bool:
        return self.key(question) in self._seen

    def blind_to(self, key: str) -> "Bank":
        """With vectors that have not seen this question. A recipe that has no such vectors is left out."""
        fitted_on = self.questions.get("fit", ())
        return self._folds[fitted_on.index(key) % FOLDS] if key in fitted_on else self

    @cached_property
    def _folds(self) -> list["Bank"]:
        def without(fold: int) -> Bank:
            cross_fitted = {name: fitted for name, fitted in self.recipes.items() if fitted.folds}
            recipes = {name: replace(each, vectors=each.folds[fold], folds=()) for name, each in cross_fitted.items()}
            bank = replace(self, recipes=recipes)
            vars(bank)["hash"] = self.hash  # tables name the bank as it is stored
            return bank

        return list(map(without, range(FOLDS)))

    @cached_property
    def _seen(self) -> KeySet:
        return KeySet({key for role in self.questions.values() for key in role})

    @cached_property
    def hash(self) -> str:
        """Of its two files, as they are stored."""
        return _hash(*self._contents())

    def part_hash(self, recipe: str) -> str:
        """Of all that this recipe reads in it, so that adding another recipe changes none of its results."""
        fitted = self.recipes[recipe]
        content = hashlib.sha256(safetensors.numpy.save(fitted.vectors | fitted.arrays)).hexdigest()
        return digest(content, fitted.settings, self.layers, self.dataset, asdict(self.rules))

    def _arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        for fitted in self.recipes.values():
            yield from (*fitted.vectors.items(), *fitted.arrays.items())
            yield from (
                (f"{name}/{at}", vector) for at, fold in enumerate(fitted.folds) for name, vector in fold.items()
            )

    def _contents(self) -> tuple[dict[str, Any], bytes]:
        manifest = _BANK.dump_python(self)
        for fitted in manifest["recipes"].values():
            fitted |= {kind: list(fitted[kind]) for kind in _ARRAY_FIELDS}
            fitted["folds"] = list(map(list, fitted["folds"]))
        return json.loads(json.dumps(manifest)), safetensors.numpy.save(dict(self._arrays()))

    def save(self, folder: Path) -> None:
        manifest, data = self._contents()
        head = files.json_bytes(BANK.head(manifest | {"hash": _hash(manifest, data)}))
        files.write_files({folder / ARRAYS: data, folder / MANIFEST: head})

    @classmethod
    def load(cls, folder: Path | str) -> "Bank":
        folder = Path(folder)
        for path in (folder / MANIFEST, folder / ARRAYS):
            if path.resolve().parent != folder.resolve():
                raise SophiaError(f"{path} is a link out of its bank: replace it with the file itself")
            if path.exists() and not (path.is_file() and path.stat().st_size <= _LARGEST_FILE):
                raise SophiaError(f"{path} is not a plain file of at most 1 GiB: fetch the bank again")
        manifest, version = BANK.read(folder / MANIFEST)
        with files.parsing(folder):
            data = (folder / ARRAYS).read_bytes()
            stored = manifest.pop("hash")
            if stored != _hash(manifest, data):
                raise ValueError("its contents do not match its hash")
            arrays = safetensors.numpy.load(data)
            manifest = BANK.upgrade(manifest | {"arrays": sorted(arrays)}, version)
            for fitted in manifest["recipes"].values():
                fitted |= {kind: {name: arrays[name] for name in fitted[kind]} for kind in _ARRAY_FIELDS}
                folds = enumerate(fitted.get("folds", ()))
                fitted["folds"] = [{name: arrays[f"{name}/{at}"] for name in fold} for at, fold in folds]
            bank = _BANK.validate_python(manifest)
        vars(bank)["hash"] = stored
        return bank


_BANK = TypeAdapter(Bank)


def _hash(manifest: dict[str, Any], arrays: bytes) -> str:
    return digest(manifest, hashlib.sha256(arrays).hexdigest())
