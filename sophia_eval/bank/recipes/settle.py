"""`settle`: try the answer now and then, give it once the model is sure, and until then steer its doubts."""

from math import prod
from typing import Annotated

from pydantic import Field, PositiveInt

from sophia_eval.bank.recipes.advance import Advance
from sophia_eval.bank.recipes.base import Alpha
from sophia_eval.method import Action, History, Trial
from sophia_eval.reasoning.steps import opens_with_doubt

_LONGEST_TRIAL = 24  # tokens


def confidence_in(trial: Trial) -> float:
    """The probability of its whole answer. The last token only ends that, which it can do in several ways."""
    return prod(trial.probabilities[:-1]) if 1 < len(trial.probabilities) < _LONGEST_TRIAL else 0.0


class Settle(Advance):
    """It has the states and the vectors of `advance`, but pushes only the choice of a marker, and no calculation."""

    class Settings(Advance.Settings):
        alpha: Alpha | None = 0.05  # the bank's own was calibrated for whole steps
        confidence: Annotated[float, Field(gt=0, le=1)] = 0.98
        spacing: PositiveInt = 96  # tokens from one trial to the next
        spacing_at_doubts: PositiveInt = 40
        share: Annotated[float, Field(gt=0, le=1)] = 0.6  # of the budget, after which it answers anyway

    name = "settle"
    about = "It steers doubts in a self-loop, tries the answer as it goes, and gives it with no write-up once sure."
    version = 1

    @property
    def writes_up(self) -> bool:
        return False

    def decide(self, history: History, open: bool) -> Action | None:
        if not history.tokens:  # the gate is replayed over a bank's traces, to find where it might push
            return super().decide(history, open)
        if self._must_answer(history):
            return Action(patch=False, answer=True)
        if self._trial_is_due(history):
            return Action(patch=False, trial_answer=True, trial_within=_LONGEST_TRIAL)
        return super().decide(history, open) if opens_with_doubt(history.marker) else None

    def act(self, history: History) -> Action:
        return Action(whole_step=True, once=True)

    def _must_answer(self, history: History) -> bool:
        if history.after_trial:
            return confidence_in(history.trials[-1]) > self.settings.confidence
        return history.overran or history.spent >= self.settings.share * history.limit

    def _trial_is_due(self, history: History) -> bool:
        spacing = self.settings.spacing_at_doubts if opens_with_doubt(history.marker) else self.settings.spacing
        return history.tokens - (history.trials[-1].at if history.trials else 0) >= spacing
