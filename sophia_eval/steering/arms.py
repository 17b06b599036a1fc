"""One way to answer a question, as plain data. A run is a list of these."""

import math
from dataclasses import dataclass, field

from sophia_eval.errors import SophiaError


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy. The settings mean what they do in transformers' `generate`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        sound = 0 <= self.temperature < math.inf and 0 < self.repetition_penalty < math.inf
        if not (sound and self.top_k >= 0 and 0 < self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise SophiaError(
                "sampling settings out of range: temperature and top_k are 0 or more, "
                "top_p and min_p at most 1, and repetition_penalty above 0"
            )


@dataclass(frozen=True)
class Arm:
    """The arms of a request share all work until their tokens or patches differ.

    Args:
        condition: One of the four conditions, or a baseline.
        recipe: A recipe's name, or `module:Class`. With None there is no gate.
        alpha, layers, seed: In place of the bank's.
        target, min_dwell: For the recipe.
        sampling: How tokens are chosen.
        label: Tells apart the arms of a sweep, which share a condition.
        setting: The cap on thinking for `budget`, and the confidence at which `deer` exits.

    Example:
        >>> [Arm("sophia", "finish", alpha, label=f"alpha {alpha}").name for alpha in (0.01, 0.02)]
        ['alpha 0.01', 'alpha 0.02']
    """

    condition: str = "greedy"
    recipe: str | None = None
    alpha: float | None = None
    layers: tuple[int, ...] | None = None
    seed: int | None = None
    target: int | None = None
    min_dwell: int = 2
    sampling: Sampling = field(default_factory=Sampling)
    label: str = ""
    setting: float | None = None

    @property
    def name(self) -> str:
        return self.label or self.condition
