"""Every number that a report shows, computed from a run's records."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

from sophia_eval import stats
from sophia_eval.bank.presets import layers_text
from sophia_eval.errors import SophiaError
from sophia_eval.steering.conditions import CONDITIONS
from sophia_eval.store import files
from sophia_eval.store.records import AnswerScore, ReplayScore, Scores

ANSWER_MEASURES: dict[str, Callable[[Any], float]] = {
    "acc": lambda answer: answer.correct,
    "tokens": lambda answer: answer.tokens,
    "truncated": lambda answer: answer.truncated,
    "steered": lambda answer: answer.steered_tokens / answer.tokens,
    "repeated": lambda answer: answer.repeats / answer.steps,
}
REPLAY_MEASURES: dict[str, Callable[[Any], float]] = {
    "hit_rate": lambda replay: replay.hit,
    "overran": lambda replay: replay.overran,
}
_COUNTED = ("acc", "truncated", "hit_rate", "overran", "boxed", "pass")
CONTROLS = ("random", "negative")

Sample = AnswerScore | ReplayScore


@dataclass(frozen=True)
class Measure:
    """A mean with its 95% interval, or with `versus` a paired difference from that condition."""

    model: str
    dataset: str
    recipe: str
    condition: str
    name: str
    state: int | None  # None: all states
    versus: str | None
    value: float
    low: float
    high: float
    k: int | None
    n: int
    questions: int  # how many stand behind the n samples


def by_condition(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.condition].append(sample)
    return groups


def identities(samples: Sequence[Sample]) -> list[tuple[Any, ...]]:
    return [
        (each.question_hash, each.step) if isinstance(each, ReplayScore) else (each.split, each.index, each.sample)
        for each in samples
    ]


def _pairing(run: Scores) -> dict[str, Any]:
    """What two runs must share for their samples to be compared one to one."""
    settings = run.settings
    shared = {"quantize": settings.quantize, "dataset": settings.dataset, "prompt": settings.prompt}
    asked = {name: getattr(settings, name) for name in ("questions", "samples", "sampling", "stop", "metric")}
    return shared | asked | {"budget": settings.max_tokens} if run.answers else shared


def unpaired(one: Scores, other: Scores, also: Sequence[str] = (), any_weights: bool = False) -> str:
    """What keeps two runs from being compared sample by sample. `also` names more settings that they must share."""
    same = any_weights or one.settings.model.same(other.settings.model)
    sides = [
        _pairing(run)
        | {key: getattr(run.settings, key) for key in also}
        | {"model": same or run.settings.model.fingerprint}
        for run in (one, other)
    ]
    return files.differences(*sides)


def check_comparable(runs: Sequence[Scores]) -> None:
    """Runs of one model and dataset share a table, so they must be of the same questions, budget and prompt."""
    first: dict[tuple[str, str, bool], Scores] = {}
    for run in runs:
        other = first.setdefault((run.settings.model_label, run.settings.dataset, bool(run.answers)), run)
        if changed := unpaired(other, run, also=["grader"] * bool(run.answers)):
            raise SophiaError(f"these runs are not paired ({changed}): report them apart, or run them alike")


def _described(run: Scores, only_answers: bool) -> dict[str, Any]:
    """The other settings say what the arms do, and the model has tables of its own."""
    return asdict(run.settings) | {
        "model": run.settings.model_label,
        "arms": None,
        "conditions": None,
        **dict.fromkeys(("prefixes", "recipe_source") if only_answers else ()),
        "layers": layers_text(run.settings.layers),
    }


def labels(runs: Sequence[Scores], only_answers: bool = False) -> list[str]:
    """Each run's recipe, with whatever else tells it from another of the same model, dataset and recipe."""
    found, described = [], [_described(run, only_answers) for run in runs]
    for own in described:
        label = own["recipe"] if own["target"] is None else f"{own['recipe']} C{own['target']}"
        kind = ("model", "dataset", "recipe", "target")
        rivals = [other for other in described if all(other[key] == own[key] for key in kind)]
        varied = [f"{key} {own[key]}" for key in own if any(rival[key] != own[key] for rival in rivals)]
        varied += [f"bank of {own['transferred_from']}"] if own["transferred_from"] else []
        found.append(f"{label} ({', '.join(varied)})" if varied else label)
    if only_answers:  # runs that are alike in all that decides an answer are one method
        return found
    keys = [(run.settings.model_label, run.settings.dataset, label) for run, label in zip(runs, found, strict=True)]
    return [f"{key[2]} #{keys[:at].count(key) + 1}" if keys.count(key) > 1 else key[2] for at, key in enumerate(keys)]


def measure(runs: Sequence[Scores]) -> list[Measure]:
    check_comparable(runs)
    steps = each_step(runs)
    named = iter(zip(steps, labels(steps), strict=True))
    found: list[Measure] = []
    for run in runs:
        own = list(islice(named, 1 + len(run.settings.variants)))
        found += [each for step, label in own for each in _measure(step, label)]
        if "sophia" in (arms := by_condition(run.answers)):
            rivals = [name for name in arms if name.partition("@")[0] not in CONDITIONS or name.startswith("sophia@")]
            found += [each for rival in rivals for each in _between(run, own[0][1], "sophia", rival)]
    return found


