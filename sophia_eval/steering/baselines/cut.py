"""`cut`: where a recipe would steer, stop reasoning and ask for the answer."""

from collections.abc import Mapping
from typing import Any

from sophia_eval.method import Action, History, Method, Reading, Signal
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.transcript import Piece


class Cut(Method):
    """It borrows a recipe's gate, so it is named after that recipe, as in `paper/cut`."""

    name = "cut"
    about = "It stops the reasoning where the recipe's gate fires, and prompts for the answer."

    def __init__(self, gate: Method) -> None:
        super().__init__()
        self._gate = gate

    @property
    def reads(self) -> tuple[Signal, ...]:
        return self._gate.reads

    def read(self, piece: Piece, step: str, signals: Mapping[Signal, Array], memory: list[Any]) -> Reading:
        return self._gate.read(piece, step, signals, memory)

    def fires(self, history: History, open: bool) -> bool:
        return self._gate.decide(history, open) is not None

    def act(self, history: History) -> Action:
        return Action(answer=True)
