"""Every arm on the same questions, side by side, and which of them clearly beats which."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

from sophia_eval.errors import SophiaError
from sophia_eval.report.measures import Measure, by_condition, measure
from sophia_eval.store import arms
from sophia_eval.store.arms import StoredArm
from sophia_eval.store.joining import gathered, unpaired
from sophia_eval.store.records import AnswerScore, ReplayScore, Scores

_KEPT_ACCURACY = 0.01  # how far below greedy's an arm may fall, and still be ranked by its tokens
CONTROLS = ("random", "negative", "global")


@dataclass(frozen=True, eq=False)
class Entrant:
    """One arm's answers."""

    name: str
    arm: StoredArm
    answers: Sequence[AnswerScore]
    most: float  # tokens that one answer can take
    _measured: dict[tuple[str, "Entrant | None"], Measure | None] = field(default_factory=dict)

    def measure(self, name: str, rival: "Entrant | None" = None) -> Measure | None:
        if (name, rival) not in self._measured:
            most = max(self.most, rival.most) if rival else self.most
            self._measured[name, rival] = measure(name, self.answers, rival.answers if rival else None, most)
        return self._measured[name, rival]

    def of(self, name: str, rival: "Entrant | None" = None) -> Measure:
        """A measure that every answer has."""
        found = self.measure(name, rival)
        assert found
        return found

    @property
    def accuracy(self) -> Measure:
        return self.of("acc")

    @property
    def tokens(self) -> Measure:
        return self.of("tokens")

    @property
    def is_control(self) -> bool:
        return self.arm.control in CONTROLS

    def saved(self, rival: "Entrant") -> tuple[float, float, float]:
        """The paired difference in tokens and its interval, as shares of the rival's mean."""
        change, whole = self.of("tokens", rival), rival.tokens.value
        return -change.value / whole, -change.high / whole, min(-change.low / whole, 1)

    def beats(self, rival: "Entrant") -> bool:
        """It is clearly better in accuracy or in tokens, and on these questions no worse in the other."""
        if self is rival or self.accuracy.value < rival.accuracy.value or self.tokens.value > rival.tokens.value:
            return False
        return self.of("tokens", rival).high < 0 or self.of("acc", rival).low > 0


@dataclass(frozen=True)
class HitRate:
    """The replays of one recipe with one setting, by condition."""

    name: str
    arm: StoredArm
    replays: dict[str, Sequence[ReplayScore]]


