"""`conclude`: push later thinking towards the manner of a last step, and close it once the answer has settled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sophia_eval.bank import calibration
from sophia_eval.bank.calibration import Replay
from sophia_eval.bank.recipes.base import BaseRecipe, Unsupported
from sophia_eval.bank.splits import Observed, Splits
from sophia_eval.bank.store import Fitted
from sophia_eval.method import Action, History, Reading, Signal
from sophia_eval.reasoning.generation import Step
from sophia_eval.reasoning.states import Array, Scale
from sophia_eval.reasoning.steps import opens_with_doubt
from sophia_eval.reasoning.transcript import Piece

LADDER = (0.0125, 0.02, 0.03, 0.04)
EARLY = 0.1  # the share of right development traces that may pass the threshold before they have stated their answer
_SUPPORT = 5  # traces, for the direction and for each side of the probe
_PROBE_FREEDOM = 0.001  # scikit-learn's C: there are more dimensions than steps


def last_step_minus_rest(trace: Observed) -> Array:
    """Of mean unit residuals [layer, width], each token counting once."""
    sizes = np.array([piece.end - piece.start for piece in trace.pieces])
    last = np.array([piece.step == trace.pieces[-1].step for piece in trace.pieces])
    weights = sizes * last / max(sizes[last].sum(), 1) - sizes * ~last / max(sizes[~last].sum(), 1)
    return np.einsum("p,plw->lw", weights, trace.means())


def markers(trace: Observed) -> tuple[Array, Array]:
    """At each marker of a right trace: the probe of the piece before, and whether a step has yet stated the answer."""
    closing = [at for at, piece in enumerate(trace.pieces[:-1]) if piece.closes]
    settled = trace.first_right_step()
    return trace.probes()[closing], np.array([trace.pieces[at].step >= settled for at in closing], bool)


def fit_probe(traces: Sequence[Observed]) -> tuple[Array, float] | None:
    """The weights and the bias of a logistic regression for "the answer has settled". Each trace counts once."""
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    probes, labels = zip(*map(markers, traces), strict=True) if traces else ((), ())
    if min(sum(each.any() for each in labels), sum(not each.all() for each in labels)) < _SUPPORT:
        return None
    rows, weights = np.concatenate(probes), np.concatenate([np.full(len(each), 1 / len(each)) for each in labels])
    scale = Scale.fit(rows)
    with threadpool_limits(1):  # threads add in any order, and a bank must come out the same each time
        model = LogisticRegression(C=_PROBE_FREEDOM, max_iter=1000)
        model.fit(scale(rows), np.concatenate(labels), weights / weights.mean())
    slope = model.coef_[0] / scale.std
    return slope, float(model.intercept_[0] - slope @ scale.mean)


def lowest_threshold(traces: Sequence[Observed], slope: Array, bias: float) -> float:
    """In log-odds, and never below even: one that at most the share `EARLY` of these traces pass too early."""
    peaks = sorted(max(probes[~settled] @ slope + bias, default=-np.inf) for probes, settled in map(markers, traces))
    return max(float(peaks[-1 - int(len(peaks) * EARLY)]) + 1e-4, 0.0)


class Conclude(BaseRecipe):
    """It also closes thinking that has overrun, so that no response is lost to the push. It needs no embedder."""

    name = "conclude"
    about = "It pushes later thinking towards a conclusion, and closes it once a probe finds the answer settled."
    version = 2
    signals = (Signal.PROBE,)
    goal = "with which the model itself ends its reasoning"

    @classmethod
    def fit(cls, traces: Splits, replay: Replay) -> Fitted:
        ended, development = (
            [trace for trace in some if not trace.truncated and len(trace.steps) > 1]
            for some in (traces.fit, traces.development)
        )
        if len(ended) < _SUPPORT:
            raise Unsupported(
                f"it needs {_SUPPORT} traces of several steps that end, and has {len(ended)}: collect more"
            )
        fitted = Fitted(None, {"conclude": np.mean([last_step_minus_rest(trace) for trace in ended], axis=0)})
        right = [trace for trace in development if trace.correct]
        if len(right) >= _SUPPORT and (probe := fit_probe([trace for trace in ended if trace.correct])):
            settings = {"bias": probe[1], "threshold": lowest_threshold(right, *probe)}
            fitted = replace(fitted, arrays={"settled": probe[0]}, settings=settings)
        chosen = calibration.strongest_safe(replay, fitted, LADDER)
        return replace(fitted, alpha=chosen["alpha"], summary={"traces": len(ended), "calibration": chosen})

    @classmethod
    def describe(cls, fitted: Fitted) -> str:
        if not fitted.settings:
            return f"{super().describe(fitted)} Too few traces are right for a probe, so it closes only overruns."
        return f"{super().describe(fitted)} Its threshold for early markers is {fitted.settings['threshold']:.2f}."

    def read(self, piece: Piece, step: str, signals: Mapping[Signal, Array], memory: list[Any]) -> Reading:
        """The score is how far the probe is past its threshold."""
        if not (settings := self.fitted.settings):
            return Reading(score=-1.0)
        odds = float(signals[Signal.PROBE] @ self.fitted.arrays["settled"]) + settings["bias"]
        return Reading(score=odds - settings["threshold"])

    def fires(self, history: History, open: bool) -> bool:
        opens = self._past_first_working(history) and not self._mid_working(history)
        return open or opens or self.act(history).close

    def act(self, history: History) -> Action:
        """A marker within the first working must pass the threshold. After that, even odds are enough."""
        slack = self.fitted.settings.get("threshold", 0.0) if self._past_first_working(history) else 0.0
        settled = bool(history.pieces) and history.pieces[-1].closes and history.scores[-1] + slack >= 0
        return Action(close=(settled and not self._mid_working(history)) or history.overran)

    def _mid_working(self, history: History) -> bool:
        """The thinking goes on with a word such as "So". To start pushing or to close there spoils calculations."""
        return bool(self.bank.delimiters and history.marker) and not opens_with_doubt(history.marker)

    def _past_first_working(self, history: History) -> bool:
        """Half a piece. A push before that makes the model commit to its first reading of the question."""
        length = self.bank.rules.piece(thinking=bool(self.bank.delimiters)) // 2
        return bool(history.pieces) and history.pieces[-1].end >= length

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get("conclude")

    def hit(self, state: int | None, step: Step) -> bool:
        return step.concludes
