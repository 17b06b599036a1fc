"""`finish`: once a piece of reasoning adds nothing new, push from going on towards concluding."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sophia_eval.bank import calibration
from sophia_eval.bank.calibration import Replay
from sophia_eval.bank.moves import Pool
from sophia_eval.bank.recipes.base import BaseRecipe, Unsupported
from sophia_eval.bank.recipes.paper import contrast
from sophia_eval.bank.splits import ENOUGH_CORRECT, Observed, Splits, sound
from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.errors import SophiaError
from sophia_eval.method import History, Reading, Signal
from sophia_eval.reasoning.states import Array, Scale, unit
from sophia_eval.reasoning.transcript import Piece

LADDER = (0.0125, 0.018, 0.025, 0.035)
TOUCHED = 0.1  # the share of correct development traces in which the gate may fire
_SUPPORT = 5  # pieces in each pool
_BLOCK = 64  # pieces
_SHORTEST_PIECE = 4  # tokens: a lone "Wait." says nothing about what is being repeated


def similarity(piece: Piece, probe: Array, scale: Scale, earlier: list[Array]) -> float:
    """A piece's highest cosine with an earlier one, after z-scoring. It then joins them.

    `earlier` holds blocks of them. None is changed in place, since forks share them.
    """
    if piece.end - piece.start < _SHORTEST_PIECE:
        return -1.0
    direction = unit(scale(probe))
    nearest = max((float(np.einsum("pw,w->p", block, direction).max()) for block in earlier), default=-1.0)
    growing = [earlier.pop()] if earlier and len(earlier[-1]) < _BLOCK else []
    earlier.append(np.concatenate([*growing, direction[None]]))
    return nearest


def similarities(pieces: Sequence[Piece], probes: Array, scale: Scale) -> list[float]:
    earlier: list[Array] = []
    return [similarity(piece, probe, scale, earlier) for piece, probe in zip(pieces, probes, strict=True)]


def sound_traces(traces: Sequence[Observed]) -> tuple[list[Observed], float]:
    """The traces that steering should leave alone, and the share of them in which the gate may fire.

    A model that is hardly ever right has little to lose.
    """
    return sound(traces), TOUCHED * (1 if sum(bool(trace.correct) for trace in traces) >= ENOUGH_CORRECT else 2)


def lowest_threshold(peaks: Iterable[float], touched: float) -> float:
    """The lowest similarity that at most a share `touched` of these traces' peaks reach."""
    peaks = sorted(peaks, reverse=True)
    # With no evidence, or only short traces, fire on nothing less than a close likeness.
    return max(peaks[int(len(peaks) * touched)] + 1e-4, 0.5) if peaks else 0.95


def concluding_and_going_on(traces: Sequence[Observed]) -> tuple[Pool, Pool]:
    """The last piece of each trace that ends, and all other pieces.

    Subtracting the repeats alone gives a direction that ends fewer loops (docs/method.md).
    """
    concluding, going_on = Pool(), Pool()
    for trace in traces:
        concludes = not trace.truncated and len(trace.steps) > 1
        others, last = np.split(trace.means(), [len(trace.pieces) - concludes])
        concluding += Pool(len(last), last.sum(0, dtype=np.float64))
        going_on += Pool(len(others), others.sum(0, dtype=np.float64))
    return concluding, going_on


class Finish(BaseRecipe):
    """Steering goes on for as long as no step overruns. It needs no embedder."""

    name = "finish"
    about = "Once a step repeats an earlier one, it pushes the model towards concluding."
    signals = (Signal.PROBE,)

    def __init__(self, bank: Bank, **settings: Any) -> None:
        super().__init__(bank, **settings)
        try:
            self._scale = Scale(self.fitted.arrays["probe.mean"], self.fitted.arrays["probe.std"])
            self.threshold = float(self.fitted.settings["threshold"])
        except (KeyError, TypeError, ValueError) as error:
            raise SophiaError(f"the bank's finish gate is damaged ({error}): build it again") from error
        self.require_vector()

    @classmethod
    def fit(cls, traces: Splits, replay: Replay) -> Fitted:
        concluding, going_on = concluding_and_going_on(traces.fit)
        if min(concluding.size, going_on.size) < _SUPPORT:
            raise Unsupported(
                f"it needs {_SUPPORT} concluding steps and as many others, "
                f"and has {concluding.size} and {going_on.size}: collect more traces"
            )
        scale = Scale.fit(np.concatenate([trace.probes().copy() for trace in traces.fit]))
        peaks = {  # the gate is not asked after the last piece
            trace.number: max(similarities(trace.pieces, trace.probes(), scale)[:-1], default=-1.0)
            for trace in traces.development
        }
        spared, touched = sound_traces(traces.development)
        threshold = traces.options.get("threshold")
        if threshold is None:
            threshold = lowest_threshold((peaks[trace.number] for trace in spared), touched)

        def caught(some: list[Observed]) -> list[int]:
            return [sum(peaks[trace.number] >= threshold for trace in some), len(some)]

        summary = {
            "concluding": concluding.size,
            "going_on": going_on.size,
            "sound_touched": caught(spared),
            "cut_off_caught": caught([trace for trace in traces.development if trace.truncated]),
        }
        arrays = {"probe.mean": scale.mean, "probe.std": scale.std}
        fitted = Fitted(None, {"finish": contrast(concluding, going_on)}, arrays, {"threshold": threshold})
        chosen = calibration.gentlest_that_ends(replay, fitted, LADDER)
        return replace(fitted, alpha=chosen["alpha"], summary=summary | {"calibration": chosen})

    @classmethod
    def describe(cls, fitted: Fitted) -> str:
        caught, touched = ("{} of {}".format(*fitted.summary[key]) for key in ("cut_off_caught", "sound_touched"))
        return (
            f"{super().describe(fitted)} At similarity {fitted.settings['threshold']:.3f} its gate would fire in "
            f"{caught} cut-off and {touched} sound development traces."
        )

    def read(self, piece: Piece, step: str, signals: Mapping[Signal, Array], memory: list[Any]) -> Reading:
        return Reading(score=similarity(piece, signals[Signal.PROBE], self._scale, memory))

    def fires(self, history: History, open: bool) -> bool:
        return history.scores[-1] >= self.threshold or (open and not history.overran)

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get("finish")
