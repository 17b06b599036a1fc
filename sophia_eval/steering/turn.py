"""What an engine and a rollout hand each other in a turn."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sophia_eval.bank.recipes import Action, BaseRecipe, Signal
from sophia_eval.bank.store import Bank
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.controller import Patch, Policy
from sophia_eval.steering.exits import Move
from sophia_eval.steering.request import Request


class Vocabulary(Protocol):
    """What a rollout needs of a tokenizer."""

    @property
    def delimiters(self) -> Delimiters | None: ...
    @property
    def hidden(self) -> Mapping[int, str]: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, tokens: Sequence[int]) -> str: ...
    def spellings(self, words: tuple[str, ...]) -> tuple[int, ...]: ...
    def opened_by(self, prompt: Sequence[int]) -> Delimiters | None: ...


@dataclass
class Setup:
    """What all the rollouts of one model share."""

    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    context: int
    _policies: dict[tuple[Arm, Bank], Policy] = field(default_factory=dict)

    def policies(self, request: Request) -> list[Policy | None]:
        """For each arm. They are made once, so that rows with the same direction have the same patch."""
        for arm in request.arms:
            if arm.recipe and request.bank and (arm, request.bank) not in self._policies:
                self._policies[arm, request.bank] = Policy(arm, request.bank)
        return [self._policies[arm, request.bank] if arm.recipe and request.bank else None for arm in request.arms]

    def signals(self, request: Request) -> set[Signal]:
        return signals_of(request, (policy.recipe for policy in self.policies(request) if policy))


def signals_of(request: Request, recipes: Iterable[BaseRecipe]) -> set[Signal]:
    wanted = {signal for recipe in recipes for signal in recipe.reads}
    return wanted | {Signal.PROBE} if request.record else wanted


@dataclass(frozen=True)
class Need:
    """A vector that the engine must make before the next decision. Needs of one signal come in their text's order."""

    signal: Signal
    piece: int
    span: int  # its number among the needs of its signal
    end: int  # for PROBE: pool the response's tokens up to this one, from the end of the piece before
    text: str  # for FEATURE: the step to embed


@dataclass(frozen=True)
class Draw:
    """How one arm's next token is chosen."""

    sampling: Sampling
    banned: tuple[int, ...] = ()
    chance: float = 0.0  # uniform in [0, 1). It depends on the seed, the sample and the position alone


@dataclass(frozen=True)
class Decision:
    """What comes next for one arm. Arms with equal decisions stay on one line of text."""

    patch: Patch | None = None
    action: Action | None = None  # only one that writes or stops
    move: Move | None = None
    takes_back: bool = False  # the marker that has just been written
