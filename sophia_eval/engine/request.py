"""What the engine is asked for, and what it gives back."""

from dataclasses import dataclass, field

from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.engine.controller import Policy
from sophia_eval.engine.load import Tokenizer
from sophia_eval.engine.sampling import Sampling
from sophia_eval.problems import prompt
from sophia_eval.records import Generation
from sophia_eval.states import Array
from sophia_eval.steps import StepRules
from sophia_eval.transcript import Piece


@dataclass(frozen=True)
class Arm:
    """One way to answer a request. Arms share all work until their tokens or patches differ."""

    policy: Policy | None = None
    sampling: Sampling = field(default_factory=Sampling)
    stop_at_gate: bool = False


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # the prefix counts; the model's context may lower it
    arms: tuple[Arm, ...] = (Arm(),)  # their policies share one bank
    question: str = ""  # what the embedder reads before the steps
    sample: str = ""  # seeds the random control and sampling
    stop: tuple[str, ...] = ()
    rules: StepRules = field(default_factory=StepRules)
    # A response to replay, unsteered. The gate fires at its last token, for `state`.
    prefix: list[int] = field(default_factory=list)
    state: int | None = None
    one_step: bool = False  # stop when the step after the prefix closes or overruns


@dataclass(frozen=True)
class Result:
    request: int
    arm: int
    generation: Generation
    token_ids: list[int]
    pieces: list[Piece]
    # With `record`: the residual at each piece's first token, and the mean of its unit residuals.
    firsts: Array | None = None  # [piece, layer, width]
    means: Array | None = None


def replay_request(tokenizer: Tokenizer, bank: Bank, prefix: Prefix, question: str) -> Request:
    """Decode the one step that follows a stored prefix."""
    return Request(
        tokenizer.chat(prompt(bank.dataset, question)),
        max_tokens=len(prefix.tokens) + room_for_a_step(bank.rules),
        question=question,
        sample=prefix.question_hash,
        rules=bank.rules,
        prefix=list(prefix.tokens),
        state=prefix.state,
        one_step=True,
    )


def room_for_a_step(rules: StepRules) -> int:
    """Tokens within which any step either closes or overruns."""
    return max(rules.thinking_cap, rules.plain_cap) + 64
