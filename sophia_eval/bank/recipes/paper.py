"""The paper's method (Eq. 5-7 and the self-loop gate), and its two variants."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeInt, PositiveInt
from tabulate import tabulate

from sophia_eval.bank import calibration, health, moves
from sophia_eval.bank.calibration import Replay
from sophia_eval.bank.moves import Move, Moves, Pool, Sides, evenly
from sophia_eval.bank.recipes.base import BaseRecipe, Unsupported
from sophia_eval.bank.splits import Observed, Splits
from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.errors import SophiaError
from sophia_eval.method import Action, History, Reading, Signal
from sophia_eval.reasoning.generation import Step
from sophia_eval.reasoning.states import Array, Scale, States
from sophia_eval.reasoning.transcript import Piece

LADDER = (0.00625, 0.0125, 0.025, 0.05)  # up to the strongest alpha in the paper
_GOTO_SUPPORT = 3  # steps in each pool; the paper's own vectors need only one
_MOSTLY_ONE_STATE = 0.5
_STATE_ARRAYS = ("feature.mean", "feature.std", "centroids")


def crosses(move: Move) -> bool:
    """Eq. 5: a step is a crosser if the next one is in another state, and otherwise a stayer."""
    return move.state != move.successor


def pools(seen: Moves, states: Container[int]) -> Sides:
    """Eq. 6: the crossers and the stayers among the steps in these states."""
    own = [move for move in seen if move.state in states]
    return evenly(filter(crosses, own)), evenly(move for move in own if not crosses(move))


def contrast(toward: Pool, away: Pool) -> Array:
    """Eq. 7: the mean residual of one pool, minus that of the other."""
    return np.asarray(toward.total / toward.size - away.total / away.size)


def difference(seen: Moves, sides: Sides) -> Array:
    return contrast(moves.pool(seen, sides[0]), moves.pool(seen, sides[1]))


def ways_between(seen: Moves, count: int) -> Iterator[tuple[str, Sides]]:
    """For `goto`: a state's steps that go on to the target, and its other steps, where there are enough of both."""
    for state, target in permutations(range(count), 2):
        own = [move for move in seen if move.state == state]
        toward, away = (evenly(move for move in own if (move.successor == target) is side) for side in (True, False))
        if min(moves.pool(seen, side).size for side in (toward, away)) >= _GOTO_SUPPORT:
            yield f"goto.{state}.{target}", (toward, away)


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


def step_features(trace: Observed, own: bool) -> Array:
    """[step, width], by the target itself or by the embedder."""
    if not own:
        return trace.features()
    earlier: list[tuple[int, Array]] = []
    means = [step_mean(piece, probe, earlier) for piece, probe in zip(trace.pieces, trace.probes(), strict=True)]
    return np.stack([mean for mean in means if mean is not None])


