"""`gguf`: somebody else's control vector, added to all of the reasoning as llama.cpp adds it."""

from sophia_eval.bank.calibration import Replay
from sophia_eval.bank.recipes.base import BaseRecipe, Unsupported
from sophia_eval.bank.splits import Splits
from sophia_eval.bank.store import Fitted
from sophia_eval.method import History
from sophia_eval.reasoning.states import Array


class ControlVector(BaseRecipe):
    name = "gguf"
    about = "A control vector from a GGUF file, added to all of the reasoning."
    starts_open = True
    relative = False

    @classmethod
    def fit(cls, traces: Splits, replay: Replay) -> Fitted:
        raise Unsupported("it is not fitted: give a FILE.gguf as the bank")

    def fires(self, history: History, open: bool) -> bool:
        return True

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get(self.name)
