"""The interface of everything that acts while a model decodes: our baselines, the recipes, and a user's own method."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar

import pydantic

from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.transcript import Piece


class Signal(Enum):
    """Something that the engine computes for a method while the model decodes, because the method asks for it."""

    FEATURE = "feature"  # for each step that closes: its embedding by the embedder (Eq. 4). It needs a bank
    PROBE = "probe"  # for each piece: the target's mean unit residual, just below the patched layers. It needs a bank
    PROBABILITY = "probability"  # of each token that the model chooses, in `History.probabilities`


@pydantic.dataclasses.dataclass(frozen=True)
class Reading:
    """What a method makes of one piece: the state of a step that has closed, a score, or neither."""

    state: pydantic.NonNegativeInt | None = None
    score: pydantic.FiniteFloat | None = None


@dataclass(frozen=True)
class Trial:
    """What the model wrote after the cue of a trial, and the probability of each of those tokens."""

    text: str = ""
    probabilities: tuple[float, ...] = ()
    at: int = 0  # how many tokens the response had when the trial began


@dataclass
class History:
    """The response so far, as a gate sees it. It is asked when a step closes, and after each piece of a long one."""

    states: list[int] = field(default_factory=list)  # of the closed steps, for a method that reads states
    scores: list[float] = field(default_factory=list)  # of the pieces, for a method that scores them
    overran: bool = False  # the last piece collapsed, or took its step past the cap
    pieces: list[Piece] = field(default_factory=list)
    memory: list[Any] = field(default_factory=list)  # for `read` to append to. A gate must not need it
    # The rest are known only while the model decodes, and not when a recipe's gate is replayed over a bank's traces.
    tokens: int = 0  # in the response so far
    spent: int = 0  # those, and the ones that were dropped or taken back
    limit: int = 0  # the most tokens that the response may take
    marker: str = ""  # how the next step opens, if a step has just closed
    probabilities: list[float] = field(default_factory=list)  # for a method with `Signal.PROBABILITY`
    trials: list[Trial] = field(default_factory=list)
    after_trial: bool = False  # the last of those has just ended

    @property
    def state(self) -> int | None:
        """That of the last step that closed."""
        return self.states[-1] if self.states else None

    def add(self, piece: Piece, reading: Reading) -> None:
        self.states += [] if reading.state is None else [reading.state]
        self.scores += [] if reading.score is None else [reading.score]
        self.overran = piece.overran
        self.pieces.append(piece)


@dataclass(frozen=True)
class Action:
    """What a method does when its gate fires. Every token that is forced, dropped or taken back counts.

    Args:
        patch: For a recipe, steer along its `direction` until the gate is next asked. The controls change only this.
        ban: Words that may not be written until then, in any case and with any edge punctuation.
        force: Text that is written next, as if by the model.
        answer_within: End the reasoning: drop what follows the last piece, close any thinking, write `force`, and let
            the model finish that line in at most this many tokens.
        stop: End the response here.
        close: End the thinking as above, but let the model answer at any length.
        only_at: Patch just the tokens that complete this text.
        once: Patch just the next token.
        whole_step: Take back the marker that has just been written, so that the patch also chooses how the step opens.
        bias: For some words, a number that is added to the logits of their tokens until the gate is next asked.
        answer: As `answer_within`, with the benchmark's own prompt for an answer in place of `force`.
        trial: Write this cue, let the model go on, and then take it all back. The gate is asked again at once.
        trial_answer: A trial whose cue closes any thinking, and prompts for the answer as `answer` would.
        trial_within: The most tokens that the model may write in a trial.
        trial_until: The text that ends a trial. By default, a trial ends when its braces have closed.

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
    bias: Mapping[str, float] = field(default_factory=dict, hash=False)
    answer: bool = False
    trial: str = ""
    trial_within: int = 20
    trial_until: str = ""
    trial_answer: bool = False
    once: bool = False

    @property
    def tries(self) -> bool:
        return bool(self.trial) or self.trial_answer

    @property
    def ends_reasoning(self) -> bool:
        return self.close or self.answer or self.answer_within is not None


