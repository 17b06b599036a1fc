"""What every recipe is: the signals that it reads, how it is fitted, when its gate fires, and what it does then."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, NonNegativeInt

from sophia_eval.bank import calibration, health
from sophia_eval.bank.calibration import Replay
from sophia_eval.bank.presets import parse_layers
from sophia_eval.bank.splits import Observed, Splits
from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.errors import SophiaError
from sophia_eval.method import Action, History, Method, Signal
from sophia_eval.reasoning.generation import Step
from sophia_eval.reasoning.states import Array


class Unsupported(SophiaError):
    """The traces, or a bank, do not have what a recipe needs."""


def _as_layers(value: Any) -> Any:
    return parse_layers(value) if isinstance(value, str | int) else value


def _as_number(value: Any) -> Any:
    return str(value) if isinstance(value, bool) else value  # True is not 1.0


Alpha = Annotated[float, BeforeValidator(_as_number)]


class BaseRecipe(Method, ABC):
    """A method that is fitted to traces, and steers. Name yours as `module:Class` to `build` and to `run`.

    `build` calls `fit`, and stores what it returns under the recipe's `name`. A subclass that overrides neither `fit`
    nor `read` uses what its parent has fitted, so it needs no new bank.

    Args:
        bank: The bank that holds what `fit` returned. That is `self.fitted`.
        settings: Values for the fields of `Settings`.

    Example:
        >>> class Impatient(BaseRecipe):
        ...     name = "impatient"
        ...
        ...     @classmethod
        ...     def fit(cls, traces, replay):
        ...         return Fitted(0.0, settings={"steps": max(len(trace.steps) for trace in traces.fit) // 2})
        ...
        ...     def fires(self, history, open):
        ...         return history.pieces[-1].step > self.fitted.settings["steps"]
        ...
        ...     def act(self, history):
        ...         return Action(patch=False, force="\\\\boxed{", answer_within=16)
    """

    class Settings(Method.Settings):
        alpha: Alpha | None = None  # the strength. By default, the bank's
        layers: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_as_layers)] | None = None
        seed: int | None = None  # of the random control

    name = ""
    goal: ClassVar[str] = "that closes and repeats no earlier one"  # finishes the sentence "A hit is a next step"
    relative: ClassVar[bool] = True  # Eq. 9. If not, alpha times the direction is added as it is

    def __init__(self, bank: Bank, **settings: Any) -> None:
        super().__init__(**settings)
        owner = self.fitted_by().name
        if owner not in bank.recipes:
            why = bank.unsupported.get(owner, "it was built without it: name it to `build --recipe`")
            raise Unsupported(f"the bank has nothing for recipe {self.name}, because {why}")
        self.bank = bank
        self.fitted = bank.recipes[owner]

    def on(self, bank: Bank) -> Self:
        """The same recipe and settings, with another bank."""
        return type(self)(bank, **self.settings.model_dump())

    @classmethod
    def fitted_by(cls) -> type["BaseRecipe"]:
        """The class whose part of a bank this one uses."""
        return next(kind for kind in cls.__mro__ if {"fit", "read"} & vars(kind).keys())

    @classmethod
    def signals_under(cls, options: Mapping[str, Any]) -> tuple[Signal, ...]:
        """For a recipe whose signals depend on the flags of `build`. It keeps such a flag in its fitted `settings`."""
        return cls.signals

    @property
    def reads(self) -> tuple[Signal, ...]:
        return self.signals_under(self.fitted.settings)

    @classmethod
    @abstractmethod
    def fit(cls, traces: Splits, replay: Replay) -> Fitted:
        """All that the recipe needs stored. Raise `Unsupported` if the traces cannot give it."""

    @classmethod
    def refit(cls, fitted: Fitted, traces: Sequence[Observed]) -> dict[str, Array]:
        """Its vectors again, from other traces. Define it beside `fit`, and every trace can give hit-rate prefixes.

        Each is then scored by vectors that have not seen its question. Without it, only held-out traces give any.
        """
        return {}

    @classmethod
    def describe(cls, fitted: Fitted) -> str:
        """What `build` prints about it."""
        found = fitted.summary.get("calibration")
        return f"{cls.name}: {calibration.describe(found) if found else f'alpha {fitted.alpha}'}."

    @property
    def layers(self) -> tuple[int, ...]:
        """Those that it patches, unless the user chooses others."""
        return self.bank.layers

    @property
    def states(self) -> Sequence[int]:
        """Those that `read` can give."""
        return ()

    @property
    def possible_states(self) -> Sequence[int | None]:
        """Where the gate may fire: None alone, for a recipe without states."""
        return self.states or (None,)

    @abstractmethod
    def fires(self, history: History, open: bool) -> bool:
        """The gate. A bank keeps what `read` gave for its traces, so that a gate can be replayed without a model."""

    def direction(self, state: int | None) -> Array | None:
        """[layer, width] over the bank's layers, at any scale. With None, a gate that would patch stays shut."""
        return None

    def global_direction(self) -> Array | None:
        """One direction for all states, which the control `global` uses in place of each state's own."""
        return None

    def cautions(self) -> list[str]:
        """Why each of its directions that may be noise is in doubt."""
        directions = {state: self.direction(state) for state in self.possible_states}
        support = self.fitted.summary.get("vectors", {})
        return [
            f"{'its vector' if state is None else f'C{state}'} {caution}"
            for state, direction in directions.items()
            for name, vector in self.fitted.vectors.items()
            if vector is direction and name in support and (caution := health.caution(support[name]))
        ]

    def hit(self, state: int | None, step: Step) -> bool:
        """Whether a step that closed after a prefix in `state` is what the steering was for."""
        return not step.repeat

    def decide(self, history: History, open: bool) -> Action | None:
        action = super().decide(history, open)
        return None if action and action.patch and self.direction(history.state) is None else action

    def require_vector(self) -> None:
        if all(self.direction(state) is None for state in self.possible_states):
            aim = f":{getattr(self.settings, self.main_setting)}" if self.main_setting else ""
            raise Unsupported(
                f"the bank supports no vector for recipe {self.name}{aim}: choose another, or build from more traces"
            )
