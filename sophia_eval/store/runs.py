"""A run is a setup and its arms. This is how one is stored, and the one rule by which two are paired."""

import math
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sophia_eval import grading
from sophia_eval.problems.benchmark import BENCHMARKS, Benchmark
from sophia_eval.problems.questions import Problem
from sophia_eval.reasoning.generation import Generation, Step
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.store import files
from sophia_eval.store.arms import StoredArm
from sophia_eval.store.formats import RUN
from sophia_eval.store.identity import ModelId
from sophia_eval.store.shards import Shard

SETTINGS = "run.json"
RESULTS = "results.json"
JOURNAL = "journal"
# A hit rate has its own prefixes and lengths, and is neither sampled nor marked.
ABOUT_ANSWERS = (
    "questions",
    "prompt",
    "max_tokens",
    "context",
    "stop",
    "cue",
    "sampling",
    "samples",
    "repeats",
    "grader",
    "metric",
    "marking",
)


@dataclass(frozen=True)
class Setup:
    """All that the arms of a run share, and that can change a result. The batch size and the device cannot."""

    model: ModelId
    dtype: str
    dataset: str
    questions: str  # the hash of the questions and their gold answers
    prompt: str  # the hash of a dataset's wording in the chat template, or of a task's prompts as they were rendered
    max_tokens: int
    quantize: str | None = None
    delimiters: Delimiters | None = None
    end_tokens: tuple[int, ...] | None = None  # format 1 has none of these three, nor the delimiters
    context: int | None = None
    longest_prompt: int = 0  # it shows whether the context is ever reached
    stop: tuple[str, ...] = ()
    cue: str = ""  # that prompts for a forced answer, if the user chose one
    sampling: dict[str, float] | None = None
    samples: int = 1  # responses to each question
    repeats: int = 1  # responses that an lm-eval task turns into one answer
    grader: int = 1  # its version
    metric: str = ""  # of the lm-eval task that marked it instead, with its filter
    marking: str = ""  # the hash of that task's filters, metrics and documents
    # These three describe the questions.
    name: str = ""  # that the user gave to a file of them
    shuffle: int | None = None  # the seed by which they were drawn, if they are not the first
    commonest_gold: float = -1  # the share of them that one constant answer gets right, where that is known

    @property
    def model_label(self) -> str:
        return f"{self.model.name} ({self.quantize})" if self.quantize else self.model.name

    def differences(self, other: "Setup", relaxed: Collection[str] = ()) -> str:
        """Each field that keeps the arms of two setups from being paired, with both values. Empty if they pair.

        A field that an earlier format did not record is not held against a run.
        """
        both = self, other
        reached = (max(each.longest_prompt for each in both) or math.inf) + max(each.max_tokens for each in both)
        ignored = {"model", "longest_prompt", "name", "shuffle", "commonest_gold", *relaxed}
        ignored |= {"end_tokens", "context", "delimiters"} if any(each.context is None for each in both) else set()
        ignored |= {"marking"} if not all(each.marking for each in both) else set()
        ignored |= {"grader"} if all(each.metric for each in both) else set()
        ignored |= {"context"} if all((each.context or 0) >= reached for each in both) else set()
        same = "weights" in relaxed or self.model.same(other.model)
        sides = [
            {name: value for name, value in asdict(each).items() if name not in ignored}
            | {"weights": same or each.model.fingerprint}
            for each in both
        ]
        return files.differences(*sides)


