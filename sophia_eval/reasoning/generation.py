"""What one generation leaves behind."""

from dataclasses import dataclass
from typing import Literal

# end: the model's own end of text. stop: a stop string, or a gate. budget: cut off.
# step: a replayed prefix's next step closed or overran.
Ending = Literal["end", "stop", "budget", "step"]


@dataclass(frozen=True, slots=True)
class Step:
    start: int  # characters of the response
    end: int
    tokens: int
    state: int | None = None
    fired: bool = False  # the gate fired as it opened, or within it
    steered: bool = False
    overran: bool = False
    repeat: bool = False  # by its text
    concludes: bool = False  # the model ended its reasoning with it


@dataclass(frozen=True, slots=True)
class Span:
    """A run of a response's tokens."""

    start: int  # characters
    end: int
    first: int  # tokens, among those that were kept
    tokens: int


@dataclass(frozen=True)
class Generation:
    """One response, with its steps and what the gate did in each."""

    text: str  # thinking and its delimiters included
    tokens: int  # as generated, the end-of-text token included
    steered_tokens: int
    ending: Ending
    thinking: bool
    steps: tuple[Step, ...]
    answer_start: int | None = 0  # in the text; None if thinking never ended
    # Formats 1 and 2 have none of these.
    thinking_tokens: int | None = None  # of `tokens`, those spent before its thinking ended
    prompt_tokens: int | None = None
    embedded_tokens: int | None = None  # those that the embedder read for it
    pushed: tuple[Span, ...] | None = None  # the tokens that were chosen under a patch

    @property
    def answer(self) -> str | None:
        """What follows the thinking, or None if thinking never ended."""
        return None if self.answer_start is None else self.text[self.answer_start :]

    @property
    def truncated(self) -> bool:
        return self.ending == "budget"

    @property
    def steered(self) -> float:
        return self.steered_tokens / self.tokens

    @property
    def repeated(self) -> float:
        return sum(step.repeat for step in self.steps) / len(self.steps)
