"""The paper's method (Eq. 5-7 and the self-loop gate), and its two variants."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, permutations
from typing import Any, ClassVar

import numpy as np
from tabulate import tabulate

from sophia_eval.bank import calibration, health
from sophia_eval.bank.calibration import Replay
from sophia_eval.bank.recipes.base import BaseRecipe, History, Signal, Unsupported
from sophia_eval.bank.splits import Observed, Splits
from sophia_eval.bank.store import Bank, Fitted, Reading
from sophia_eval.errors import SophiaError
from sophia_eval.reasoning.generation import Step
from sophia_eval.reasoning.states import Array, Scale, States
from sophia_eval.reasoning.transcript import Piece

LADDER = (0.00625, 0.0125, 0.025, 0.05)  # up to the strongest alpha in the paper
_GOTO_SUPPORT = 3  # steps in each pool; the paper's own vectors need only one
_MOSTLY_ONE_STATE = 0.5


@dataclass(frozen=True)
class Pool:
    """Steps, as their number and the sum of the residuals [layer, width] at their markers."""

    size: int = 0
    total: Array | float = 0.0

    def __add__(self, other: "Pool") -> "Pool":
        return Pool(self.size + other.size, self.total + other.total)


Moves = Mapping[tuple[int, int], Pool]  # by a step's state, and the state of the next


def crosses(state: int, successor: int) -> bool:
    """Eq. 5: a step is a crosser if the next one is in another state, and otherwise a stayer."""
    return state != successor


def pools(moves: Moves, states: Iterable[int]) -> tuple[Pool, Pool]:
    """Eq. 6: the crossers and the stayers among the steps in these states."""
    own = {move: pool for state in states for move, pool in moves.items() if move[0] == state}
    crossers = sum((pool for move, pool in own.items() if crosses(*move)), Pool())
    stayers = sum((pool for move, pool in own.items() if not crosses(*move)), Pool())
    return crossers, stayers


def contrast(toward: Pool, away: Pool) -> Array:
    """Eq. 7: the mean residual of one pool, minus that of the other."""
    return np.asarray(toward.total / toward.size - away.total / away.size)


def self_loop(states: Sequence[int], min_dwell: int = 2) -> bool:
    """The paper's gate: the last steps are all in one state."""
    return len(states) >= min_dwell and len(set(states[-min_dwell:])) == 1


def step_mean(piece: Piece, probe: Array, earlier: list[tuple[int, Array]]) -> Array | None:
    """The target's own feature of the step that this piece closes, if it does. `earlier` holds that step's pieces."""
    earlier.append((max(piece.end - piece.start, 1), probe))
    if not piece.closes:
        return None
    sizes, probes = zip(*earlier, strict=True)
    earlier.clear()
    return np.average(probes, axis=0, weights=sizes).astype(np.float32)


def own_features(trace: Observed) -> Array:
    earlier: list[tuple[int, Array]] = []
    means = [step_mean(piece, probe, earlier) for piece, probe in zip(trace.pieces, trace.probes(), strict=True)]
    return np.stack([mean for mean in means if mean is not None])


def transitions(trace: Observed, states: Sequence[int]) -> Iterator[tuple[int, int, Array]]:
    """(state, next state, residual at the marker) for each step that has a marker and a successor."""
    for (before, piece), residual in zip(pairwise(trace.pieces), trace.firsts()[1:], strict=True):
        if before.closes and piece.step + 1 < len(states):
            yield states[piece.step], states[piece.step + 1], residual


def gather(steps: Iterable[tuple[int, int, Array]]) -> Moves:
    moves: dict[tuple[int, int], Pool] = defaultdict(Pool)
    for state, successor, residual in steps:
        moves[state, successor] += Pool(1, residual.astype(np.float64))
    return dict(moves)


def directions(moves: Moves, count: int) -> dict[str, Array]:
    """Every contrast that has enough steps behind it."""
    wanted = {"global": pools(moves, range(count))} | {f"exit.{state}": pools(moves, [state]) for state in range(count)}
    for state, target in permutations(range(count), 2):
        elsewhere, _ = pools({move: pool for move, pool in moves.items() if move[1] != target}, [state])
        toward = moves.get((state, target), Pool())
        if min(toward.size, elsewhere.size) >= _GOTO_SUPPORT:
            wanted[f"goto.{state}.{target}"] = toward, elsewhere
    return {name: contrast(toward, away) for name, (toward, away) in wanted.items() if toward.size and away.size}


