"""`deer`: at each "Wait", ask for a trial answer, and close the thinking if the model is sure of it."""

from collections.abc import Mapping
from statistics import fmean, geometric_mean
from typing import Annotated, Any

from pydantic import Field

from sophia_eval.method import Action, History, Method, Trial

CUE = "\n**Final Answer**\n\\boxed"
_MOST_TRIALS = 10
_CLOSER = "</think>"


class Deer(Method):
    name = "deer"
    about = 'DEER asks for a trial answer at each "Wait", and closes the thinking once the model is confident of it.'
    paper = "Yang et al., 2025, Dynamic Early Exit in Reasoning Models, arXiv:2504.15895"
    version = 2
    main_setting = "confidence"
    every_token = True

    class Settings(Method.Settings):
        confidence: Annotated[float, Field(gt=0, lt=1)] = 0.95
        share: Annotated[float, Field(gt=0, le=1)] = 0.6  # of the budget, after which the thinking is closed anyway
        strict: bool = False  # take the geometric mean, and accept only a trial that goes on to close the thinking

    @classmethod
    def defaults_for(cls, architecture: str) -> Mapping[str, Any]:
        """Its authors have a variant for Qwen3."""
        return {"strict": True, "share": 0.8} if architecture.startswith("qwen3") else {}

    def fires(self, history: History, open: bool) -> bool:
        if history.after_trial:
            return self._confident(history.trials[-1])
        return self._at_cap(history) or (history.marker.startswith("Wait") and len(history.trials) < _MOST_TRIALS)

    def act(self, history: History) -> Action:
        if history.after_trial or self._at_cap(history):
            return Action(close=True)
        return Action(trial=CUE, trial_until=_CLOSER * self.settings.strict)

    def _at_cap(self, history: History) -> bool:
        return history.tokens >= self.settings.share * history.limit

    def _confident(self, trial: Trial) -> bool:
        """The first token holds the opening brace, and does not count."""
        strict, answer = self.settings.strict, trial.probabilities[1:]
        if not answer or (strict and _CLOSER not in trial.text):
            return False
        return (geometric_mean if strict else fmean)(answer) > self.settings.confidence
