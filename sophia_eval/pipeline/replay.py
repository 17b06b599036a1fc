"""The `Replay` that recipes calibrate with: development responses, decoded again from where a gate first fires."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sophia_eval.bank.calibration import Outcome, Trial
from sophia_eval.bank.prefixes import firings, read_trace
from sophia_eval.bank.recipes import BaseRecipe, find_recipe
from sophia_eval.bank.splits import Observed
from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.pipeline import jobs
from sophia_eval.pipeline.activations import Corpus
from sophia_eval.reasoning.generation import Generation
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.request import Request
from sophia_eval.store.cache import Journal

_MOST_RESPONSES = 48


@dataclass(frozen=True)
class DevelopmentReplay:
    arm: Arm  # the recipe, with the settings that the user gave
    draft: Bank  # all but the recipes
    corpus: Corpus
    development: Sequence[Observed]
    generator: SteeredGenerator

    @property
    def given(self) -> float | None:
        return self.arm.kind.checked(self.arm.settings).alpha

    def recipe(self, fitted: Fitted) -> BaseRecipe:
        kind = find_recipe(self.arm.method)
        return kind(replace(self.draft, recipes={kind.fitted_by().name: fitted}), **self.arm.settings)

    def count(self, fitted: Fitted) -> int:
        return len(self._cases(fitted))

    def __call__(self, fitted: Fitted, alphas: Sequence[float]) -> list[Trial]:
        model, traces, cases = self.generator.model, self.corpus.traces, self._cases(fitted)
        # A trace that this very model wrote is greedy's response already.
        own = traces.origin.model and (traces.origin.dtype, traces.origin.quantize) == (model.dtype, model.quantize)
        arms = [*(self.arm.given(alpha=alpha) for alpha in alphas), *([] if own else [Arm()])]
        profile = model.profile
        wanted = [jobs.jobs_for(profile, "", arm, ((0, seen, 0, each) for seen, each in cases)) for arm in arms]
        journal, label = (
            Journal(traces.folder / "cache" / "calibration"),
            f"{self.arm.method}, alpha {', '.join(map(str, alphas))}",
        )
        made = jobs.decode([job for some in wanted for job in some], lambda: self.generator, journal, label)
        outcomes = [[self._outcome(job.case, made[job.key]) for job in some] for some in wanted]
        greedy = [_as_collected(seen) for seen, _ in cases] if own else outcomes.pop()
        return [Trial(alpha, greedy, steered) for alpha, steered in zip(alphas, outcomes, strict=True)]

    def _cases(self, fitted: Fitted) -> list[tuple[Observed, Request]]:
        recipe, cases = self.recipe(fitted), []
        budget = self.draft.max_tokens or 2 * max(seen.pieces[-1].known_at for seen in self.development)
        for seen in self.development:
            tokens = self.corpus.tokens(seen.number)
            request = replace(self.corpus.request(seen.number, budget), bank=recipe.bank, expected=tokens)
            if recipe.starts_open:
                cases.append((seen, request))
            elif first := next(firings(recipe, seen.pieces[:-1], read_trace(recipe, seen)[:-1]), None):
                piece, state = first
                if piece.known_at < min(seen.pieces[-1].known_at, self.generator.model.context - len(request.prompt)):
                    cases.append((seen, replace(request, prefix=tokens[: piece.known_at], fires=True, state=state)))
        return cases[:_MOST_RESPONSES]

    def _outcome(self, seen: Observed, made: Generation) -> Outcome:
        trace, benchmark = self.corpus.traces[seen.number], self.corpus.benchmark
        correct = trace.gold is not None and benchmark.grade(made, trace.problem(benchmark.name))
        return Outcome(correct, made.truncated, any(step.overran for step in made.steps), made.tokens)


def _as_collected(seen: Observed) -> Outcome:
    return Outcome(bool(seen.correct), seen.truncated, any(piece.overran for piece in seen.pieces), seen.tokens)
