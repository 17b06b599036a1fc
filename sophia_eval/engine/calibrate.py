"""Choosing steering strengths on development prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from sophia_eval.bank.recipes import Finish, Recipe
from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.engine.controller import Policy
from sophia_eval.engine.decode import decode
from sophia_eval.engine.request import Arm, Request, Result, replay_request
from sophia_eval.engine.runner import Runner
from sophia_eval.grading import grade_generation
from sophia_eval.records import Generation
from sophia_eval.stats import clearly_more
from sophia_eval.traces import Trace

LADDER = (0.00625, 0.0125, 0.025, 0.05, 0.1)
FINISH_LADDER = (0.0125, 0.018, 0.025, 0.035)
_TIME_TO_FINISH = 3  # caps: how long a development trace is followed after the gate fires


@dataclass(frozen=True)
class Case:
    trace: Trace
    prefix: Prefix


def _replay(
    runner: Runner, requests: list[Request], arms: list[Arm], label: str, batch_size: int | None
) -> list[list[Generation]]:
    """[arm][request]. Closing and overrunning are read off the text, so no embedder runs."""
    made: dict[tuple[int, int], Generation] = {}
    with tqdm(desc=label, total=len(requests) * len(arms), unit="prefix") as progress:

        def keep(result: Result) -> None:
            made[result.arm, result.request] = result.generation
            progress.update()

        decode(runner, [replace(request, arms=tuple(arms)) for request in requests], keep, batch_size=batch_size)
    return [[made[arm, request] for request in range(len(requests))] for arm in range(len(arms))]


def exit_alpha(runner: Runner, bank: Bank, cases: Sequence[Case], batch_size: int | None) -> dict[str, Any]:
    """The largest alpha up to which neither sign makes clearly more steps overrun than greedy."""
    recipe = Recipe(bank)
    requests = [replay_request(runner.model.tokenizer, bank, case.prefix, case.trace.question) for case in cases]
    arms = [Arm(), *(Arm(Policy(recipe, sign, alpha)) for alpha in LADDER for sign in ("sophia", "negative"))]
    greedy, *steered = (
        [made.steps[case.prefix.step].overran for made, case in zip(arm, cases, strict=True)]
        for arm in _replay(runner, requests, arms, "alpha", batch_size)
    )
    rungs = list(zip(LADDER, steered[::2], steered[1::2], strict=True))
    first_bad = next(
        (at for at, (_, *signs) in enumerate(rungs) if any(clearly_more(sign, greedy) for sign in signs)), len(rungs)
    )
    return {
        "alpha": LADDER[max(first_bad - 1, 0)],
        "prefixes": len(cases),
        "overran": {"greedy": [sum(greedy)], **{str(alpha): [sum(plus), sum(minus)] for alpha, plus, minus in rungs}},
    }


def finish_alpha(runner: Runner, bank: Bank, cases: Sequence[Case], batch_size: int | None) -> dict[str, Any]:
    """The gentlest alpha that ends about as many traces cleanly as any, among those that lose no clear accuracy.

    A clean ending has no overrun after the gate: collapsed text that happens to stop does not count.
    """
    recipe, requests = Finish(bank), []
    for case in cases:
        cap = bank.rules.thinking_cap if case.trace.thinking else bank.rules.plain_cap
        # A thinking model still has its answer to write.
        allowed = len(case.prefix.tokens) + cap * _TIME_TO_FINISH * (2 if case.trace.thinking else 1)
        request = replay_request(runner.model.tokenizer, bank, case.prefix, case.trace.question)
        requests.append(replace(request, one_step=False, max_tokens=allowed))
    arms = [Arm(Policy(recipe, "sophia", alpha)) for alpha in FINISH_LADDER]
    rungs: dict[float, dict[str, int]] = {}
    for alpha, arm in zip(FINISH_LADDER, _replay(runner, requests, arms, "finish alpha", batch_size), strict=True):
        pairs = list(zip(arm, cases, strict=True))
        right = [
            bool(case.trace.gold and grade_generation(bank.dataset, made, case.trace.gold)) for made, case in pairs
        ]
        rungs[alpha] = {
            "clean": sum(
                not made.truncated and not any(step.overran for step in made.steps[case.prefix.step :])
                for made, case in pairs
            ),
            "ended": sum(not made.truncated for made in arm),
            "correct": sum(right),
            "harmful": clearly_more([bool(case.trace.correct) for case in cases], right),
        }
    allowed_rungs = {alpha: rung["clean"] for alpha, rung in rungs.items() if not rung["harmful"]} or {
        FINISH_LADDER[0]: 0
    }
    chosen = min(alpha for alpha, clean in allowed_rungs.items() if clean >= 0.95 * max(allowed_rungs.values()))
    return {"alpha": chosen, "prefixes": len(cases), "ladder": {str(alpha): rung for alpha, rung in rungs.items()}}
