"""A run's scores without its text: all that tables and checks need, in files small and safe enough to commit."""

import csv
import io
import json
from collections.abc import Container, Sequence
from dataclasses import asdict, astuple, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sophia_eval import grading
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.store import files, runs
from sophia_eval.store.formats import RECORD
from sophia_eval.store.runs import Answer, Head, ReplayedStep, Run
from sophia_eval.store.shards import require_whole

MANIFEST = "record.json"


@dataclass(frozen=True)
class AnswerScore:
    condition: str
    question_hash: str
    split: str
    index: int
    correct: bool
    truncated: bool
    tokens: int
    steered_tokens: int
    steps: int
    repeats: int  # steps that repeat an earlier one
    boxed: bool | None = None  # its answer has a box. Format 1 does not say
    sample: int = 0
    # Formats 1 and 2 have none of these.
    thinking_tokens: int | None = None
    prompt_tokens: int | None = None
    embedded_tokens: int | None = None
    tokens_after_answer: int | None = None

    @property
    def result(self) -> tuple[object, ...]:
        return self.split, self.index, self.sample, self.correct, self.tokens

    @staticmethod
    def of(answer: Answer) -> "AnswerScore":
        made = answer.generation
        who = answer.condition, answer.question_hash, answer.split, answer.index
        counts = made.tokens, made.steered_tokens, len(made.steps), sum(step.repeat for step in made.steps)
        costs = made.thinking_tokens, made.prompt_tokens, made.embedded_tokens, answer.tokens_after_answer
        boxed = grading.is_boxed(made.answer or "")
        return AnswerScore(*who, answer.correct, made.truncated, *counts, boxed, answer.sample, *costs)


@dataclass(frozen=True)
class ReplayScore:
    condition: str
    question_hash: str
    step: int
    state: int | None
    hit: bool
    overran: bool
    reached: int | None = None
    doubts: bool | None = None
    tokens: int | None = None

    @property
    def result(self) -> tuple[object, ...]:
        return self.question_hash, self.step, self.hit, self.overran

    @staticmethod
    def of(replay: ReplayedStep) -> "ReplayScore":
        return ReplayScore(*(getattr(replay, column.name) for column in fields(ReplayScore)))


_TABLES = {"answers": AnswerScore, "replays": ReplayScore}
STORED = ("setup", "arms", "shard", "environment", *_TABLES)


@dataclass(frozen=True)
class Scores(Head):
    environment: dict[str, Any] = field(compare=False)
    answers: tuple[AnswerScore, ...]
    replays: tuple[ReplayScore, ...]
    texts: tuple[Answer, ...] = field(default=(), compare=False)  # at hand in a run, and never in a record
    hash: str = field(default="", compare=False)  # of a record, as it is stored

    @staticmethod
    def of(run: Run) -> "Scores":
        answers, replays = tuple(map(AnswerScore.of, run.answers)), tuple(map(ReplayScore.of, run.replays))
        return Scores(run.setup, run.arms, run.shard, run.environment, answers, replays, run.answers)

    def on(self, questions: Container[str]) -> "Scores":
        """With only the answers to these questions, by their hashes."""
        answers = tuple(each for each in self.answers if each.question_hash in questions)
        return replace(
            self, answers=answers, texts=tuple(each for each in self.texts if each.question_hash in questions)
        )

    @staticmethod
    def load(folder: Path | str, regrade: bool = False, part: bool = False) -> "Scores":
        """From a run's folder, or a record's. Only a run has the text to `regrade` by. A shard needs `part`."""
        folder = Path(folder)
        if (folder / MANIFEST).exists():
            scores = Scores._of_record(folder)
        else:
            run = Run.load(folder)
            scores = Scores.of(run.regraded() if regrade and run.setup.grader != grading.VERSION else run)
        require_whole(folder, None if part else scores.shard)
        return scores

    @staticmethod
    def _of_record(folder: Path) -> "Scores":
        head, version = RECORD.read(folder / MANIFEST)
        tables = {}
        for name in _TABLES:
            with files.parsing(path := folder / f"{name}.csv"), path.open(encoding="utf-8-sig", newline="") as file:
                tables[name] = list(filter(None, csv.reader(file)))
        with files.parsing(folder):
            if head["hash"] != (_hash(head, tables) if version > 1 else _hash_in_format_1(head, tables)):
                raise ValueError("its settings and rows do not match its hash")
            rows = {
                name: [{column: cell or None for column, cell in zip(columns, row, strict=True)} for row in table]
                for name, (columns, *table) in tables.items()
            }
            return SCORES.validate_python(RECORD.upgrade(head | rows, version))

    def save(self, folder: Path, overwrite: bool = False) -> None:
        """Write a record."""
        if (folder / runs.SETTINGS).exists() or (folder / runs.RESULTS).exists():
            raise SophiaError(f"{folder} holds a run: give the record a folder of its own")
        if not overwrite and not (folder / MANIFEST).exists():
            files.require_empty(folder)
        elif not overwrite and Scores.load(folder, part=True) != self:
            raise SophiaError(f"{folder} holds another record: choose another --out, or pass --overwrite")
        head = json.loads(
            json.dumps(asdict(Head(self.setup, self.arms, self.shard)) | {"environment": self.environment})
        )
        tables = {name: _cells(kind, getattr(self, name)) for name, kind in _TABLES.items()}
        manifest = files.json_bytes(RECORD.head(head | {"hash": _hash(head, tables)}), 1)
        files.write_files(
            {folder / f"{name}.csv": _csv(tables[name]) for name in tables} | {folder / MANIFEST: manifest}
        )


def _cells(kind: type, rows: Sequence[AnswerScore | ReplayScore]) -> list[list[str]]:
    def text(cell: object) -> str:
        return "" if cell is None else str(int(cell) if isinstance(cell, bool) else cell)

    return [[column.name for column in fields(kind)], *([text(cell) for cell in astuple(row)] for row in rows)]


def _csv(cells: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue().encode()


def _hash(head: dict[str, Any], tables: dict[str, list[list[str]]]) -> str:
    described = head["settings"] if "settings" in head else [head[name] for name in ("setup", "arms", "shard")]
    return digest(described, head["environment"], tables)


def _hash_in_format_1(head: dict[str, Any], tables: dict[str, list[list[str]]]) -> str:
    """It was taken over typed values, and not over the cells."""

    def value(column: str, cell: str) -> object:
        if column in ("correct", "truncated", "hit", "overran"):
            return bool(int(cell))
        return cell if column in ("condition", "question_hash", "split") else int(cell) if cell else None

    rows = [list(map(value, columns, row)) for columns, *table in tables.values() for row in table]
    return digest(head["settings"], head["environment"], rows)


SCORES = TypeAdapter(Scores)
