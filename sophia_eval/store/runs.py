"""A stored run: its settings, and the response to each sample under each arm."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sophia_eval import grading
from sophia_eval.problems.benchmark import BENCHMARKS, find_benchmark
from sophia_eval.reasoning.generation import Generation, Step
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.store import files
from sophia_eval.store.formats import RUN
from sophia_eval.store.identity import ModelId
from sophia_eval.store.shards import Shard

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
    alpha: float | None
    layers: tuple[int, ...]
    seed: int
    target: int | None
    min_dwell: int
    conditions: tuple[str, ...]  # the names of its arms
    prefixes: str  # the hash of the replayed prefixes
    quantize: str | None = None
    grader: int = 1  # its version
    recipe_source: str = ""  # the hash of the code of its recipes
    checkpoint: str = ""  # the fingerprint of the weights that ran. `model` is the bank's name for them
    delimiters: Delimiters | None = None
    stopping: tuple[int, ...] = ()  # the context length, then the end-of-text tokens
    arms: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's settings, by its name
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)  # a sweep's further steps: what each changes here
    samples: int = 1  # responses to each question
    sampling: dict[str, float] | None = None
    stop: tuple[str, ...] = ()
    metric: str = ""  # of the lm-eval task that marked it, with its filter
    marking: str = ""  # the hash of that task's filters and metrics
    transferred_from: str | None = None  # the bank's dataset, if the run has another, or another prompt
    shard: Shard | None = None

    @property
    def model_label(self) -> str:
        return f"{self.model.name} ({self.quantize})" if self.quantize else self.model.name


def arm_name(condition: str, variant: str) -> str:
    return f"{condition}@{variant}" if variant else condition


def variant_label(own: Mapping[str, Any], first: Mapping[str, Any]) -> str:
    """What a step of a sweep changes from the first."""
    changed = {name: value for name, value in own.items() if value != first[name]}
    return ",".join(value if name == "recipe" else f"{name}={value}" for name, value in changed.items())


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
    sample: int = 0

    @property
    def verdict(self) -> str:
        return "cut off" if self.generation.truncated else "correct" if self.correct else "wrong"


@dataclass(frozen=True)
class ReplayedStep:
    """The step decoded after a prefix."""

    condition: str
    question_hash: str
    step: int
    state: int | None  # that of the prefix
    hit: bool
    overran: bool
    text: str
    reached: int | None = None  # the step's state. None if it overran, or if the reasoning ended in its place
    doubts: bool | None = None  # it opens with a doubt. Formats 1 and 2 have none of these three
    tokens: int | None = None


@dataclass(frozen=True)
class Run:
    settings: RunSettings
    environment: dict[str, Any]  # versions and hardware
    answers: tuple[Answer, ...]
    replays: tuple[ReplayedStep, ...]

    def regraded(self) -> "Run":
        """With the verdicts of this release's grader."""
        if self.settings.dataset not in BENCHMARKS:  # only its lm-eval task can mark it
            return self
        grade = find_benchmark(self.settings.dataset).grade
        answers = tuple(replace(each, correct=grade(each.generation, each.gold)) for each in self.answers)
        return replace(self, settings=replace(self.settings, grader=grading.VERSION), answers=answers)

    def save(self, folder: Path) -> None:
        started = RUN.encode({"settings": asdict(self.settings)}, indent=1)
        files.write_files({folder / RESULTS: RUN.encode(asdict(self)), folder / SETTINGS: started})

    @staticmethod
    def load(folder: Path | str) -> "Run":
        with files.parsing(path := Path(folder) / RESULTS):
            return _RUN.validate_python(RUN.load(path, _as_step))


def _as_step(stored: dict[str, Any]) -> object:
    """As dictionaries, a large run's steps would take five times the room of its text."""
    return Step(**stored) if stored.keys() == Step.__annotations__.keys() else stored


def started_with(folder: Path) -> RunSettings:
    """The settings of a run that has not finished."""
    with files.parsing(folder / SETTINGS):
        return _SETTINGS.validate_python(RUN.load(folder / SETTINGS)["settings"])


def start(folder: Path, settings: RunSettings) -> None:
    RUN.save(folder / SETTINGS, {"settings": asdict(settings)}, indent=1)


_RUN, _SETTINGS = TypeAdapter(Run), TypeAdapter(RunSettings)
