"""What every recipe is: the signals that it reads, how it is fitted, when its gate fires, and what it does then."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar

from sophia_eval.bank import calibration, health
from sophia_eval.bank.calibration import Replay
from sophia_eval.bank.splits import Observed, Splits
from sophia_eval.bank.store import Bank, Fitted, Reading
from sophia_eval.errors import SophiaError
from sophia_eval.reasoning.generation import Step
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.transcript import Piece


class Unsupported(SophiaError):
    """The traces, or a bank, do not have what a recipe needs."""


class Signal(Enum):
    """A vector that the engine makes for a recipe while the model decodes."""

    FEATURE = "feature"  # of each step that closes: Eq. 4, by the embedder
    PROBE = "probe"  # of each piece: the target's mean unit residual, just below the patched layers


@dataclass
class History:
    """What a gate may look at. It is asked when a step closes, and after each piece of a long step."""

    states: list[int] = field(default_factory=list)  # of the closed steps, for a recipe that reads states
    scores: list[float] = field(default_factory=list)  # of the pieces, for a recipe that scores them
    overran: bool = False  # the last piece collapsed, or took its step past the cap
    pieces: list[Piece] = field(default_factory=list)
    memory: list[Any] = field(default_factory=list)  # for `read` to append to. A gate must not need it

    @property
    def state(self) -> int | None:
        return self.states[-1] if self.states else None

    def add(self, piece: Piece, reading: Reading) -> None:
        self.states += [] if reading.state is None else [reading.state]
        self.scores += [] if reading.score is None else [reading.score]
        self.overran = piece.overran
        self.pieces.append(piece)

    def fork(self) -> "History":
        return History(**{name: copy.copy(value) for name, value in vars(self).items()})


@dataclass(frozen=True)
class Action:
    """What a gate does when it fires. Under the `greedy` condition it does nothing.

    Args:
        patch: Steer along `direction` until the gate is next asked. `random` and `negative` change only this.
        ban: Words that may not be written until then, in any case and with any edge punctuation.
        force: Text that is written next, as if by the model. Its tokens count.
        answer_within: End the reasoning with the last piece: drop what follows it, close any thinking, write `force`,
            and let the model finish that line in at most this many tokens. The dropped tokens count too.
        stop: End the response here.
        close: End the thinking with the last piece, as above, but let the model answer at any length.
        only_at: Patch just the tokens whose text holds this.
        whole_step: Take back the marker that has just been written, so that the patch also chooses how the step opens.
            The tokens that are taken back count.

    Example:
        >>> nudge = Action(patch=False, force=" I should now give my answer.")
    """

    patch: bool = True
    ban: tuple[str, ...] = ()
    force: str = ""
    answer_within: int | None = None
    stop: bool = False
    close: bool = False
    only_at: str = ""
    whole_step: bool = False


class BaseRecipe(ABC):
    """A whole method. Subclass it in a file of your own, and name it as `module:Class` to `build` and to `run`.

    `build` calls `fit`, and stores what it returns under the recipe's `name`. A subclass that overrides neither `fit`
    nor `read` uses what its parent has fitted, so it needs no new bank.

    Args:
        bank: The bank that holds what `fit` returned. That is `self.fitted`.
        target: The state to aim for, where the recipe `aims`.
        min_dwell: Steps in one state before the paper's gate fires.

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

    name: ClassVar[str]
    version: ClassVar[int] = 1  # of a built-in one. It rises with any change to what the method does
    signals: ClassVar[tuple[Signal, ...]] = ()
    aims: ClassVar[bool] = False
    goal: ClassVar[str] = "that closes and repeats no earlier one"  # finishes the sentence "A hit is a next step"
    starts_open: ClassVar[bool] = False  # it acts from the first token on, and not only from the first piece's end
    relative: ClassVar[bool] = True  # Eq. 9. If not, alpha times the direction is added as it is

    def __init__(self, bank: Bank, target: int | None = None, min_dwell: int = 2) -> None:
        if type(min_dwell) is not int or min_dwell < 1:
            raise SophiaError(f"min_dwell is {min_dwell!r}: give a whole number of steps, 1 or more")
        if (target is None) == self.aims:
            raise SophiaError("recipe goto needs a target state, and no other recipe takes one: give both or neither")
        owner = self.fitted_by().name
        if owner not in bank.recipes:
            why = bank.unsupported.get(owner, "it was built without it: name it to `build --recipe`")
            raise Unsupported(f"the bank has nothing for recipe {self.name}, because {why}")
        self.bank = bank
        self.fitted = bank.recipes[owner]
        self.target = target
        self.min_dwell = min_dwell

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
        return f"{cls.name}: {calibration.describe(fitted.summary.get('calibration', {'alpha': fitted.alpha}))}."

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

    def read(self, piece: Piece, step: str, signals: Mapping[Signal, Array], memory: list[Any]) -> Reading:
        """Reduce a piece to what the gate needs. A bank keeps these, so that any gate can be replayed without a model.

        `step` is the text of the step that the piece closes, or empty. `memory` starts empty for each response.
        """
        return Reading()

    @abstractmethod
    def fires(self, history: History, open: bool) -> bool:
        """Whether to act on what comes next. `open` is the last answer. It must depend on its arguments alone."""

    def act(self, history: History) -> Action:
        return Action()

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
        """The gate as the controller and the choice of prefixes both use it."""
        action = self.act(history) if self.fires(history, open) else None
        return None if action and action.patch and self.direction(history.state) is None else action

    def require_vector(self) -> None:
        if all(self.direction(state) is None for state in self.possible_states):
            aim = "" if self.target is None else f" with target {self.target}"
            raise Unsupported(
                f"the bank supports no vector for recipe {self.name}{aim}: choose another, or build from more traces"
            )