@dataclass(frozen=True, eq=False)
class Standing:
    """Arms that are paired. `model` and `dataset` are as tables show them, with whatever tells it from another."""

    run: Scores
    model: str
    dataset: str

    @cached_property
    def entrants(self) -> list[Entrant]:
        setup, answers = self.run.setup, by_condition(self.run.answers)
        return [
            Entrant(name, arm, answers[name], float("inf") if arm.outside else setup.max_tokens * setup.repeats)
            for name, arm in self.run.arms.items()
            if name in answers
        ]

    @cached_property
    def hit_rates(self) -> list[HitRate]:
        replays = by_condition(self.run.replays)
        replayed = {name: arm for name, arm in self.run.arms.items() if name in replays}
        # A recipe's conditions gather round the one that steers. Without that, round any that goes with no other.
        leaders: list[StoredArm] = []
        for arm in sorted(replayed.values(), key=lambda arm: (not arm.steers, arm.control == "greedy")):
            if not any(map(arm.goes_with, leaders)):
                leaders.append(arm)
        order = ("greedy", *CONTROLS, "sophia")
        by_order = sorted(replayed.items(), key=lambda pair: order.index(pair[1].control))
        return [
            HitRate(
                self.recipe_of(leader),
                leader,
                {arm.control: replays[name] for name, arm in by_order if arm.goes_with(leader)},
            )
            for leader in leaders
        ]

    def recipe_of(self, arm: StoredArm) -> str:
        """The name of the recipe that an arm is a condition of. A baseline has none."""
        return arms.name(arm, list(self.run.arms.values()), "sophia") if arm.control else ""

    @property
    def greedy(self) -> Entrant | None:
        """Our own, or else one that was decoded elsewhere."""
        found = (each for each in self.entrants if each.arm.method == "greedy")
        return min(found, key=lambda each: each.arm.outside, default=None)

    def controls_of(self, entrant: Entrant) -> list[Entrant]:
        return [
            each for each in self.entrants if entrant.arm.steers and each.is_control and each.arm.goes_with(entrant.arm)
        ]

    @property
    def questions(self) -> int:
        return len({(each.split, each.index) for each in self.run.answers})

    @property
    def terms(self) -> str:
        """What was asked, in a few words."""
        setup = self.run.setup
        parts = [f"{self.questions} questions", *[f"a budget of {setup.max_tokens} tokens"] * bool(setup.prompt)]
        if temperature := (setup.sampling or {}).get("temperature"):
            parts.append(f"{setup.samples} sampled at temperature {temperature}, so that greedy means unsteered")
        return ", ".join(parts + [f"{setup.repeats} responses an answer"] * (setup.repeats > 1))

    @property
    def guessing(self) -> bool:
        """Whether no arm does better than always giving the most common gold answer."""
        return max(each.accuracy.value for each in self.entrants) <= self.run.setup.commonest_gold

    def winners(self) -> list[Entrant]:
        """Of the methods that keep greedy's accuracy and clearly save tokens, the best and those level with it."""
        greedy = self.greedy
        saving = [each for each in self.ranked() if greedy and self.keeps_accuracy(each) and each.saved(greedy)[1] > 0]
        fair = [each for each in saving if not each.is_control]
        unbeaten = [each for each in fair if not any(other.beats(each) for other in fair)]
        return [each for each in unbeaten if each is unbeaten[0] or each.of("tokens", unbeaten[0]).low <= 0]

    def keeps_accuracy(self, entrant: Entrant) -> bool:
        reference = self.greedy or max(self.entrants, key=lambda each: each.accuracy.value)
        return entrant.accuracy.value >= reference.accuracy.value - _KEPT_ACCURACY - 1e-9

    def ranked(self) -> list[Entrant]:
        """Those that keep greedy's accuracy by their tokens, then the others by their accuracy."""

        def place(each: Entrant) -> tuple[float, float, float]:
            return -2 if self.keeps_accuracy(each) else -each.accuracy.value, each.tokens.value, -each.accuracy.value

        return sorted(self.entrants, key=place)

    def beaten_by(self, entrant: Entrant) -> list[Entrant]:
        return [each for each in self.ranked() if each.beats(entrant)]

    def find(self, name: str) -> Entrant | None:
        """By its name, or by its condition and what differs from the first recipe, as in `random@seal,alpha=2`."""
        if found := next((each for each in self.entrants if name in (each.name, each.name.rstrip("†"))), None):
            return found
        control, _, changes = name.partition("@")
        wanted = dict(part.rpartition("=")[::2] for part in changes.split(",") if part)
        method = wanted.pop("", next((each.arm.method for each in self.entrants if each.arm.control), ""))
        alike = (each for each in self.entrants if (each.arm.method, each.arm.control) == (method, control))
        return next(
            (each for each in alike if all(str(each.arm.settings.get(key)) == wanted[key] for key in wanted)), None
        )


def standings(runs: Sequence[Scores], together: bool = False) -> list[Standing]:
    """One for each set of runs that are paired. With `together`, those of one model and dataset must all be."""
    groups = gathered(runs)

    def subject(run: Scores) -> tuple[str, str, str]:
        return run.setup.model_label, run.setup.dtype, run.setup.name or run.setup.dataset

    for one, other in combinations(groups, 2) if together else ():
        ours = not any(arm.outside for each in (one, other) for arm in each.arms.values())
        if ours and subject(one) == subject(other) and (changed := unpaired(one, other)):
            raise SophiaError(f"these runs are not paired ({changed}): report them apart, or run them alike")
    found: list[Standing] = []
    for run in groups:
        model, dtype, dataset = subject(run)
        namesakes = [each.setup for each in groups if each.setup.model_label == model and each.setup.dtype]
        model += f", {dtype}" * (len({each.dtype for each in namesakes}) > 1)
        model += f", weights {run.setup.model.fingerprint[:6]}" * (
            not all(each.model.same(namesakes[0].model) for each in namesakes)
        )
        earlier = sum(
            each.model == model and subject(each.run)[2] == dataset and bool(each.run.answers) for each in found
        )
        found.append(Standing(run, model, f"{dataset} #{earlier + 1}" if earlier and together else dataset))
    return found


def by_model(found: Sequence[Standing]) -> dict[str, list[Standing]]:
    groups: dict[str, list[Standing]] = {}
    for each in found:
        groups.setdefault(each.model, []).append(each)
    return groups
