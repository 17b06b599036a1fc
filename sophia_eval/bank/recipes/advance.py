"""`advance`: the paper's gate on the target's own states, with a push that is aimed at a right ending."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sophia_eval.bank import health, moves
from sophia_eval.bank.calibration import Replay
from sophia_eval.bank.moves import Moves, Sides, evenly
from sophia_eval.bank.recipes.base import Unsupported
from sophia_eval.bank.recipes.paper import Recipe, contrast, crosses, difference, step_features
from sophia_eval.bank.splits import Observed, Splits, sound
from sophia_eval.bank.store import Fitted
from sophia_eval.method import Signal
from sophia_eval.reasoning.states import Array, States, unit

_SOON = 100  # tokens: a right ending that lies this far ahead is worth 1/e of one that comes at once


def values(traces: Sequence[Observed], paths: Sequence[Sequence[int]], right: Container[int]) -> dict[int, float]:
    """For each state, how soon and how surely a right ending follows its steps, from 0 to 1."""
    worth: dict[int, list[float]] = {}
    for trace, path in zip(traces, paths, strict=True):
        ends = [piece.end for piece in trace.pieces if piece.closes]
        for state, end in zip(path, ends, strict=True):
            worth.setdefault(state, []).append((trace.number in right) * np.exp((end - ends[-1]) / _SOON))
    return {state: float(np.mean(each)) for state, each in worth.items()}


def progress(seen: Moves, states: Container[int], value: Mapping[int, float]) -> Sides:
    """Steps that leave their state without a doubt, weighted by the value of where they go, and all the other steps.

    The weight is the value's square root, since the value itself gives nearly all of it to a few steps.
    """
    own = [move for move in seen if move.state in states]
    onward = [move for move in own if crosses(move) and not move.doubts]
    weights = {move: 1.0 if move.successor is None else value[move.successor] ** 0.5 for move in onward}
    return {move: by for move, by in weights.items() if by}, evenly(move for move in own if move not in onward)


class Advance(Recipe):
    """The paper's method with three changes, which make it work on the thinking model that we have measured.

    Its states come from the target's own residuals, so no embedder is loaded. Its vectors are read at a step's last
    token, where the model chooses how to go on. And they point towards the states from which traces soon end rightly.
    It forces no token.
    """

    name = "advance"
    about = "Our version of Sophia: in a self-loop, it pushes towards the states from which traces soon end rightly."
    signals = (Signal.PROBE,)
    prefix = "advance."

    @classmethod
    def signals_under(cls, options: Mapping[str, Any]) -> tuple[Signal, ...]:
        return cls.signals

    @classmethod
    def fit(cls, traces: Splits, replay: Replay) -> Fitted:
        if not _right(traces.fit):
            raise Unsupported("no trace ends within its budget: collect them with a larger --max-tokens")
        # Without its repeats, one trace that loops word for word cannot take a state for itself.
        features = [step_features(trace, True)[np.logical_not(trace.repeats)] for trace in traces.fit]
        draft = cls.with_states(States.fit(features, traces.options["states"], traces.options["seed"]), own=True)
        paths = cls.paths(draft, traces.fit)
        vectors, seen, sides = cls._vectors(traces.fit, paths)
        unseen = [*traces.development, *traces.held_out]
        steps = _steps(unseen, cls.paths(draft, unseen), "lasts")
        # What is tested is the part that was read at the last token.
        support = health.support(seen, sides, {name: difference(seen, each) for name, each in sides.items()}, steps)
        return cls.calibrated(replace(draft, vectors=vectors), paths, support, traces, replay)

    @classmethod
    def refit(cls, fitted: Fitted, traces: Sequence[Observed]) -> dict[str, Array]:
        return cls._vectors(traces, cls.paths(fitted, traces))[0]

    @classmethod
    def _vectors(
        cls, traces: Sequence[Observed], paths: Sequence[Sequence[int]]
    ) -> tuple[dict[str, Array], Moves, dict[str, Sides]]:
        """Each has two parts: what makes the next step progress, and how a right last step differs from these."""
        value = values(traces, paths, _right(traces))
        lasts, means = (moves.gather(_steps(traces, paths, place)) for place in ("lasts", "means"))
        groups = cls.groups(sorted(value))
        sides = {name: both for name, states in groups.items() if all(both := progress(lasts, states, value))}
        ending = moves.pool(means, evenly(move for move in means if move.successor is None))

        def vector(name: str) -> Array:
            own = moves.pool(means, evenly(move for move in means if move.state in groups[name]))
            return unit(difference(lasts, sides[name])) + unit(contrast(ending, own))

        return {name: vector(name) for name in sides}, lasts, sides


def _right(traces: Sequence[Observed]) -> set[int]:
    return {trace.number for trace in sound(traces) or [each for each in traces if not each.truncated]}


def _steps(traces: Sequence[Observed], paths: Sequence[Sequence[int]], place: str) -> moves.Steps:
    """The end of the reasoning is a move only where it was a right one."""
    right = _right(traces)
    for trace, path in zip(traces, paths, strict=True):
        yield from moves.at_ends(trace, path, getattr(trace, place)())[: len(path) - (trace.number not in right)]
