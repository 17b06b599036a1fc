"""The per-trace arrays that a bank is fitted on. Each is computed once, and cached beside its trace."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from sophia_eval.bank.presets import recorded_layers
from sophia_eval.engine.backend import POOLED_TOGETHER, Document
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.model import Model
from sophia_eval.engine.progress import Progress
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.problems.benchmark import BENCHMARKS, Benchmark
from sophia_eval.problems.questions import Problem
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.steps import PARAGRAPH_BREAK, StepRules
from sophia_eval.reasoning.transcript import Piece, Transcript
from sophia_eval.steering.request import Pooled, Request
from sophia_eval.store.cache import ArrayCache
from sophia_eval.store.traces import TraceSet

_RESIDUALS = ("firsts", "lasts", "means")
_Arrays = dict[str, Array]
_Prepared = tuple[Document, Callable[[Pooled], _Arrays]]


@dataclass(frozen=True)
class Corpus:
    """Traces together with their benchmark and the target's tokenizer, which give each one's prompt and tokens."""

    traces: TraceSet
    benchmark: Benchmark
    tokenizer: Tokenizer

    @cached_property
    def _requests(self) -> list[Request]:
        problems = [trace.problem(self.benchmark.name) for trace in self.traces]
        requests = trace_requests(self.benchmark, problems, self.tokenizer, 0)
        if self.benchmark.name not in BENCHMARKS and self.traces.origin.model:
            pairs = zip(self.traces, map(request_hash, requests), strict=True)
            worded = self.traces.origin.prompt == self.tokenizer.prompt_hash(self.benchmark)
            if not worded or any(trace.request not in ("", asked) for trace, asked in pairs):
                raise SophiaError("these traces were collected with other prompts: use the task and flags of then")
        return requests

    def request(self, number: int, budget: int = 0) -> Request:
        return replace(self._requests[number], max_tokens=budget)

    def tokens(self, number: int) -> list[int]:
        """As generated, or for an imported trace its text and an end-of-text token."""
        trace = self.traces[number]
        return trace.tokens or [*self.tokenizer.encode(trace.response), self.tokenizer.backend.eos_token_id or 0]

    def transcript(self, number: int, rules: StepRules | None = None) -> Transcript:
        """A trace, cut where the decode loop would have cut it."""
        made = Transcript(
            self.tokenizer.decode, rules or StepRules(), self.traces[number].thinking, self.traces.origin.delimiters
        )
        made.extend(self.tokens(number)).finish()
        return made

    def document(self, number: int) -> tuple[Document, list[Piece]]:
        """A trace as the target would have read it."""
        made = self.transcript(number)
        spans = [made.tokens[piece.start : piece.end] for piece in made.pieces]
        return Document(self.request(number).prompt, spans), made.pieces

    def paragraphs(self, number: int) -> list[list[int]]:
        """The tokens of its reasoning, cut before each one that completes a blank line."""
        made, decode = self.transcript(number), self.tokenizer.decode
        tokens = made.tokens[: made.pieces[-1].end]
        breaks = [
            at
            for at in range(1, len(tokens))
            if PARAGRAPH_BREAK in decode([tokens[at - 1]])[-1:] + decode([tokens[at]])
        ]
        return [tokens[start:end] for start, end in pairwise([0, *breaks, len(tokens)])]


def trace_requests(
    benchmark: Benchmark, problems: Sequence[Problem], tokenizer: Tokenizer, budget: int
) -> list[Request]:
    """Traces are greedy, whatever a task says of sampling."""
    return [
        Request(
            tokenizer.chat(each.prompt, benchmark.thinking),
            budget,
            question=problem.question,
            sample=problem.hash,
            stop=each.decoding.stop or (),
            cue=benchmark.cue,
        )
        for problem, each in zip(problems, benchmark.posed(problems, bool(tokenizer.template)), strict=True)
    ]


def request_hash(request: Request) -> str:
    return digest(request.prompt, request.stop)


def residual_cache(folder: Path, benchmark: Benchmark, model: Model, layers: tuple[int, ...]) -> ArrayCache:
    prompt = model.tokenizer.prompt_hash(benchmark)
    return ArrayCache(folder, "residuals", model.numerics, prompt, layers, asdict(StepRules()), _RESIDUALS)


def residual_arrays(pieces: Sequence[Piece], pooled: Pooled) -> _Arrays:
    table = np.array([astuple(piece) for piece in pieces], np.int64)
    return {"pieces": table, "windows": np.array([pooled.windows])} | {
        kind: getattr(pooled, kind) for kind in _RESIDUALS
    }


def stored_pieces(arrays: _Arrays) -> list[Piece]:
    rows = arrays["pieces"].tolist()
    return [Piece(step, start, end, known, bool(closes), bool(over)) for step, start, end, known, closes, over in rows]


def features(traces: TraceSet, embedder: SteeredGenerator, window: int | None = None) -> ArrayCache:
    """Eq. 4 for every step: `features` [step, width], `tokens` [step], and how many `windows` the trace took."""
    encode = embedder.model.tokenizer.encode

    def prepare(number: int) -> _Prepared:
        trace = traces[number]
        steps = [encode(text) for text in traces.origin.steps(trace)]
        sizes = np.array([len(tokens) for tokens in steps])
        return Document(encode(trace.question, special=True), steps), lambda pooled: {
            "features": pooled.means,
            "tokens": sizes,
            "windows": np.array([pooled.windows]),
        }

    cache = ArrayCache(traces.folder, "features", embedder.model.numerics, window, asdict(StepRules()))
    _fill(cache, traces, range(len(traces)), "features", embedder, (), window, prepare)
    return cache


def residuals(corpus: Corpus, target: SteeredGenerator, layers: tuple[int, ...]) -> ArrayCache:
    """The target's residuals for every piece. `collect` has already recorded them for its own layers."""

    def prepare(number: int) -> _Prepared:
        document, pieces = corpus.document(number)
        return document, lambda pooled: residual_arrays(pieces, pooled)

    cache = residual_cache(corpus.traces.folder, corpus.benchmark, target.model, layers)
    _fill(cache, corpus.traces, range(len(corpus.traces)), "residuals", target, recorded_layers(layers), None, prepare)
    return cache