@dataclass(frozen=True)
class Answer:
    condition: str  # the name of its arm
    question_hash: str
    split: str
    index: int
    question: str
    gold: str
    correct: bool
    generation: Generation
    sample: int = 0
    key: str = ""  # names all that decided the response
    labels: dict[str, str] = field(default_factory=dict)  # of its question
    tokens_after_answer: int | None = None  # of a right one: those of its steps after the first that states the answer

    @staticmethod
    def marked(arm: str, problem: Problem, made: Generation, benchmark: Benchmark, sample: int = 0) -> "Answer":
        who = arm, problem.hash, problem.split, problem.index, problem.question, problem.gold
        found = Answer(*who, benchmark.grade(made, problem), made, sample, labels=dict(problem.labels))
        if not (found.correct and made.thinking and made.thinking_tokens):
            return found
        first = benchmark.first_right_step([made.text[step.start : step.end] for step in made.steps], problem)
        return replace(found, tokens_after_answer=sum(step.tokens for step in made.steps[first + 1 :]))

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
    doubts: bool | None = None  # it opens with a doubt. Formats 1 and 2 have none of these four
    tokens: int | None = None
    key: str = ""


@dataclass(frozen=True)
class Head:
    """What a run is of. An unfinished run has only this, and its journal."""

    setup: Setup
    arms: dict[str, StoredArm]  # by name
    shard: Shard | None

    def differences(self, other: "Head") -> str:
        """In the setup, and in those of its arms that the other lacks."""

        def change(name: str) -> str:
            if name not in other.arms:
                return f"its arm {name} is left out of this command"
            old, new = (side.arms[name] for side in (self, other))
            if old.version != new.version:
                return f"the code of {old.title} has changed"
            return files.differences(*({f"arm {name}": asdict(arm) | {"prefixes": ""}} for arm in (old, new)))

        kept = {arm.identity for arm in other.arms.values()}
        arms = dict.fromkeys(change(name) for name, arm in self.arms.items() if arm.identity not in kept)
        shards = ({"shard": str(each.shard)} for each in (self, other))
        return ", ".join(filter(None, [self.setup.differences(other.setup), *arms, files.differences(*shards)]))

    def save(self, folder: Path) -> None:
        RUN.save(folder / SETTINGS, asdict(Head(self.setup, self.arms, self.shard)), indent=1)

    @staticmethod
    def load(folder: Path | str) -> "Head":
        with files.parsing(path := Path(folder) / SETTINGS):
            return _HEAD.validate_python(RUN.load(path))


@dataclass(frozen=True)
class Run(Head):
    environment: dict[str, Any] = field(compare=False)  # versions, hardware and wall time
    answers: tuple[Answer, ...]
    replays: tuple[ReplayedStep, ...]

    def regraded(self) -> "Run":
        """With the verdicts of this release's grader."""
        if not (benchmark := BENCHMARKS.get(self.setup.dataset)):  # only its lm-eval task can mark it
            return self
        marked = (
            Answer.marked("", Problem("", "", 0, each.question, each.gold), each.generation, benchmark)
            for each in self.answers
        )
        answers = tuple(
            replace(old, correct=new.correct, tokens_after_answer=new.tokens_after_answer)
            for old, new in zip(self.answers, marked, strict=True)
        )
        return replace(self, setup=replace(self.setup, grader=grading.VERSION), answers=answers)

    def save(self, folder: Path) -> None:
        RUN.save(folder / RESULTS, asdict(self))
        super().save(folder)

    @staticmethod
    def load(folder: Path | str) -> "Run":
        with files.parsing(path := Path(folder) / RESULTS):
            return _RUN.validate_python(RUN.load(path, _as_step))


def together(environments: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Of responses that were made at several times or places. Wall times add up, and the rest is listed."""
    joined: dict[str, Any] = {}
    for name, value in (pair for each in environments for pair in each.items()):
        if name not in joined:
            joined[name] = value
        elif isinstance(value, dict):
            joined[name] = together([joined[name], value])
        elif isinstance(value, str):
            joined[name] = "; ".join(dict.fromkeys([*joined[name].split("; "), *value.split("; ")]))
        else:
            joined[name] += value
    return joined


def _as_step(stored: dict[str, Any]) -> object:
    """As dictionaries, a large run's steps would take five times the room of its text."""
    return Step(**stored) if stored.keys() == Step.__annotations__.keys() else stored


_RUN, _HEAD = TypeAdapter(Run), TypeAdapter(Head)
