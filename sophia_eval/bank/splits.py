"""The traces that a recipe is fitted on, split by question before anything is fitted."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sophia_eval.hashing import digest
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.steps import StepRules, repeats
from sophia_eval.reasoning.transcript import Piece

ROLES = ("fit", "development", "held_out")
ENOUGH_CORRECT = 10
_WITHIN_CAP = 0.99  # the share of traces whose sound steps must all fit the cap


@dataclass
class Observed:
    """One trace, reduced to what fitting needs. Its arrays stay on disk until they are asked for."""

    number: int
    key: str  # of its question
    correct: bool | None
    truncated: bool
    thinking: bool
    tokens: int
    pieces: list[Piece]
    steps: list[str]
    features: Callable[[], Array]  # [step, embedder's width]: Eq. 4, for a recipe that reads Signal.FEATURE
    probes: Callable[[], Array]  # [piece, width]: the mean unit residual at the probe layer
    firsts: Callable[[], Array]  # [piece, layer, width]: the residual at the first token, on the patched layers
    lasts: Callable[[], Array]  # [piece, layer, width]: the residual at the last token, which chooses the next marker
    means: Callable[[], Array]  # [piece, layer, width]: the mean unit residual there
    first_right_step: Callable[[], int]  # of a right trace: the first that, read alone, gives the gold answer

    @property
    def repeats(self) -> list[bool]:
        return repeats(self.steps)


@dataclass(frozen=True)
class Splits:
    """Fit on `fit`, and choose settings on `development`. `held_out` is only for reporting."""

    fit: Sequence[Observed]
    development: Sequence[Observed]
    held_out: Sequence[Observed]
    options: Mapping[str, Any] = field(default_factory=dict)  # the flags of `build`, such as `seed` and `alpha`
    layers: tuple[int, ...] = ()  # those that the bank's vectors cover
    depth: int = 0  # how many the model has
    # Reads traces again, for each paragraph's text and the residual [layer, width] at the blank line before it.
    paragraphs: Callable[[Sequence[Observed]], Iterable[tuple[str, Array]]] = lambda traces: ()


def split_questions(keys: Iterable[str], seed: int) -> dict[str, tuple[str, ...]]:
    """Three fifths to fit, a fifth to calibrate, a fifth held out. Traces of one question stay together."""
    order = sorted(set(keys), key=lambda key: digest(seed, key))
    fifth = len(order) // 5
    return dict(zip(ROLES, map(tuple, (order[2 * fifth :], order[fifth : 2 * fifth], order[:fifth])), strict=True))


def sound(traces: Sequence[Observed]) -> list[Observed]:
    """The right ones. For a model that is hardly ever right, those that end without a repeat stand in."""
    correct = [trace for trace in traces if trace.correct]
    if len(correct) >= ENOUGH_CORRECT:
        return correct
    return [trace for trace in traces if not trace.truncated and not any(trace.repeats)]


def with_caps(rules: StepRules, traces: Sequence[Observed]) -> StepRules:
    """Caps that leave this model's own steps alone, in whole pieces. Collapsed and cut-off steps do not count."""

    def cap(thinking: bool) -> int:
        longest = [_longest_sound_step(trace) for trace in traces if trace.thinking == thinking]
        tokens, piece = int(np.quantile(longest or [0], _WITHIN_CAP, method="higher")), rules.piece(thinking)
        return piece * (tokens // piece + 1)

    return replace(rules, thinking_cap=cap(True), plain_cap=cap(False))


def _longest_sound_step(trace: Observed) -> int:
    steps = [piece.step for piece in trace.pieces]
    sizes = np.bincount(steps, [piece.end - piece.start for piece in trace.pieces])
    sizes[[piece.step for piece in trace.pieces if piece.overran] + steps[-1:] * trace.truncated] = 0
    return int(sizes.max())
