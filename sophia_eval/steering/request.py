"""What an engine is asked for, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sophia_eval.bank.presets import probe_layer
from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.errors import SophiaError
from sophia_eval.method import Reading
from sophia_eval.problems.benchmark import BOXED_CUE, Prompt
from sophia_eval.reasoning.generation import Generation
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.reasoning.transcript import Piece
from sophia_eval.steering.arms import Arm, Sampling


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # the prefix counts; the model's context may lower it
    arms: tuple[Arm, ...] = (Arm(),)
    bank: Bank | None = None  # for the arms that have a recipe
    question: str = ""  # what the embedder reads before the steps
    sample: str = ""  # seeds the random control and sampling
    stop: tuple[str, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)  # of every arm whose method does not change it
    cue: str | None = BOXED_CUE  # what prompts for a short answer that the benchmark can read, if anything does
    posed: Prompt = ""  # what the prompt was rendered from, for a method that changes it
    thinking: bool | None = True  # and how the template's switch was set
    record: tuple[int, ...] = ()  # layers whose residuals the result holds. All requests of one call share them
    prefix: list[int] = field(default_factory=list)  # the start of the response, unsteered. It ends with a piece
    fires: bool = False  # the gate is known to fire there, for `state`, so rounding cannot leave it shut
    state: int | None = None
    readings: Sequence[Reading] = ()  # what the recipe makes of the prefix's pieces, where that is known
    one_step: bool = False  # stop when the step after the prefix closes or overruns
    expected: Sequence[int] = ()  # a response that this one may resemble. It can save time, and changes no result

    @classmethod
    def after(cls, prefix: Prefix, prompt: list[int], bank: Bank, fires: bool = True) -> "Request":
        """For the one step that follows a hit-rate prefix, under vectors that have not seen its question."""
        return cls(
            prompt,
            len(prefix.tokens) + bank.rules.longest_step,
            bank=bank.blind_to(prefix.question_hash),
            question=prefix.question or "",
            sample=prefix.question_hash,
            prefix=list(prefix.tokens),
            fires=fires,
            state=prefix.state,
            readings=prefix.readings,
            one_step=True,
        )

    def limit(self, context: int) -> int:
        """The most tokens in its response."""
        return min(self.max_tokens, context - len(self.prompt))

    def again(self, turn: int) -> "Request":
        """The same question with other random numbers. Turn 0 is this one."""
        return replace(self, sample=f"{self.sample}/{turn}") if turn else self

    @property
    def rules(self) -> StepRules:
        return self.bank.rules if self.bank else StepRules()

    @property
    def probe(self) -> int:
        return probe_layer(self.bank.layers) if self.bank else self.record[0]


@dataclass(frozen=True)
class Pooled:
    """The vectors of some spans of tokens: [span, layer, width], or [span, width] for final hidden states."""

    firsts: Array  # at each span's first token
    lasts: Array  # at its last, where the model chooses how the next span opens
    means: Array  # Eq. 4, or the mean of residuals that are each scaled to length one
    windows: int = 1  # how many times the text had to start again, to fit the model's context


@dataclass(frozen=True)
class Result:
    request: int
    arm: int
    generation: Generation
    token_ids: list[int]
    pieces: list[Piece]
    residuals: Pooled | None = None  # by piece, on the layers that the request records


def require_room(length: int, context: int, sample: str = "") -> None:
    if not 0 < length < context:
        raise SophiaError(
            f"question {sample or 'without a name'} takes {length} tokens of a context of {context}, "
            "and questions are never cut: use a model with a longer context, or leave it out"
        )
