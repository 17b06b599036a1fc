"""Steering vectors from observed traces: Eq. 5-7, the state-to-state vectors, and the `finish` direction."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from sophia_eval.states import Array, Novelty, Scale
from sophia_eval.storage import digest
from sophia_eval.transcript import Piece

ROLES = ("fit", "development", "held_out")
_GOTO_SUPPORT = 3  # steps in each pool; the paper's own vectors need only one
_FINISH_SUPPORT = 5
TOUCHED = 0.1  # the share of correct development traces in which the `finish` gate may fire
_ENOUGH_CORRECT = 10


@dataclass
class Observed:
    """One trace, reduced to what fitting needs. Its residuals stay on disk until asked for."""

    number: int
    question: str  # its hash
    correct: bool | None
    truncated: bool
    pieces: list[Piece]
    states: list[int]  # by step
    repeats: list[bool]  # by step, from the text
    similarity: list[float]  # by piece
    firsts: Callable[[], Array]  # [piece, layer, width]
    means: Callable[[], Array]

    def transitions(self) -> Iterator[tuple[int, int, Array]]:
        """(state, next state, residual at the marker) for each step that has a marker and a successor."""
        firsts = self.firsts()
        for at, (before, piece) in enumerate(zip(self.pieces, self.pieces[1:], strict=False), 1):
            if before.closes and piece.step + 1 < len(self.states):
                yield self.states[piece.step], self.states[piece.step + 1], firsts[at]

    def first_firing(self, threshold: float) -> Piece | None:
        """The piece after which the `finish` gate opens. It is not asked after the last."""
        return next(
            (piece for piece, near in zip(self.pieces[:-1], self.similarity, strict=False) if near >= threshold), None
        )


def split_questions(hashes: Iterable[str], seed: int) -> dict[str, tuple[str, ...]]:
    """Three fifths to fit, a fifth to calibrate, a fifth held out. Traces of one question stay together."""
    order = sorted(set(hashes), key=lambda question: digest(seed, question))
    fifth = len(order) // 5
    return dict(zip(ROLES, map(tuple, (order[2 * fifth :], order[fifth : 2 * fifth], order[:fifth])), strict=True))


def transition_vectors(traces: Sequence[Observed], count: int) -> tuple[dict[str, Array], Array]:
    """Every supported contrast between transitions, and the [from, to] counts behind them."""
    sums = np.zeros((count, count, *traces[0].firsts().shape[1:]), np.float64)
    counts = np.zeros((count, count), int)
    for trace in traces:
        for state, successor, residual in trace.transitions():
            sums[state, successor] += residual
            counts[state, successor] += 1

    vectors = {}

    def contrast(name: str, toward: Array, away: Array, support: int = 1) -> None:
        if min(counts[toward].sum(), counts[away].sum()) >= support:
            difference = sums[toward].sum(0) / counts[toward].sum() - sums[away].sum(0) / counts[away].sum()
            vectors[name] = difference.astype(np.float32)

    source, sink = np.indices(counts.shape)
    crosses = source != sink
    contrast("global", crosses, ~crosses)
    for state in range(count):
        contrast(f"exit.{state}", (source == state) & crosses, (source == state) & ~crosses)
    for state, target in permutations(range(count), 2):
        leaves = (source == state) & crosses
        contrast(f"goto.{state}.{target}", leaves & (sink == target), leaves & (sink != target), _GOTO_SUPPORT)
    return vectors, counts


def similarities(probes: Array, pieces: Sequence[Piece], scale: Scale) -> list[float]:
    novelty = Novelty(scale)
    return [novelty.add(mean, piece.end - piece.start) for mean, piece in zip(probes, pieces, strict=True)]


def sound_traces(traces: Sequence[Observed]) -> tuple[list[Observed], float]:
    """The traces that steering should leave alone, and the share of them in which the `finish` gate may fire.

    A model that is hardly ever right has little to lose. Its traces that end without a repeat stand in.
    """
    correct = [trace for trace in traces if trace.correct]
    if len(correct) >= _ENOUGH_CORRECT:
        return correct, TOUCHED
    return [trace for trace in traces if not trace.truncated and not any(trace.repeats)], 2 * TOUCHED


def finish_threshold(sound: Iterable[Sequence[float]], touched: float) -> float:
    """The lowest similarity that at most a share `touched` of these traces reach before their last piece."""
    peaks = sorted((max(similarity[:-1], default=-1.0) for similarity in sound), reverse=True)
    # With no evidence, or only short traces, fire on nothing less than a close likeness.
    return max(peaks[int(len(peaks) * touched)] + 1e-4, 0.5) if peaks else 0.95


def finish_vector(traces: Sequence[Observed]) -> tuple[Array | None, int, int]:
    """Concluding pieces minus those that go on, repeats among them, with the size of each pool.

    Subtracting the repeats alone gives a direction that ends fewer loops (docs/method.md).
    """
    sums, counts = np.zeros((2, *traces[0].means().shape[1:]), np.float64), [0, 0]
    for trace in traces:
        means = trace.means()
        concludes = not trace.truncated and len(trace.states) > 1
        for pool, rows in enumerate((means[-1:], means[:-1]) if concludes else (means[:0], means)):
            sums[pool] += rows.sum(0, dtype=np.float64)
            counts[pool] += len(rows)
    supported = min(counts) >= _FINISH_SUPPORT
    return (sums[0] / counts[0] - sums[1] / counts[1]).astype(np.float32) if supported else None, counts[0], counts[1]
