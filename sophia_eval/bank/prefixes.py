"""Choosing the places in cached traces at which a gate fires, to be replayed under each condition."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

from sophia_eval.bank.fit import Observed
from sophia_eval.storage import digest
from sophia_eval.transcript import Piece

T = TypeVar("T")


@dataclass(frozen=True)
class Firing:
    trace: Observed
    piece: Piece  # closes the step before the one that is steered
    state: int | None


def _interleave(groups: Iterable[Sequence[T]]) -> list[T]:
    return [item for turn in zip_longest(*groups) for item in turn if item is not None]


def _spread(firings: Iterable[Firing], count: int, seed: int) -> list[Firing]:
    """A seeded choice that takes one from every question before a second from any."""
    by_question: dict[str, dict[int, Firing]] = defaultdict(dict)
    for firing in sorted(firings, key=lambda each: digest(seed, each.trace.question, each.piece.step)):
        by_question[firing.trace.question].setdefault(firing.piece.step, firing)
    return _interleave(list(steps.values()) for steps in by_question.values())[:count]


def _at_marker(trace: Observed, piece: Piece, longest: int) -> bool:
    """Whether a marker closed this piece early enough for the next step to be decoded."""
    last = trace.pieces[-1]
    return piece.closes and piece is not last and piece.known_at < last.known_at and piece.known_at <= longest


def stayers(traces: Sequence[Observed], states: Collection[int], count: int, seed: int, longest: int) -> list[Firing]:
    """Up to `count` a state, with states interleaved so that any limit keeps them all.

    A prefix looks back (z[i] = z[i-1]). Choosing by what comes next would force greedy's hit rate to zero.
    """
    firings = [
        Firing(trace, piece, trace.states[piece.step])
        for trace in traces
        for piece in trace.pieces
        if piece.step and _at_marker(trace, piece, longest) and trace.states[piece.step] == trace.states[piece.step - 1]
    ]
    return _interleave(_spread((each for each in firings if each.state == state), count, seed) for state in states)


def repeaters(
    traces: Sequence[Observed], threshold: float, count: int, seed: int, longest: int, first_only: bool = False
) -> list[Firing]:
    """Up to `count` markers at which the `finish` gate fires."""
    firings = []
    for trace in traces:
        pieces = zip(trace.pieces, trace.similarity, strict=True)
        found = [piece for piece, near in pieces if near >= threshold and _at_marker(trace, piece, longest)]
        firings += [Firing(trace, piece, None) for piece in (found[:1] if first_only else found)]
    return _spread(firings, count, seed)
