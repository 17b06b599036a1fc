"""Judging a steering strength by whole development responses, each beside greedy's answer to the same question."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any, Protocol

from sophia_eval.bank.store import Fitted

FEWEST_RESPONSES = 20
_ALLOWED_SHARE = 0.025  # of responses that may collapse or turn wrong, net
_ALLOWED_TOKENS = 1.1  # times greedy's


@dataclass(frozen=True)
class Outcome:
    """How one response went."""

    correct: bool
    truncated: bool
    collapsed: bool  # a step overran
    tokens: int


@dataclass(frozen=True)
class Trial:
    """One alpha on the development questions in which the gate fires."""

    alpha: float
    greedy: Sequence[Outcome]
    steered: Sequence[Outcome]

    @property
    def harms(self) -> list[str]:
        """What this alpha makes worse, by more than is allowed and by more than chance."""
        pairs = list(zip(self.steered, self.greedy, strict=True))
        collapses = [new.collapsed - old.collapsed for new, old in pairs]
        losses = [old.correct - new.correct for new, old in pairs]
        tokens = [new.tokens - old.tokens for new, old in pairs]
        limits = {
            "collapse": (sum(collapses), _ALLOWED_SHARE * len(pairs), _chance(collapses)),
            # Any change to a response may turn it wrong, so one such is no evidence.
            "accuracy": (sum(losses), _ALLOWED_SHARE * len(pairs), sqrt(sum(map(abs, losses)))),
            "tokens": (sum(tokens), (_ALLOWED_TOKENS - 1) * sum(old.tokens for old in self.greedy), _chance(tokens)),
        }
        return [name for name, (cost, *bounds) in limits.items() if cost > max(bounds)]

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.steered)

    @property
    def clean_endings(self) -> int:
        return sum(not (each.truncated or each.collapsed) for each in self.steered)


class Replay(Protocol):
    """Decodes development responses again under a recipe, from where its gate first fires to their end."""

    @property
    def given(self) -> float | None:
        """The alpha that the user chose for this recipe, if any. Nothing need then be calibrated."""

    def count(self, fitted: Fitted) -> int:
        """In how many responses the gate fires. It decodes nothing."""

    def __call__(self, fitted: Fitted, alphas: Sequence[float]) -> list[Trial]: ...


def strongest_safe(replay: Replay, fitted: Fitted, ladder: Sequence[float]) -> dict[str, Any]:
    """Go down the ladder to the first alpha that does no harm. Gives the calibration's summary, with its `alpha`."""
    if replay.given is not None:
        return {"alpha": replay.given}
    count = replay.count(fitted)
    trials: list[Trial] = []
    for alpha in sorted(ladder, reverse=True) if count >= FEWEST_RESPONSES else ():
        trials += replay(fitted, [alpha])
        if not trials[-1].harms:
            break
    return _summary(next((trial.alpha for trial in trials if not trial.harms), None), count, trials)


def gentlest_that_ends(replay: Replay, fitted: Fitted, ladder: Sequence[float]) -> dict[str, Any]:
    """Of the alphas that do no harm, the smallest that ends about as many responses cleanly as any."""
    if replay.given is not None:
        return {"alpha": replay.given}
    count = replay.count(fitted)
    trials = replay(fitted, ladder) if count >= FEWEST_RESPONSES else []
    safe = [trial for trial in trials if not trial.harms]
    enough = 0.95 * max((trial.clean_endings for trial in safe), default=0)
    chosen = min((trial.alpha for trial in safe if trial.clean_endings >= enough), default=None)
    return _summary(chosen, count, trials)


def shortest_safe(replay: Replay, fitted: Fitted, ladder: Sequence[float]) -> dict[str, Any]:
    """Go up the ladder for as long as that saves tokens and does no harm."""
    if replay.given is not None:
        return {"alpha": replay.given}
    count = replay.count(fitted)
    trials: list[Trial] = []
    best: Trial | None = None
    for alpha in sorted(ladder) if count >= FEWEST_RESPONSES else ():
        trials += replay(fitted, [alpha])
        if trials[-1].harms or (best and trials[-1].tokens >= best.tokens):
            break
        best = trials[-1]
    return _summary(best.alpha if best else None, count, trials)


def describe(calibration: dict[str, Any]) -> str:
    count = calibration.get("responses")
    if count is None:
        return f"alpha {calibration['alpha']}, as given"
    if calibration["alpha"] is not None:
        return f"alpha {calibration['alpha']}, calibrated on {count} whole development responses"
    if count < FEWEST_RESPONSES:
        return (
            f"no alpha, since the gate fires in {count} development responses and calibration needs {FEWEST_RESPONSES}"
        )
    return f"no alpha, since each one tried did harm on {count} development responses"


def _chance(changes: Sequence[int]) -> float:
    """The standard error of their sum if steering did no harm. Only changes for the better show it."""
    return sqrt(2 * sum(change**2 for change in changes if change < 0))


def _summary(alpha: float | None, count: int, trials: Sequence[Trial]) -> dict[str, Any]:
    def totals(outcomes: Sequence[Outcome]) -> dict[str, Any]:
        return {name: sum(getattr(each, name) for each in outcomes) for name in Outcome.__annotations__}

    ladder = {str(trial.alpha): totals(trial.steered) | {"harms": trial.harms} for trial in trials}
    greedy = {"greedy": totals(trials[0].greedy)} if trials else {}
    return {"alpha": alpha, "responses": count, "ladder": greedy | ladder}
