"""A stored run: its settings, and one record for each sample under each condition."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sophia_eval import storage
from sophia_eval.records import Generation, ModelId

SETTINGS = "run.json"
RESULTS = "results.json"
JOURNAL = "journal"


@dataclass(frozen=True)
class RunSettings:
    """All that decides a run's results. The batch size and the device do not."""

    model: ModelId
    dtype: str
    dataset: str
    questions: str  # the hash of the questions and their gold answers
    prompt: str
    max_tokens: int
    bank: str
    states: int
    recipe: str
    alpha: float
    layers: tuple[int, ...]
    seed: int
    target: int | None
    min_dwell: int
    conditions: tuple[str, ...]
    prefixes: str  # the hash of the replayed prefixes


@dataclass(frozen=True)
class Answer:
    condition: str
    question_hash: str
    split: str
    index: int
    question: str
    gold: str
    correct: bool
    generation: Generation


@dataclass(frozen=True)
class Replay:
    """The step decoded after a prefix."""

    condition: str
    question_hash: str
    step: int
    state: int | None  # that of the prefix
    hit: bool
    overran: bool
    text: str


@dataclass(frozen=True)
class Run:
    settings: RunSettings
    environment: dict[str, Any]  # versions and hardware
    answers: tuple[Answer, ...]
    replays: tuple[Replay, ...]

    def save(self, folder: Path) -> None:
        storage.write_json(folder / RESULTS, {"format": storage.FORMAT, **asdict(self)})

    @staticmethod
    def load(folder: Path | str) -> "Run":
        path = Path(folder) / RESULTS
        with storage.reading(path):
            return _RUN.validate_python(storage.read_manifest(path, "run"))


_RUN = TypeAdapter(Run)