class Recipe(BaseRecipe):
    """The paper's method: after two steps in one state, push the next along that state's exit vector.

    Subclass it to keep its states and vectors, and override `fires` for another gate, `direction` for another vector
    or `hit` for another goal.

    Args:
        bank: A bank that was built with the recipe `paper`, as all are by default.
        settings: Values for the fields of `Settings`.

    Example:
        >>> class Late(Recipe):
        ...     name = "late"
        ...
        ...     def fires(self, history, open):
        ...         return len(history.states) > 10 and super().fires(history, open)
    """

    class Settings(BaseRecipe.Settings):
        min_dwell: PositiveInt = 2  # steps in one state before the gate fires

    name = "paper"
    about = "Sophia as published: after two steps in one state, it pushes the next along that state's exit vector."
    paper = "Can We Break LLMs Out of Self-Loops? Fine-Grained Reasoning Control with Activation Steering"
    version = 2
    signals: ClassVar[tuple[Signal, ...]] = (Signal.FEATURE,)
    goal = "that closes in another state"

    prefix: ClassVar[str] = ""  # before the names of its arrays, which must be unique in a bank

    def __init__(self, bank: Bank, **settings: Any) -> None:
        super().__init__(bank, **settings)
        self.clusters = self.states_in(self.fitted)
        self.require_vector()

    @classmethod
    def with_states(cls, states: States, own: bool) -> Fitted:
        arrays = zip(_STATE_ARRAYS, (states.scale.mean, states.scale.std, states.centroids), strict=True)
        return Fitted(
            None, {}, {cls.prefix + name: each for name, each in arrays}, {"states_from": "target"} if own else {}
        )

    @classmethod
    def states_in(cls, fitted: Fitted) -> States:
        try:
            mean, spread, centroids = (fitted.arrays[cls.prefix + name] for name in _STATE_ARRAYS)
            return States(Scale(mean, spread), centroids)
        except (KeyError, ValueError) as error:
            raise SophiaError(f"the bank's states are damaged ({error}): build it again") from error

    @classmethod
    def paths(cls, fitted: Fitted, traces: Sequence[Observed]) -> list[list[int]]:
        """The state of each step of each trace."""
        states, own = cls.states_in(fitted), fitted.settings.get("states_from") == "target"
        return [states.assign(step_features(trace, own)) for trace in traces]

    @classmethod
    def groups(cls, states: Sequence[int]) -> dict[str, set[int]]:
        """By the name of each way out, the states whose steps it is made from."""
        return {f"{cls.prefix}exit.{state}": {state} for state in states} | {f"{cls.prefix}global": set(states)}

    @classmethod
    def signals_under(cls, options: Mapping[str, Any]) -> tuple[Signal, ...]:
        if options.get("states_from") != "target":
            return cls.signals
        return (Signal.PROBE, *(signal for signal in cls.signals if signal is not Signal.FEATURE))

    @classmethod
    def fit(cls, traces: Splits, replay: Replay) -> Fitted:
        count, own = traces.options["states"], traces.options.get("states_from") == "target"
        features = [step_features(trace, own) for trace in traces.fit]
        draft = cls.with_states(States.fit(features, count, traces.options["seed"]), own)
        unseen = [*traces.development, *traces.held_out]
        paths, unseen_paths = cls.paths(draft, traces.fit), cls.paths(draft, unseen)
        vectors, support = dict[str, Array](), dict[str, Any]()
        for read, choose in ((_at_markers, cls._ways_out), (_before_markers, ways_between)):
            seen = moves.gather(read(traces.fit, paths))
            sides = dict(choose(seen, count))
            vectors |= {name: difference(seen, each) for name, each in sides.items()}
            support |= health.support(seen, sides, vectors, read(unseen, unseen_paths))
        return cls.calibrated(replace(draft, vectors=vectors), paths, support, traces, replay)

    @classmethod
    def refit(cls, fitted: Fitted, traces: Sequence[Observed]) -> dict[str, Array]:
        """Without the vectors of `goto`, which would make a bank four times as large."""
        seen = moves.gather(_at_markers(traces, cls.paths(fitted, traces)))
        return {
            name: difference(seen, sides) for name, sides in cls._ways_out(seen, len(cls.states_in(fitted).centroids))
        }

    @classmethod
    def _ways_out(cls, seen: Moves, count: int) -> Iterator[tuple[str, Sides]]:
        return ((name, both) for name, states in cls.groups(range(count)).items() if all(both := pools(seen, states)))

    @classmethod
    def calibrated(
        cls, fitted: Fitted, paths: Sequence[Sequence[int]], support: dict[str, Any], traces: Splits, replay: Replay
    ) -> Fitted:
        """With its alpha, and the summary of its states and vectors."""
        count = traces.options["states"]
        found = {state: fitted.vectors.get(f"{cls.prefix}exit.{state}") for state in range(count)}
        if not (exits := {state: vector for state, vector in found.items() if vector is not None}):
            raise Unsupported("no state has both a crosser and a stayer: collect more or longer traces")
        chosen = calibration.strongest_safe(replay, fitted, LADDER)
        summary = health.state_summary(paths, count, exits) | {"vectors": support, "calibration": chosen}
        return replace(fitted, alpha=chosen["alpha"], summary=summary)

    @classmethod
    def describe(cls, fitted: Fitted) -> str:
        summary = fitted.summary

        def row(state: int, about: dict[str, Any]) -> list[object]:
            support = summary["vectors"].get(f"{cls.prefix}exit.{state}", {})
            verdict = "missing" if not support else "may be noise" if health.caution(support) else "sound"
            targets = (f"C{name.split('.')[2]}" for name in fitted.vectors if name.startswith(f"goto.{state}."))
            numbers = (support.get(key) for key in ("toward", "away", "separation"))
            return [f"C{state}", about["size"], about["mean_step"], *numbers, verdict, " ".join(targets)]

        rows = [row(*each) for each in enumerate(summary["states"])]
        columns = ["State", "Steps", "Mean step", "Crossers", "Stayers", "Unseen AUC", "Vector", "goto targets"]
        shown = len(columns) - (not any(each[-1] for each in rows))
        lines = [
            f"{super().describe(fitted)} Its gate would fire at {summary['gate_rate']:.0%} of markers.\n",
            tabulate([each[:shown] for each in rows], columns[:shown], "github", floatfmt=".2f", missingval="-"),
        ]
        if (summary["one_state_traces"] or 0) > _MOSTLY_ONE_STATE:
            lines.append(
                f"\n{summary['one_state_traces']:.0%} of traces with three steps or more never leave one state: "
                "these states follow the problem's topic more than the reasoning."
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
        return not history.overran and self_loop(history.states, self.settings.min_dwell)

    def act(self, history: History) -> Action:
        return Action(whole_step=True)

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get(f"{self.prefix}exit.{state}")

    def global_direction(self) -> Array | None:
        """Only beside the ways out that it stands in for."""
        return self.fitted.vectors.get(f"{self.prefix}global") if type(self).direction is Recipe.direction else None

    def hit(self, state: int | None, step: Step) -> bool:
        return step.state != state


def _at_markers(traces: Sequence[Observed], paths: Sequence[Sequence[int]]) -> moves.Steps:
    return (step for pair in zip(traces, paths, strict=True) for step in moves.at_markers(*pair))


def _before_markers(traces: Sequence[Observed], paths: Sequence[Sequence[int]]) -> moves.Steps:
    """At the last token of each step that has a successor."""
    pairs = zip(traces, paths, strict=True)
    return (step for trace, path in pairs for step in moves.at_ends(trace, path, trace.lasts())[:-1])


class Global(Recipe):
    """The paper's gate with one vector for all states: the state-agnostic ablation."""

    name = "global"
    about = "The paper's gate, with one vector for all states."

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get("global")


class Goto(Recipe):
    """The paper's gate, pushing from the current state towards a chosen one, by vectors read at a step's last token."""

    class Settings(Recipe.Settings):
        target: NonNegativeInt  # the state to aim for

    name = "goto"
    about = "The paper's gate, with a push towards one chosen state."
    main_setting = "target"
    goal = "that closes in the target state"

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get(f"goto.{state}.{self.settings.target}")

    def hit(self, state: int | None, step: Step) -> bool:
        return step.state == self.settings.target