def breaks(corpus: Corpus, numbers: Sequence[int], target: SteeredGenerator, layers: tuple[int, ...]) -> ArrayCache:
    """For these traces, the target's residuals at each paragraph's first token. That ends the break before it."""

    def prepare(number: int) -> _Prepared:
        document = Document(corpus.request(number).prompt, corpus.paragraphs(number))
        return document, lambda pooled: {"firsts": pooled.firsts}

    prompt = corpus.tokenizer.prompt_hash(corpus.benchmark)
    cache = ArrayCache(corpus.traces.folder, "paragraphs", target.model.numerics, prompt, layers)
    _fill(cache, corpus.traces, numbers, "paragraphs", target, layers, None, prepare)
    return cache


def _fill(
    cache: ArrayCache,
    traces: TraceSet,
    numbers: Sequence[int],
    label: str,
    reader: SteeredGenerator,
    layers: tuple[int, ...],
    window: int | None,
    prepare: Callable[[int], _Prepared],
) -> None:
    groups = [numbers[start : start + POOLED_TOGETHER] for start in range(0, len(numbers), POOLED_TOGETHER)]
    missing = [number for group in groups if not all(number in cache for number in group) for number in group]
    if not missing:
        return
    summaries: deque[Callable[[Pooled], _Arrays]] = deque()

    def documents() -> Iterator[Document]:
        for number in missing:
            document, summarise = prepare(number)
            summaries.append(summarise)
            yield document

    sizes = [len(reader.model.tokenizer.encode(traces[number].response)) for number in missing]
    with Progress(label, sizes, "traces") as progress:
        for number, pooled in zip(
            missing, reader.backend.pool(documents(), layers, window, progress.advance), strict=True
        ):
            cache[number] = summaries.popleft()(pooled)
            progress.end()