class Method:
    """A way to act on a response while the model writes it. As it stands, it does nothing: that is greedy decoding.

    Subclass it in a file of your own, and name it as `module:Class` to `--baselines` or to `condition=`. It needs no
    bank. A method that is also fitted to traces, and steers, is a `sophia_eval.bank.recipes.BaseRecipe`.

    Args:
        settings: Values for the fields of its nested class `Settings`. They become `self.settings`.

    Example:
        >>> class ThirdWait(Method):
        ...     name = "third-wait"
        ...
        ...     class Settings(Method.Settings):
        ...         waits: int = 3
        ...
        ...     def read(self, piece, step, signals, memory):
        ...         return Reading(score=step.lstrip().startswith("Wait"))
        ...
        ...     def fires(self, history, open):
        ...         return sum(history.scores) >= self.settings.waits
        ...
        ...     def act(self, history):
        ...         return Action(close=True)
        >>> ThirdWait(waits=5).settings.waits
        5
    """

    class Settings(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
        """A pydantic model. Each field can be given on the command line and in `--model_args`, and be swept."""

    settings: Any
    name: ClassVar[str] = "greedy"
    about: ClassVar[str] = "The model with no intervention."  # one sentence, which a leaderboard shows
    paper: ClassVar[str] = ""  # where it was published, as a citation
    version: ClassVar[int] = 1  # of a built-in method. It rises with any change to what the method does
    main_setting: ClassVar[str] = ""  # the one that may follow a colon, as in `budget:256`
    signals: ClassVar[tuple[Signal, ...]] = ()
    thinks: ClassVar[bool] = True  # if not, the model is prompted with its thinking switched off
    starts_open: ClassVar[bool] = False  # it acts from the first token on, and not only from the first piece's end
    every_token: ClassVar[bool] = False  # its gate is asked after every token, and what it ends keeps all of them

    def __init__(self, **settings: Any) -> None:
        self.settings = self.checked(settings)

    @classmethod
    def checked(cls, settings: Mapping[str, Any]) -> Any:
        """These values as its `Settings`."""
        try:
            return cls.Settings(**settings)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0]) if fault["loc"] else "settings"
            if fault["type"] == "extra_forbidden":
                require_choice(f"setting of {cls.name}", name, cls.Settings.model_fields or ["none"])
            given = f"is {settings[name]!r}" if name in settings else "is missing"
            raise SophiaError(f"the {name} of {cls.name} {given} ({fault['msg']}): give a sound one") from None

    @classmethod
    def defaults_for(cls, architecture: str) -> Mapping[str, Any]:
        """Settings whose defaults depend on the model, by its `model_type` in transformers."""
        return {}

    @property
    def reads(self) -> tuple[Signal, ...]:
        return self.signals

    @property
    def writes_up(self) -> bool:
        """If not, a model that closes its thinking is prompted for the answer, in place of a written solution."""
        return True

    def prompt(self, text: str) -> str:
        """The user's last message as this method would send it."""
        return text

    def sampling(self, recommended: Mapping[str, float]) -> Mapping[str, Any]:
        """The sampling settings that it changes, such as `temperature`. `recommended` are those of the model."""
        return {}

    def read(self, piece: Piece, step: str, signals: Mapping[Signal, Array], memory: list[Any]) -> Reading:
        """Reduce a piece to what the gate needs. It finds the results in `history.states` and `history.scores`.

        `step` is the text of the step that the piece closes, or empty. `memory` starts empty for each response.
        """
        return Reading()

    def fires(self, history: History, open: bool) -> bool:
        """The gate: whether to act on what comes next. `open` is its last answer. It must depend on these two alone."""
        return False

    def act(self, history: History) -> Action:
        """What to do when the gate fires."""
        return Action()

    def decide(self, history: History, open: bool) -> Action | None:
        return self.act(history) if self.fires(history, open) else None
