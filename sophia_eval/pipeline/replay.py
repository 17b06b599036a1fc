"""The `Replay` that recipes calibrate with: development responses, decoded again from where a gate first fires."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sophia_eval.bank.calibration import Outcome, Trial
from sophia_eval.bank.prefixes import firings, read_trace
from sophia_eval.bank.recipes import find_recipe
from sophia_eval.bank.splits import Observed
from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.pipeline import activations, journaled
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.reasoning.generation import Generation
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.request import Request
from sophia_eval.store.traces import TraceSet

_MOST_RESPONSES = 48


@dataclass(frozen=True)
class DevelopmentReplay:
    recipe: str
    draft: Bank  # all but the recipes
    traces: TraceSet
    development: Sequence[Observed]
    generator: SteeredGenerator

    def count(self, fitted: Fitted) -> int:
        return len(self._cases(self._bank(fitted)))

    def __call__(self, fitted: Fitted, alphas: Sequence[float]) -> list[Trial]:
        bank, model, origin = self._bank(fitted), self.generator.model, self.traces.origin
        cases = self._cases(bank)
        # A trace that this very model wrote is greedy's response already.
        own = origin.model and (origin.dtype, origin.quantize) == (model.dtype, model.quantize)
        arms = (*(Arm("sophia", self.recipe, alpha) for alpha in alphas), *([] if own else [Arm()]))
        requests = [replace(request, arms=arms) for _, request in cases]
        label = f"{self.recipe}, alpha {', '.join(map(str, alphas))}"
        made = journaled.decode(self.generator, requests, self.traces.folder / "cache" / "calibration", label)
        outcomes = [
            [self._outcome(seen, each[at]) for (seen, _), each in zip(cases, made, strict=True)]
            for at in range(len(arms))
        ]
        greedy = [_as_collected(seen) for seen, _ in cases] if own else outcomes.pop()
        return [Trial(alpha, greedy, steered) for alpha, steered in zip(alphas, outcomes, strict=True)]

    def _bank(self, fitted: Fitted) -> Bank:
        return replace(self.draft, recipes={find_recipe(self.recipe).fitted_by().name: fitted})

    def _cases(self, bank: Bank) -> list[tuple[Observed, Request]]:
        recipe, model = find_recipe(self.recipe)(bank), self.generator.model
        longest = max(seen.pieces[-1].known_at for seen in self.development)
        budget, cases = bank.max_tokens or 2 * longest, []
        for seen in self.development:
            trace = self.traces[seen.number]
            tokens = activations.token_ids(trace, model.tokenizer)
            request = replace(self.generator.request(bank.dataset, trace.question, budget, (), bank), expected=tokens)
            if recipe.starts_open:
                cases.append((seen, request))
            elif first := next(firings(recipe, seen.pieces[:-1], read_trace(recipe, seen)[:-1]), None):
                piece, state = first
                if piece.known_at < min(seen.pieces[-1].known_at, model.context - len(request.prompt)):
                    cases.append((seen, replace(request, prefix=tokens[: piece.known_at], fires=True, state=state)))
        return cases[:_MOST_RESPONSES]

    def _outcome(self, seen: Observed, made: Generation) -> Outcome:
        trace = self.traces[seen.number]
        correct = trace.gold is not None and find_benchmark(self.draft.dataset).grade(made, trace.gold, trace.question)
        return Outcome(correct, made.truncated, any(step.overran for step in made.steps), made.tokens)


def _as_collected(seen: Observed) -> Outcome:
    return Outcome(bool(seen.correct), seen.truncated, any(piece.overran for piece in seen.pieces), seen.tokens)
