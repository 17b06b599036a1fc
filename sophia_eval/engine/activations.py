"""The per-trace arrays that a bank is fitted on. Each is computed once, and cached beside its trace."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from sophia_eval.engine.load import Tokenizer
from sophia_eval.engine.reader import Document, Reader, reading
from sophia_eval.engine.runner import Runner
from sophia_eval.presets import probe_layer
from sophia_eval.problems import prompt
from sophia_eval.records import ModelId
from sophia_eval.states import Array
from sophia_eval.steps import StepRules, segment
from sophia_eval.traces import ArrayCache, Trace, TraceSet, array_cache
from sophia_eval.transcript import Piece, Transcript

# Traces are read in fixed groups, so that a resumed pass does the same arithmetic as an unbroken one.
_GROUP = 8
_Summary = Callable[[Document], dict[str, Array]]


def recorded_layers(layers: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted({probe_layer(layers), *layers}))


def residual_cache(folder: Path, model: ModelId, layers: tuple[int, ...]) -> ArrayCache:
    return array_cache(folder, "residuals", model.fingerprint, layers)


def residual_arrays(pieces: Sequence[Piece], firsts: Array, means: Array, windows: int = 1) -> dict[str, Array]:
    table = np.array([(piece.step, piece.start, piece.end, piece.known_at, piece.closes) for piece in pieces], np.int64)
    return {"pieces": table, "firsts": firsts, "means": means, "windows": np.array([windows])}


def token_ids(trace: Trace, tokenizer: Tokenizer) -> list[int]:
    """As generated, or for an imported trace its text and an end-of-text token."""
    if trace.tokens is not None:
        return trace.tokens
    return [*tokenizer.encode(trace.response), tokenizer.backend.eos_token_id or 0]


def step_texts(trace: Trace, rules: StepRules) -> list[str]:
    return [trace.response[start:end] for start, end in segment(trace.response, rules, trace.thinking)]


def features(traces: TraceSet, embedder: Runner, window: int | None = None) -> ArrayCache:
    """Eq. 4 for every step: `features` [step, width], `tokens` [step], and how many `windows` the trace took."""
    cache = array_cache(traces.folder, "features", embedder.model.id.fingerprint, window)

    def prepare(trace: Trace, reader: Reader) -> tuple[Document, _Summary]:
        document = reader.document(reader.tokenizer.encode(trace.question, special=True))
        steps = [reader.tokenizer.encode(text) for text in step_texts(trace, traces.origin.rules)]
        for tokens in steps:
            document.add(tokens)
        sizes = np.array([len(tokens) for tokens in steps])
        return document, lambda read: {
            "features": _stack(read.tape.means),
            "tokens": sizes,
            "windows": np.array([read.windows]),
        }

    _fill(cache, traces, "features", partial(reading, embedder, _GROUP, window), prepare)
    return cache


def residuals(traces: TraceSet, target: Runner, layers: tuple[int, ...]) -> ArrayCache:
    """The target's residuals for every piece. `collect` has already recorded them for its own layers."""
    cache = residual_cache(traces.folder, target.model.id, layers)

    def prepare(trace: Trace, reader: Reader) -> tuple[Document, _Summary]:
        document, pieces = residual_document(trace, traces.origin.dataset, traces.origin.rules, reader)
        return document, lambda read: residual_arrays(
            pieces, _stack(read.tape.firsts), _stack(read.tape.means), read.windows
        )

    _fill(cache, traces, "residuals", partial(reading, target, _GROUP, layers=recorded_layers(layers)), prepare)
    return cache


def residual_document(trace: Trace, dataset: str, rules: StepRules, reader: Reader) -> tuple[Document, list[Piece]]:
    """A trace as the target would have read it, cut where the decode loop would have cut it."""
    tokens = token_ids(trace, reader.tokenizer)
    transcript = Transcript.replay(tokens, reader.tokenizer.decode, rules, trace.thinking)
    transcript.finish()
    document = reader.document(reader.tokenizer.chat(prompt(dataset, trace.question)))
    for piece in transcript.pieces:
        document.add(tokens[piece.start : piece.end])
    return document, transcript.pieces


def _stack(rows: list[torch.Tensor]) -> Array:
    return torch.stack(rows).cpu().numpy()


def _fill(
    cache: ArrayCache,
    traces: TraceSet,
    label: str,
    open_reader: Callable,
    prepare: Callable[[Trace, Reader], tuple[Document, _Summary]],
) -> None:
    groups = [range(start, min(start + _GROUP, len(traces))) for start in range(0, len(traces), _GROUP)]
    missing = [group for group in groups if not all(number in cache for number in group)]
    if not missing:
        return
    with open_reader() as reader, tqdm(desc=label, total=sum(map(len, missing)), unit="trace") as progress:
        for group in missing:
            prepared = [prepare(traces[number], reader) for number in group]
            reader.read([document for document, _ in prepared])
            for number, (document, summarise) in zip(group, prepared, strict=True):
                cache[number] = summarise(document)
                reader.session.release(document.sequence)
            progress.update(len(group))
