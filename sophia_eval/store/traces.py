"""A folder of cached traces, one file each."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from sophia_eval import grading
from sophia_eval.hashing import digest
from sophia_eval.problems.benchmark import BENCHMARKS, Benchmark
from sophia_eval.problems.questions import Problem
from sophia_eval.reasoning.steps import StepRules, segment
from sophia_eval.reasoning.thinking import Delimiters, final_text
from sophia_eval.store import files
from sophia_eval.store.formats import TRACES
from sophia_eval.store.identity import ModelId
from sophia_eval.store.shards import Shard, require_whole

MANIFEST = "traces.json"
_SEAL = "complete.json"
_REPLACEMENT = "replacement"
_CONTENTS = ("traces", "cache")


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
    grader: int = 1  # the version that gave `correct`
    request: str = ""  # the hash of the prompt and the stop strings that it was generated with

    def problem(self, dataset: str) -> Problem:
        return Problem(dataset, self.split, self.index, self.question, self.gold or "")

    @property
    def hash(self) -> str:
        return digest(self.question, self.response)


@dataclass(frozen=True)
class Origin:
    """What made the traces. Imported ones have only `dataset`, `source`, `rules` and `delimiters`."""

    dataset: str
    source: str  # a split, or the hash of a file and of how it was read
    rules: StepRules  # those of the release that wrote them. They change no trace, and steps are cut by today's
    model: ModelId | None = None
    dtype: str | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    layers: tuple[int, ...] | None = None
    quantize: str | None = None
    delimiters: Delimiters | None = None
    stopping: tuple[int, ...] | None = None  # the context length, then the end-of-text tokens
    shard: Shard | None = None
    whole: str | None = None  # for a shard: the hash of all the questions
    public: bool = False  # its questions are known to be a published benchmark's

    def differences(self, new: "Origin") -> str:
        """What keeps traces of the new origin from joining these."""
        same_model = self.model and new.model and self.model.same(new.model)
        old = replace(self, model=new.model if same_model else self.model, delimiters=self.delimiters or new.delimiters)
        old = replace(old, stopping=self.stopping or new.stopping, rules=new.rules, public=new.public)
        return files.differences(asdict(old), asdict(new))

    def graded(self, trace: Trace, benchmark: Benchmark) -> Trace:
        answer = None if trace.truncated else final_text(trace.response, self.delimiters, trace.thinking)
        correct = answer is not None and benchmark.mark(answer, trace.problem(benchmark.name))
        return replace(trace, correct=correct, grader=grading.VERSION)

    def steps(self, trace: Trace) -> list[str]:
        spans = segment(trace.response, StepRules(), trace.thinking, self.delimiters)
        return [trace.response[start:end] for start, end in spans]


_TRACE, _ORIGIN = TypeAdapter(Trace), TypeAdapter(Origin)


class TraceSet:
    """A finished folder, checked against its hash. Traces are read from disk one at a time. A shard needs `part`."""

    def __init__(
        self, folder: Path | str, limit: int | None = None, part: bool = False, task: Benchmark | None = None
    ) -> None:
        self.folder = Path(folder)
        self.origin = _read_origin(self.folder)
        require_whole(self.folder, None if part else self.origin.shard)
        seal, _ = TRACES.read(self.folder / _SEAL)
        with files.parsing(self.folder):
            if seal["hash"] != _content_hash(self.folder, seal["count"]):
                raise ValueError("its traces do not match their hash")
            self._count: int = min(seal["count"], limit or seal["count"])
        self.hash = digest(seal["hash"], self._count)
        self.benchmark = task if task and task.name == self.origin.dataset else BENCHMARKS.get(self.origin.dataset)
        self._regraded: dict[int, bool | None] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Trace:
        """It is marked again if another grader marked it, or a task, whose filters and metric may have changed."""
        trace, benchmark = _read_trace(self.folder, number), self.benchmark
        if not benchmark or trace.gold is None or (trace.grader == grading.VERSION and not benchmark.metric):
            return trace
        if number not in self._regraded:
            self._regraded[number] = self.origin.graded(trace, benchmark).correct
        return replace(trace, correct=self._regraded[number], grader=grading.VERSION)

    def __iter__(self) -> Iterator[Trace]:
        return map(self.__getitem__, range(len(self)))


class TraceWriter:
    """Adds traces to a folder whose lock the caller holds.

    Traces that are to replace others gather in a folder within, and take their place only when they are whole.
    Of several processes only the first `starts` the folder, before the others join. `requests` are the hashes
    that its traces are to have, by their number.
    """

    def __init__(
        self, out: Path, origin: Origin, overwrite: bool = False, starts: bool = True, requests: Sequence[str] = ()
    ) -> None:
        def differences(folder: Path) -> str:
            stored = (
                (_read_trace(folder, at), each) for at, each in enumerate(requests) if _trace_path(folder, at).exists()
            )
            # Earlier releases did not note the request. For a dataset of ours, its origin says as much.
            known = origin.dataset in BENCHMARKS
            stale = next((trace for trace, each in stored if trace.request not in (each, "" if known else each)), None)
            asked = stale and f"question {stale.split}/{stale.index} now has another prompt or other stop strings"
            return _read_origin(folder).differences(origin) or asked or ""

        self._out = self.folder = out
        if not (out / MANIFEST).exists():
            files.require_empty(out)
        elif (changed := differences(out)) and (out / "traces").exists():
            if not overwrite:
                raise files.occupied(out, changed)
            self.folder = out / _REPLACEMENT
        elif (out / _SEAL).exists():
            TraceSet(out, part=True)  # edited traces must not get a new hash
        if starts and (not (self.folder / MANIFEST).exists() or differences(self.folder)):
            files.remove(*(self.folder / name for name in (_SEAL, *_CONTENTS)))
            TRACES.save(self.folder / MANIFEST, asdict(origin), indent=1)

    def get(self, number: int) -> Trace | None:
        return _read_trace(self.folder, number) if _trace_path(self.folder, number).exists() else None

    def __setitem__(self, number: int, trace: Trace) -> None:
        if _trace_path(self.folder, number).exists():
            files.remove(self.folder / _SEAL)
        # Imported traces can be read from their file again, and their hashes show any that a power cut has damaged.
        content = files.json_bytes(files.hashed(vars(trace)))
        files.write_files({_trace_path(self.folder, number): content}, durable=trace.tokens is not None)

    def seal(self, count: int) -> TraceSet:
        """Declare the first `count` traces whole."""
        seal = TRACES.head({"count": count, "hash": _content_hash(self.folder, count)})
        if self.folder != self._out:
            # In this order, a kill never leaves old work under the new manifest, nor new work under the old.
            files.remove(*(self._out / name for name in (_SEAL, *_CONTENTS)))
            for path in filter(Path.exists, (self.folder / name for name in (MANIFEST, *reversed(_CONTENTS)))):
                path.replace(self._out / path.name)
            files.remove(self.folder)
        files.write_json(self._out / _SEAL, seal)
        return TraceSet(self._out, part=True)


def _trace_path(folder: Path, number: int) -> Path:
    return folder / "traces" / f"{number:06}.json"


def _read_origin(folder: Path) -> Origin:
    with files.parsing(folder / MANIFEST):
        return _ORIGIN.validate_python(TRACES.load(folder / MANIFEST))


def _read_trace(folder: Path, number: int) -> Trace:
    with files.parsing(path := _trace_path(folder, number)):
        stored = json.loads(path.read_bytes())
        return _TRACE.validate_python(files.verified(stored) if "hash" in stored else stored)  # format 1 has none


def _content_hash(folder: Path, count: int) -> str:
    content = hashlib.sha256()
    for number in range(count):
        content.update(_trace_path(folder, number).read_bytes())
    return content.hexdigest()[:16]
