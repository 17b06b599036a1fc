"""What one generation leaves behind."""

from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from sophia_eval.steps import final_text

CONDITIONS = ("greedy", "random", "negative", "sophia")
BASELINES = ("penalty", "sampling", "nowait", "cut")

# end: the model's own end of text. stop: a stop string. budget: cut off.
# step: a replayed prefix's next step closed or overran. gate: stopped where the gate fired.
Ending = Literal["end", "stop", "budget", "step", "gate"]


@dataclass(frozen=True)
class ModelId:
    name: str  # a hub id, or `local:` and a folder's name
    fingerprint: str  # of the weights
    revision: str | None = None


@dataclass(frozen=True)
class Step:
    start: int  # characters of the response
    end: int
    tokens: int
    state: int | None = None
    fired: bool = False  # the gate fired as it opened, or within it
    steered: bool = False
    overran: bool = False
    repeat: bool = False  # by its text


@dataclass(frozen=True)
class Generation:
    text: str  # thinking and its delimiters included
    tokens: int  # as generated, the end-of-text token included
    steered_tokens: int
    ending: Ending
    thinking: bool
    steps: tuple[Step, ...]

    @property
    def answer(self) -> str | None:
        """What follows the thinking, or None if thinking never ended."""
        return final_text(self.text, self.thinking)

    @property
    def truncated(self) -> bool:
        return self.ending == "budget"

    @property
    def steered(self) -> float:
        return self.steered_tokens / self.tokens

    @property
    def repeated(self) -> float:
        return sum(step.repeat for step in self.steps) / len(self.steps)


GENERATION = TypeAdapter(Generation)
