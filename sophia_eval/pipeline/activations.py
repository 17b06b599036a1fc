"""The per-trace arrays that a bank is fitted on. Each is computed once, and cached beside its trace."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, astuple
from itertools import pairwise
from pathlib import Path

import numpy as np

from sophia_eval.bank.presets import recorded_layers
from sophia_eval.engine.backend import POOLED_TOGETHER, Document
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.model import Model
from sophia_eval.engine.progress import Progress
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.steps import PARAGRAPH_BREAK, StepRules
from sophia_eval.reasoning.transcript import Piece, Transcript
from sophia_eval.steering.request import Pooled
from sophia_eval.store.cache import ArrayCache
from sophia_eval.store.traces import Origin, Trace, TraceSet

_RESIDUALS = ("firsts", "lasts", "means")
_Arrays = dict[str, Array]
_Prepared = tuple[Document, Callable[[Pooled], _Arrays]]


def residual_cache(folder: Path, origin: Origin, model: Model, layers: tuple[int, ...]) -> ArrayCache:
    prompt = model.tokenizer.prompt_hash(find_benchmark(origin.dataset))
    return ArrayCache(folder, "residuals", model.numerics, prompt, layers, asdict(StepRules()), _RESIDUALS)


def residual_arrays(pieces: Sequence[Piece], pooled: Pooled) -> _Arrays:
    table = np.array([astuple(piece) for piece in pieces], np.int64)
    return {"pieces": table, "windows": np.array([pooled.windows])} | {
        kind: getattr(pooled, kind) for kind in _RESIDUALS
    }


def stored_pieces(arrays: _Arrays) -> list[Piece]:
    rows = arrays["pieces"].tolist()
    return [Piece(step, start, end, known, bool(closes), bool(over)) for step, start, end, known, closes, over in rows]


def token_ids(trace: Trace, tokenizer: Tokenizer) -> list[int]:
    """As generated, or for an imported trace its text and an end-of-text token."""
    return trace.tokens or [*tokenizer.encode(trace.response), tokenizer.backend.eos_token_id or 0]


def transcript(trace: Trace, origin: Origin, tokenizer: Tokenizer, rules: StepRules | None = None) -> Transcript:
    """A trace, cut where the decode loop would have cut it."""
    tokens = token_ids(trace, tokenizer)
    made = Transcript(tokenizer.decode, rules or StepRules(), trace.thinking, origin.delimiters).extend(tokens)
    made.finish()
    return made


def features(traces: TraceSet, embedder: SteeredGenerator, window: int | None = None) -> ArrayCache:
    """Eq. 4 for every step: `features` [step, width], `tokens` [step], and how many `windows` the trace took."""
    encode = embedder.model.tokenizer.encode

    def prepare(trace: Trace) -> _Prepared:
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


def residual_document(trace: Trace, origin: Origin, tokenizer: Tokenizer) -> tuple[Document, list[Piece]]:
    """A trace as the target would have read it."""
    made = transcript(trace, origin, tokenizer)
    head = tokenizer.chat(find_benchmark(origin.dataset).prompt(trace.question))
    return Document(head, [made.tokens[piece.start : piece.end] for piece in made.pieces]), made.pieces


def residuals(traces: TraceSet, target: SteeredGenerator, layers: tuple[int, ...]) -> ArrayCache:
    """The target's residuals for every piece. `collect` has already recorded them for its own layers."""

    def prepare(trace: Trace) -> _Prepared:
        document, pieces = residual_document(trace, traces.origin, target.model.tokenizer)
        return document, lambda pooled: residual_arrays(pieces, pooled)

    cache = residual_cache(traces.folder, traces.origin, target.model, layers)
    _fill(cache, traces, range(len(traces)), "residuals", target, recorded_layers(layers), None, prepare)
    return cache


def paragraphs(trace: Trace, origin: Origin, tokenizer: Tokenizer) -> list[list[int]]:
    """The tokens of its reasoning, cut before each one that holds a blank line."""
    made = transcript(trace, origin, tokenizer)
    tokens = made.tokens[: made.pieces[-1].end]
    breaks = [at for at, token in enumerate(tokens) if at and PARAGRAPH_BREAK in tokenizer.decode([token])]
    return [tokens[start:end] for start, end in pairwise([0, *breaks, len(tokens)])]


def breaks(traces: TraceSet, numbers: Sequence[int], target: SteeredGenerator, layers: tuple[int, ...]) -> ArrayCache:
    """For these traces, the target's residuals at each paragraph's first token. That holds the break before it."""
    tokenizer, benchmark = target.model.tokenizer, find_benchmark(traces.origin.dataset)

    def prepare(trace: Trace) -> _Prepared:
        head = tokenizer.chat(benchmark.prompt(trace.question))
        return Document(head, paragraphs(trace, traces.origin, tokenizer)), lambda pooled: {"firsts": pooled.firsts}

    cache = ArrayCache(traces.folder, "breaks", target.model.numerics, tokenizer.prompt_hash(benchmark), layers)
    _fill(cache, traces, numbers, "paragraphs", target, layers, None, prepare)
    return cache


def _fill(
    cache: ArrayCache,
    traces: TraceSet,
    numbers: Sequence[int],
    label: str,
    reader: SteeredGenerator,
    layers: tuple[int, ...],
    window: int | None,
    prepare: Callable[[Trace], _Prepared],
) -> None:
    groups = [numbers[start : start + POOLED_TOGETHER] for start in range(0, len(numbers), POOLED_TOGETHER)]
    missing = [number for group in groups if not all(number in cache for number in group) for number in group]
    if not missing:
        return
    summaries: deque[Callable[[Pooled], _Arrays]] = deque()

    def documents() -> Iterator[Document]:
        for number in missing:
            document, summarise = prepare(traces[number])
            summaries.append(summarise)
            yield document

    sizes = [len(reader.model.tokenizer.encode(traces[number].response)) for number in missing]
    with Progress(label, sizes, "traces") as progress:
        for number, pooled in zip(
            missing, reader.backend.pool(documents(), layers, window, progress.advance), strict=True
        ):
            cache[number] = summaries.popleft()(pooled)
            progress.end()
