"""What an engine and a rollout hand each other in a turn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from sophia_eval.bank.store import Bank
from sophia_eval.method import Action, Signal
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.policy import Patch, Policy
from sophia_eval.steering.request import Request


class Vocabulary(Protocol):
    """What a rollout needs of a tokenizer."""

    @property
    def delimiters(self) -> Delimiters | None: ...
    @property
    def hidden(self) -> Mapping[int, str]: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, tokens: Sequence[int]) -> str: ...
    def spellings(self, word: str) -> tuple[int, ...]: ...
    def opened_by(self, prompt: Sequence[int]) -> Delimiters | None: ...


@dataclass
class Traits:
    """What all the rollouts of one model share."""

    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    context: int
    recommended: Sampling = field(default_factory=Sampling)
    architecture: str = ""
    spelled: dict[int, str] = field(default_factory=dict)  # for their transcripts
    _policies: dict[tuple[Arm, Bank | None], Policy] = field(default_factory=dict)

    def policy(self, arm: Arm, bank: Bank | None) -> Policy:
        if (arm, bank) not in self._policies:
            self._policies[arm, bank] = Policy(arm, bank, self.architecture)
        return self._policies[arm, bank]

    def policies(self, request: Request) -> list[Policy]:
        return [self.policy(arm, request.bank) for arm in request.arms]

    def signals(self, request: Request, policies: Sequence[Policy] | None = None) -> set[Signal]:
        """Those that these arms of a request need, or all of its arms."""
        wanted = {signal for each in policies or self.policies(request) for signal in each.method.reads}
        return wanted | {Signal.PROBE} if request.record else wanted


@dataclass(frozen=True)
class Need:
    """A vector that the engine must make before the next decision. Needs of one signal come in their text's order."""

    signal: Signal
    piece: int
    span: int  # its number among the needs of its signal
    end: int  # for PROBE: pool the response's tokens up to this one, from the end of the piece before
    text: str  # for FEATURE: the step to embed


class Draw(NamedTuple):
    """How one arm's next token is chosen."""

    sampling: Sampling
    bias: tuple[tuple[int, float], ...] = ()  # added to the logits of these tokens
    chance: float = 0.0  # uniform in [0, 1). It depends on the seed, the sample and the position alone


@dataclass(frozen=True)
class Decision:
    """What comes next for one arm. Arms with equal decisions stay on one line of text."""

    patch: Patch | None = None
    action: Action | None = None  # only one that writes or stops
    takes_back: bool = False  # the marker that has just been written
    keeps_all: bool = False  # an action that leaves the reasoning does so here, and not at the last piece's end
