"""`seal` (Chen et al., 2025): at each break between paragraphs of reasoning, push from doubt towards execution."""

import re
from dataclasses import replace

import numpy as np

from sophia_eval.bank import calibration
from sophia_eval.bank.calibration import Replay
from sophia_eval.bank.moves import Pool
from sophia_eval.bank.recipes.base import BaseRecipe, Unsupported
from sophia_eval.bank.recipes.paper import contrast
from sophia_eval.bank.splits import Splits
from sophia_eval.bank.store import Fitted
from sophia_eval.method import Action, History
from sophia_eval.reasoning.generation import Step
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.steps import PARAGRAPH_BREAK

LADDER = (1.0, 2.0, 4.0)  # its authors use the first
_MOST_TRACES = 64  # each is read once more
_SUPPORT = 5  # breaks in each pool
_REFLECTION = re.compile(r"^wait|verify|make sure|hold on|think again|'s (in)?correct|let me check|seems right")
_TRANSITION = re.compile(r"^alternatively|think differently|another (way|approach|method|solution|strategy|technique)")


def layer(depth: int) -> int:
    """Whose output it patches. Its authors add to the input of layer 55 of 64, and of layer 20 of 28."""
    return (55 if depth == 64 else round(depth * 20 / 28)) - 1


def executes(paragraph: str) -> bool:
    """Whether it neither reflects on what came before, nor turns to another way."""
    text = paragraph.strip().lower()
    return not (_REFLECTION.search(text) or _TRANSITION.search(text))


class Seal(BaseRecipe):
    """It has no gate, and adds its vector unscaled, at one layer."""

    name = "seal"
    about = "SEAL adds a vector at each break between paragraphs, which favours execution over reflection."
    paper = "Chen et al., 2025, SEAL, arXiv:2504.07986"
    version = 2
    starts_open = True
    relative = False
    goal = "with which the model itself ends its reasoning"

    @classmethod
    def fit(cls, traces: Splits, replay: Replay) -> Fitted:
        if layer(traces.depth) not in traces.layers:
            raise Unsupported(
                f"it patches layer {layer(traces.depth)}, which the bank does not cover: give it a bank of its own"
            )
        pools = {True: Pool(), False: Pool()}
        for paragraph, residual in traces.paragraphs(traces.fit[:_MOST_TRACES]):
            pools[executes(paragraph)] += Pool(1, residual.astype(np.float64))
        counts = {"executing": pools[True].size, "doubting": pools[False].size}
        if min(counts.values()) < _SUPPORT:
            raise Unsupported(
                f"it needs {_SUPPORT} paragraphs that execute and as many that doubt, "
                f"and has {pools[True].size} and {pools[False].size}: collect more traces"
            )
        fitted = Fitted(None, {"seal": contrast(pools[True], pools[False])}, settings={"layer": layer(traces.depth)})
        chosen = calibration.shortest_safe(replay, fitted, LADDER)
        return replace(fitted, alpha=chosen["alpha"], summary=counts | {"calibration": chosen})

    @property
    def layers(self) -> tuple[int, ...]:
        return (self.fitted.settings["layer"],)

    def fires(self, history: History, open: bool) -> bool:
        return True

    def act(self, history: History) -> Action:
        return Action(only_at=PARAGRAPH_BREAK)

    def direction(self, state: int | None) -> Array | None:
        return self.fitted.vectors.get("seal")

    def hit(self, state: int | None, step: Step) -> bool:
        return step.concludes