class Recipe(BaseRecipe):
    """The paper's method: after two steps in one state, push the next along that state's exit vector.

    Subclass it to keep its states and vectors, and override `fires` for another gate, `direction` for another vector
    or `hit` for another goal.

    Args:
        bank: A bank that was built with the recipe `paper`, as all are by default.
        target: For `goto`, the state to aim for.
        min_dwell: Steps in one state before the gate fires.

    Example:
        >>> class Late(Recipe):
        ...     name = "late"
        ...
        ...     def fires(self, history, open):
        ...         return len(history.states) > 10 and super().fires(history, open)
    """

    name = "paper"
    signals: ClassVar[tuple[Signal, ...]] = (Signal.FEATURE,)
    goal = "that closes in another state"

    def __init__(self, bank: Bank, target: int | None = None, min_dwell: int = 2) -> None:
        super().__init__(bank, target, min_dwell)
        arrays = self.fitted.arrays
        try:
            self.clusters = States(Scale(arrays["feature.mean"], arrays["feature.std"]), arrays["centroids"])
        except (KeyError, ValueError) as error:
            raise SophiaError(f"the bank's states are damaged ({error}): build it again") from error
        self.require_vector()

    @classmethod
    def signals_under(cls, options: Mapping[str, Any]) -> tuple[Signal, ...]:
        if options.get("states_from") != "target":
            return cls.signals
        return (Signal.PROBE, *(signal for signal in cls.signals if signal is not Signal.FEATURE))

    @classmethod
    def fit(cls, traces: Splits, replay: Replay) -> Fitted:
        count, own = traces.options["states"], traces.options.get("states_from") == "target"
        features = own_features if own else lambda trace: trace.features()
        clusters = States.fit([features(trace) for trace in traces.fit], count, traces.options["seed"])

        def steps(some: Iterable[Observed]) -> Iterator[tuple[int, int, Array]]:
            return (step for trace in some for step in transitions(trace, clusters.assign(features(trace))))

        moves = gather(steps(traces.fit))
        vectors = directions(moves, count)
        exits = {state: vectors[name] for state in range(count) if (name := f"exit.{state}") in vectors}
        if not exits:
            raise Unsupported("no state has both a crosser and a stayer: collect more or longer traces")
        paths = [clusters.assign(features(trace)) for trace in traces.fit]
        counts = np.array([[moves.get((old, new), Pool()).size for new in range(count)] for old in range(count)])
        unseen = ((old, crosses(old, new), at) for old, new, at in steps([*traces.development, *traces.held_out]))
        fired = [self_loop(pair) and pair[-1] in exits for path in paths for pair in pairwise(path)]
        summary = health.state_summary(paths, counts, exits, unseen) | {"gate_rate": round(float(np.mean(fired)), 4)}
        scale = clusters.scale
        arrays = {"feature.mean": scale.mean, "feature.std": scale.std, "centroids": clusters.centroids}
        fitted = Fitted(None, vectors, arrays, {"states_from": "target"} if own else {})
        given = traces.options.get("alpha")
        chosen = calibration.strongest_safe(replay, fitted, LADDER) if given is None else {"alpha": given}
        return replace(fitted, alpha=chosen["alpha"], summary=summary | {"calibration": chosen})

    @classmethod
    def describe(cls, fitted: Fitted) -> str:
        summary = fitted.summary
        rows = [
            [
                f"C{state}",
                *(row[key] for key in ("size", "mean_step", "crossers", "stayers")),
                "yes" if f"exit.{state}" in fitted.vectors else "missing",
                row["separation"],
                " ".join(f"C{name.split('.')[2]}" for name in fitted.vectors if name.startswith(f"goto.{state}.")),
            ]
            for state, row in enumerate(summary["states"])
        ]
        columns = ["State", "Steps", "Mean step", "Crossers", "Stayers", "Vector", "Unseen AUC", "goto targets"]
        lines = [
            tabulate(rows, columns, "github", floatfmt=".2f", missingval="-") + "\n",
            f"{super().describe(fitted)} Its gate would fire at {summary['gate_rate']:.0%} of markers.",
        ]
        if (summary["one_state_traces"] or 0) > _MOSTLY_ONE_STATE:
            lines.append(
                f"{summary['one_state_traces']:.0%} of traces with three steps or more never leave one state: "
                "these states follow the problem's topic more than the reasoning."
                + " Try --states-from target."
                * (not fitted.settings)
            )
        return "\n".join(lines)

    @property
    def states(self) -> Sequence[int]:
        return range(len(self.clusters.centroids))

    def read(self, piece: Piece, step: str, signals: Mapping[Signal, Array], memory: list[Any]) -> Reading:
        own = self.fitted.settings.get("states_from") == "target"
        feature = step_mean(piece, signals[Signal.PROBE], memory) if own else signals.get(Signal.FEATURE)
        return Reading() if feature is None else Reading(state=self.clusters.assign(feature[None])[0])

    def fires(self, history: History, open: bool) -> bool:
        return not history.overran and self_loop(history.states, self.min_dwell)

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get(f"exit.{state}")

    def hit(self, state: int | None, step: Step) -> bool:
        return step.state != state


class Global(Recipe):
    """The paper's gate with one vector for all states: the state-agnostic ablation."""

    name = "global"

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get("global")


class Goto(Recipe):
    """The paper's gate, pushing from the current state towards a chosen one."""

    name = "goto"
    aims = True
    goal = "that closes in the target state"

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get(f"goto.{state}.{self.target}")

    def hit(self, state: int | None, step: Step) -> bool:
        return step.state == self.target
