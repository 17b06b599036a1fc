"""Steps pooled by the move that follows them. Every vector of a recipe with states is a difference of such pools."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sophia_eval.bank.splits import Observed
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.steps import opens_with_doubt


class Move(NamedTuple):
    """From one step to the next."""

    state: int
    successor: int | None  # the next step's state, or None if the reasoning ends
    doubts: bool = False  # the next step opens with a doubt


@dataclass(frozen=True)
class Pool:
    """Steps, as their number and the sum of their residuals [layer, width]."""

    size: float = 0
    total: Array | float = 0.0

    def __add__(self, other: "Pool") -> "Pool":
        return Pool(self.size + other.size, self.total + other.total)


Moves = Mapping[Move, Pool]
Weights = Mapping[Move, float]  # how much each step that makes a move counts in a pool
Sides = tuple[Weights, Weights]  # a vector points towards the first pool, and away from the second
Steps = Iterable[tuple[Move, Array]]


def moves_in(trace: Observed, states: Sequence[int]) -> list[Move]:
    """For each step."""
    following = zip(states[1:], map(opens_with_doubt, trace.steps[1:]), strict=False)
    return [*(Move(state, *after) for state, after in zip(states, following, strict=False)), Move(states[-1], None)]


def at_markers(trace: Observed, states: Sequence[int]) -> Iterator[tuple[Move, Array]]:
    """The residual at the marker of each step that has both a marker and a successor."""
    opening = [at + 1 for at, piece in enumerate(trace.pieces[:-1]) if piece.closes]
    return zip(moves_in(trace, states)[1:-1], trace.firsts()[opening], strict=False)


def at_ends(trace: Observed, states: Sequence[int], residuals: Array) -> list[tuple[Move, Array]]:
    """Of these residuals by piece, that of each step's last piece."""
    closing = [piece.closes for piece in trace.pieces]
    return list(zip(moves_in(trace, states), residuals[closing], strict=True))


def gather(steps: Steps) -> Moves:
    moves: dict[Move, Pool] = defaultdict(Pool)
    for move, residual in steps:
        moves[move] += Pool(1, residual.astype(np.float64))
    return dict(moves)


def pool(moves: Moves, weights: Weights) -> Pool:
    return sum((Pool(by * moves[move].size, by * moves[move].total) for move, by in weights.items()), Pool())


def evenly(moves: Iterable[Move]) -> Weights:
    return dict.fromkeys(moves, 1.0)