def each_step(runs: Sequence[Scores]) -> list[Scores]:
    return [step for run in runs for step in run.steps()]


def compare(runs: Sequence[Scores], arm: str, rival: str) -> list[Measure]:
    """One arm's answers minus another's, in each run that has both."""
    having = [run for run in runs if {arm, rival} <= by_condition(run.answers).keys()]
    if not having:
        names = dict.fromkeys(name for run in runs for name in by_condition(run.answers))
        raise SophiaError(f"no run has answers of both {arm} and {rival}: choose among {', '.join(names)}")
    return [
        each for run, label in zip(having, labels(having), strict=True) for each in _between(run, label, arm, rival)
    ]


def _between(run: Scores, recipe: str, arm: str, rival: str) -> Iterator[Measure]:
    groups = by_condition(run.answers)
    for name in ("acc", "tokens", "truncated"):
        yield of_answers(run, recipe, name, groups[arm], groups[rival])


def of_answers(
    run: Scores, recipe: str, name: str, answers: Sequence[AnswerScore], rival: Sequence[AnswerScore] | None = None
) -> Measure:
    """One measure of an arm, or its paired difference from a rival."""
    ours, theirs = ([float(ANSWER_MEASURES[name](each)) for each in some] for some in (answers, rival or ()))
    versus = (rival[0].condition, theirs) if rival else None
    return _one(run, recipe, answers[0].condition, name, None, answers, ours, versus)


def difference(
    name: str, ours: Sequence[float], theirs: Sequence[float], questions: Sequence[str], budget: int
) -> stats.Estimate:
    """Of one measure, sample by sample."""
    changes = [one - other for one, other in zip(ours, theirs, strict=True)]
    return (
        stats.paired(changes, questions, abs(fmean(theirs)), budget)
        if name == "tokens"
        else stats.paired(changes, questions)
    )


def _one(
    run: Scores,
    recipe: str,
    condition: str,
    name: str,
    state: int | None,
    samples: Sequence[Sample],
    values: list[float],
    rival: tuple[str, list[float]] | None = None,
) -> Measure:
    questions, budget = [each.question_hash for each in samples], run.settings.max_tokens
    k = int(sum(values)) if name in _COUNTED and not rival else None
    if rival:
        estimate = difference(name, values, rival[1], questions, budget)
    elif k is not None:
        estimate = stats.share(values, questions)
    elif name.startswith("tokens"):
        estimate = stats.mean(values, questions, (0, budget))
    else:
        estimate = stats.mean(values, questions, (0, 1), unseen=(0, 1))
    place = (
        run.settings.model_label,
        run.settings.dataset,
        recipe,
        condition,
        name,
        state,
        rival[0] if rival else None,
    )
    return Measure(*place, estimate.value, estimate.low, estimate.high, k, len(values), len(set(questions)))


def _best_samples(answers: Sequence[AnswerScore]) -> list[AnswerScore]:
    """For pass@k: one row for each arm and question, which is right if any of its samples is."""
    solved = {(each.condition, each.split, each.index) for each in answers if each.correct}
    return [
        replace(each, correct=(each.condition, each.split, each.index) in solved) for each in answers if not each.sample
    ]


def _measure(run: Scores, recipe: str) -> Iterator[Measure]:
    one = partial(_one, run, recipe)

    def each(
        samples: Sequence[Sample],
        readers: dict[str, Callable[[Any], float]],
        state: int | None = None,
        shared: Sequence[str] = (),
    ) -> Iterator[Measure]:
        groups = by_condition(samples)
        for condition, own in groups.items():
            rivals = [] if condition == "greedy" else ["greedy", *(CONTROLS if condition == "sophia" else ())]
            if identities(own) != identities(groups.get("greedy", own)):
                raise SophiaError(
                    f"{condition} and greedy cover different samples, so they cannot be paired: run them again"
                )
            for name, read in () if condition in shared else readers.items():
                values = [float(read(sample)) for sample in own]
                yield one(condition, name, state, own, values)
                for rival in (rival for rival in rivals if rival in groups):
                    yield one(
                        condition, name, state, own, values, (rival, [float(read(each)) for each in groups[rival]])
                    )

    shared = ["greedy"] * run.shares_greedy
    yield from each(run.answers, ANSWER_MEASURES, shared=shared)
    if run.settings.samples > 1:
        yield from each(_best_samples(run.answers), {"pass": ANSWER_MEASURES["acc"]}, shared=shared)
    for condition, answers in by_condition([each for each in run.answers if each.condition not in shared]).items():
        for name, correct in (("tokens_correct", True), ("tokens_incorrect", False)):
            if part := [answer for answer in answers if answer.correct == correct]:
                yield one(condition, name, None, part, [answer.tokens for answer in part])
        if ended := [answer for answer in answers if answer.boxed is not None and not answer.truncated]:
            yield one(condition, "boxed", None, ended, [float(bool(answer.boxed)) for answer in ended])
    yield from each(run.replays, REPLAY_MEASURES)
    for state in range(run.settings.states):
        yield from each([replay for replay in run.replays if replay.state == state], REPLAY_MEASURES, state)
