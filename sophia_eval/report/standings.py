"""Every method on the same questions, side by side, and which of them clearly beats which."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from sophia_eval.report.measures import CONTROLS, Measure, by_condition, each_step, labels, of_answers, unpaired
from sophia_eval.store.records import AnswerScore, Scores

_KEPT_ACCURACY = 0.01  # how far below greedy's a method may fall, and still be ranked by its tokens


@dataclass(frozen=True, eq=False)
class Method:
    """One arm's answers, under the name that a reader knows it by."""

    name: str
    condition: str
    recipe: str  # as `labels` tells it from the others
    run: Scores
    answers: Sequence[AnswerScore]

    def measure(self, name: str, rival: "Method | None" = None) -> Measure:
        return of_answers(self.run, self.recipe, name, self.answers, rival.answers if rival else None)

    @cached_property
    def accuracy(self) -> Measure:
        return self.measure("acc")

    @cached_property
    def tokens(self) -> Measure:
        return self.measure("tokens")

    @property
    def is_control(self) -> bool:
        return self.condition in CONTROLS

    def saved(self, rival: "Method") -> tuple[float, float, float]:
        """The paired difference in tokens and its interval, as shares of the rival's mean."""
        change, whole = self.measure("tokens", rival), rival.tokens.value
        return -change.value / whole, -change.high / whole, -change.low / whole

    def beats(self, rival: "Method") -> bool:
        """It is clearly better in accuracy or in tokens, and on these questions no worse in the other."""
        if self is rival or self.accuracy.value < rival.accuracy.value or self.tokens.value > rival.tokens.value:
            return False
        return self.measure("tokens", rival).high < 0 or self.measure("acc", rival).low > 0


@dataclass(frozen=True)
class Standing:
    runs: Sequence[Scores]
    methods: Sequence[Method]

    @property
    def greedy(self) -> Method | None:
        return next((each for each in self.methods if each.condition == "greedy"), None)

    @property
    def subject(self) -> tuple[str, str]:
        return self.runs[0].settings.model_label, self.runs[0].settings.dataset

    @property
    def questions(self) -> int:
        return len({(each.split, each.index) for each in self.runs[0].answers})

    @property
    def terms(self) -> str:
        """What tells it from another of the same subject."""
        settings = self.runs[0].settings
        parts = [
            f"{self.questions} questions",
            f"{settings.max_tokens} tokens",
            *[settings.dtype] * (not settings.quantize),
        ]
        if settings.sampling and (temperature := settings.sampling.get("temperature")):
            parts.append(f"{settings.samples} sampled at temperature {temperature}, so greedy means unsteered")
        return ", ".join(parts)

    def winner(self) -> Method | None:
        """Of those that keep greedy's accuracy and clearly save tokens, the one that takes the fewest."""
        fair = (each for each in self.ranked() if self.keeps_accuracy(each) and not each.is_control)
        return next((each for each in fair if self.greedy and each.saved(self.greedy)[1] > 0), None)

    def keeps_accuracy(self, method: Method) -> bool:
        reference = self.greedy or max(self.methods, key=lambda each: each.accuracy.value)
        return method.accuracy.value >= reference.accuracy.value - _KEPT_ACCURACY - 1e-9

    def ranked(self) -> list[Method]:
        """Those that keep greedy's accuracy by their tokens, then the others by their accuracy."""

        def place(method: Method) -> tuple[float, float]:
            return -2 if self.keeps_accuracy(method) else -method.accuracy.value, method.tokens.value

        return sorted(self.methods, key=place)

    def beaten_by(self, method: Method) -> list[Method]:
        return [each for each in self.ranked() if each.beats(method)]


def standings(runs: Sequence[Scores]) -> list[Standing]:
    """One for each set of runs that are paired. Thinking models come first, and then the most questions and tokens."""
    groups: list[list[Scores]] = []
    for run in runs:
        if run.answers:
            group = next((each for each in groups if not unpaired(each[0], run, ["grader", "dtype"])), None)
            if group is None:
                groups.append(group := [])
            group.append(run)
    found = [Standing(group, _distinct(list(_methods(group)))) for group in groups]
    return sorted(found, key=_prominence)


def _prominence(standing: Standing) -> tuple[object, ...]:
    settings = standing.runs[0].settings
    return not settings.delimiters, standing.subject, -standing.questions, -settings.max_tokens, not standing.winner()


def _methods(runs: Sequence[Scores]) -> Iterator[Method]:
    steps = each_step(runs)
    for step, recipe in zip(steps, labels(steps, only_answers=True), strict=True):
        for condition, answers in by_condition(step.answers).items():
            gated = f"{recipe}/{condition}" if condition in (*CONTROLS, "cut") else condition
            yield Method(recipe if condition == "sophia" else gated, condition, recipe, step, answers)


def _distinct(methods: Sequence[Method]) -> list[Method]:
    """An arm that several runs have, as all have greedy, counts once."""
    first: dict[str, Method] = {}
    for method in methods:
        first.setdefault(method.name, method)
    return list(first.values())
