from dataclasses import replace

import numpy as np

from sophia_eval.bank import calibration
from sophia_eval.bank.recipes import BaseRecipe, Fitted, Reading, Signal


class Late(BaseRecipe):
    name = "late"
    signals = (Signal.PROBE,)

    @classmethod
    def fit(cls, traces, replay):
        long = [trace for trace in traces.fit if len(trace.pieces) > 1]
        halves = [np.array_split(trace.probes(), 2) for trace in long]
        probe = np.mean([second.mean(0) - first.mean(0) for first, second in halves], axis=0)
        vector = np.mean([trace.means()[-1] - trace.means()[:-1].mean(0) for trace in long], axis=0)
        threshold = float(np.median(np.concatenate([trace.probes() @ probe for trace in traces.development])))
        fitted = Fitted(None, {"late": vector}, {"late.probe": probe}, {"threshold": threshold})
        chosen = calibration.strongest_safe(replay, fitted, ladder=(0.01, 0.02, 0.04))
        return replace(fitted, alpha=chosen["alpha"], summary={"calibration": chosen})

    def read(self, piece, step, signals, memory):
        return Reading(score=float(signals[Signal.PROBE] @ self.fitted.arrays["late.probe"]))

    def fires(self, history, open):
        return not history.overran and history.scores[-1] > self.fitted.settings["threshold"]

    def direction(self, state):
        return self.fitted.vectors["late"]
