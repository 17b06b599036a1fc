"""`check`: whether a run's steering is worse than a baseline's, on the same questions and prefixes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

import numpy as np

from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.reasoning.states import Array
from sophia_eval.report import markdown
from sophia_eval.report.measures import PAIRED_ANSWERS, PAIRED_REPLAYS, Reader, Sample, difference, identities
from sophia_eval.report.standings import Standing
from sophia_eval.report.table import Table
from sophia_eval.stats import Estimate, chances_of_loss
from sophia_eval.store import files
from sophia_eval.store.arms import StoredArm
from sophia_eval.store.joining import unpaired
from sophia_eval.store.records import Scores

# How much worse a mean may get. For tokens it is a share of the baseline's mean.
TOLERANCES = {"hit_rate": 0.05, "overran": 0.05, "acc": 0.02, "tokens": 0.05, "truncated": 0.05}
FEWEST_QUESTIONS = 20  # samples of one question tell little more than one does
FALSE_ALARMS = 0.04  # over all the tests of a check, with room to spare below 5%
_HIGHER_IS_BETTER = ("hit_rate", "acc")
_EXIT_CODES = {"regression": 1, "too few": 3, "pass": 0}  # the first that occurs decides


@dataclass(frozen=True)
class Finding:
    name: str
    questions: int
    baseline: float
    run: float
    loss: Estimate  # paired; above zero is worse
    tolerance: float
    chance: float  # of so clear a loss in any measure, if the run were no worse
    verdict: Literal["pass", "regression", "too few"]


@dataclass(frozen=True)
class Check:
    findings: list[Finding]
    notes: list[str]  # what differs between the two runs, and what was left out

    @property
    def outcome(self) -> tuple[str, int]:
        """The overall verdict and its exit code."""
        verdicts = {finding.verdict for finding in self.findings} or {"too few"}
        return next(pair for pair in _EXIT_CODES.items() if pair[0] in verdicts)


def compare(
    run: Scores, baseline: Scores, tolerances: Mapping[str, float] | None = None, other_weights: bool = False
) -> Check:
    """The two must be paired, but for their dtype and grader, and with `other_weights` their checkpoint."""
    for name in tolerances or ():
        require_choice("tolerance", name, TOLERANCES)
    allowed = {**TOLERANCES, **(tolerances or {})}
    relaxed = ["dtype", "grader", *["weights"] * other_weights]
    if changed := unpaired(baseline, run, relaxed):
        raise _not_comparable(changed, ", or pass --other-weights" * ("weights" in changed))
    if baseline.answers and not run.answers:
        raise _not_comparable("the run has no answers")
    notes = [f"The setups differ in {changed}."] if (changed := unpaired(baseline, run)) else []
    notes += ["Record the baseline again, so that one grader marks both."] * ("grader" in changed)
    new, old = (Standing(each, "", "") for each in (run, baseline))
    checked = [_checked(each) for each in (old, new)]
    methods = [{"methods": [(arm.method, arm.settings.get("target")) for arm in arms.values()]} for arms in checked]
    if changed := files.differences(*methods):
        raise _not_comparable(changed)
    pairs: list[_Pair] = []
    for (_, before), (name, now) in zip(*(arms.items() for arms in checked), strict=True):
        label = f"{name}: " * (len(checked[1]) > 1)
        if changed := files.differences(
            *({"bank": arm.bank, "version": arm.version, **arm.settings} for arm in (before, now))
        ):
            notes.append(f"{name} differs in {changed}.")
        replays = _replays(new, now), _replays(old, before)
        if replays[1] and not replays[0]:
            raise _not_comparable(f"the baseline has a hit rate for {name}, and the run has lost it")
        if replays[1] and run.setup.model.same(baseline.setup.model) and now.prefixes == before.prefixes:
            pairs += _pairs(*replays, PAIRED_REPLAYS, allowed, label)
        elif replays[0]:
            reason = "the prefixes differ" if replays[1] else "the baseline has none"
            if not baseline.answers:
                raise _not_comparable(reason)
            notes.append(f"{label}The hit rate and overruns are left out, since {reason}.")
        if baseline.answers:
            pairs += _pairs(_answers(new, now), _answers(old, before), PAIRED_ANSWERS, allowed, label)
    tests = [((now - before).tolist(), pair.questions) for pair in pairs for now, before in pair.contrasts]
    chances, most = (
        chances_of_loss(tests) if tests else [],
        max((each.most for each in (*new.entrants, *old.entrants)), default=0),
    )
    return Check(
        [
            each
            for at, pair in enumerate(pairs)
            for each in _judge(pair, allowed[pair.name], chances[2 * at : 2 * at + 2], most)
        ],
        notes,
    )


def _not_comparable(why: str, hint: str = "") -> SophiaError:
    return SophiaError(f"the run and its baseline are not comparable ({why}): run them alike{hint}")


def _checked(standing: Standing) -> dict[str, StoredArm]:
    """Its recipes. A run with none has its baselines checked, and else greedy."""
    arms = standing.run.arms
    kinds = (lambda arm: arm.steers), (lambda arm: not arm.control and arm.method != "greedy"), (lambda arm: True)
    return next(found for wanted in kinds if (found := {name: arm for name, arm in arms.items() if wanted(arm)}))


def _answers(standing: Standing, arm: StoredArm) -> dict[str, Sequence[Sample]]:
    """Those of the arm, and of its random control."""
    own = [each for each in standing.entrants if each.arm is arm]
    controls = [each for entrant in own for each in standing.controls_of(entrant) if each.arm.control == "random"]
    return {role: some[0].answers for role, some in (("sophia", own), ("random", controls)) if some}


def _replays(standing: Standing, arm: StoredArm) -> dict[str, Sequence[Sample]]:
    return next((dict(each.replays) for each in standing.hit_rates if each.arm is arm and arm.steers), {})


@dataclass(frozen=True)
class _Pair:
    """One measure's values by sample, signed so that more is worse."""

    name: str
    label: str  # names its arm, where several are checked
    questions: list[str]
    now: Array
    before: Array
    random_now: Array
    random_before: Array

    @property
    def contrasts(self) -> list[tuple[Array, Array]]:
        """Now and before: the measure itself, and how far it trails its random control."""
        return [(self.now, self.before), (self.now - self.random_now, self.before - self.random_before)]


def _pairs(
    now: Mapping[str, Sequence[Sample]],
    before: Mapping[str, Sequence[Sample]],
    readers: Mapping[str, Reader],
    names: Collection[str],
    label: str,
) -> Iterator[_Pair]:
    """Where the baseline has no random control, the arm stands in for it, and so has no lead to lose."""
    groups = [
        side.get(role, ())
        for role in ("sophia", "random" if "random" in before else "sophia")
        for side in (now, before)
    ]
    if any(identities(group) != identities(groups[0]) for group in groups):
        raise _not_comparable("their samples differ")
    for name in (name for name in names if name in readers and groups[0]):
        values = (_sign(name) * np.array([readers[name](sample) for sample in group], float) for group in groups)
        yield _Pair(name, label, [sample.question_hash for sample in groups[0]], *values)


def _sign(name: str) -> int:
    return -1 if name in _HIGHER_IS_BETTER else 1


def _judge(pair: _Pair, tolerance: float, chances: Sequence[float], budget: float) -> Iterator[Finding]:
    def gap(worse: Array, better: Array) -> Estimate:
        return difference(pair.name, worse.tolist(), better.tolist(), pair.questions, budget)

    def finding(name: str, test: int, sign: int, may_fail: bool = True) -> Finding:
        (now, before), chance = pair.contrasts[test], chances[test]
        loss = gap(now, before)
        verdict = _verdict(
            may_fail and loss.value > tolerance and chance <= FALSE_ALARMS, len(set(pair.questions)) >= FEWEST_QUESTIONS
        )
        return Finding(
            pair.label + name,
            len(set(pair.questions)),
            sign * before.mean() + 0.0,
            sign * now.mean() + 0.0,
            loss,
            tolerance,
            chance,
            verdict,
        )

    tolerance *= pair.before.mean() if pair.name == "tokens" else 1
    yield finding(pair.name, 0, _sign(pair.name))
    if gap(pair.random_before, pair.before).low > 0:
        yield finding(f"{pair.name}: lead over random", 1, -1, may_fail=gap(pair.random_now, pair.now).low <= 0)


def _verdict(failed: bool, enough: bool) -> Literal["pass", "regression", "too few"]:
    return "regression" if failed else "pass" if enough else "too few"


def _row(finding: Finding) -> list[str]:
    loss = f"{finding.loss.value + 0.0:+.3f} [{finding.loss.low + 0.0:+.3f}, {finding.loss.high + 0.0:+.3f}]"
    means = [f"{value:.3f}" for value in (finding.baseline, finding.run)]
    return [
        finding.name,
        str(finding.questions),
        *means,
        loss,
        f"{finding.tolerance:.3f}",
        f"{finding.chance:.4f}",
        finding.verdict,
    ]


_COLUMNS = ["Measure", "Questions", "Baseline", "Run", "Worse by", "Tolerance", "p", "Verdict"]


def summary(check: Check) -> str:
    rule = (
        f"A loss fails when it passes its tolerance, and p, which allows for all measures, is at most {FALSE_ALARMS}. "
        f"A measure needs {FEWEST_QUESTIONS} questions."
    )
    rows = list(map(_row, check.findings))
    return markdown.table(Table(f"Steering check: {check.outcome[0]}", _COLUMNS, rows, " ".join([rule, *check.notes])))


def junit_error(message: str) -> bytes:
    """For a check that could not be made."""
    return _suite([("comparable", "error", message)])


def junit(check: Check) -> bytes:
    def message(finding: Finding) -> str:
        return ", ".join(f"{column}: {cell}" for column, cell in zip(_COLUMNS, _row(finding), strict=True))

    faults = {"regression": "failure", "too few": "error"}
    cases = [(each.name, faults.get(each.verdict), message(each)) for each in check.findings]
    return _suite([*cases, *(("hit_rate", "skipped", note) for note in check.notes if "left out" in note)])


def _suite(cases: Sequence[tuple[str, str | None, str]]) -> bytes:
    """Each case is a name, its kind of fault if it has one, and a message."""
    faults = [fault for _, fault, _ in cases]
    counts = {"tests": len(cases), "failures": faults.count("failure"), "errors": faults.count("error")}
    suite = ElementTree.Element("testsuite", {key: str(n) for key, n in counts.items()}, name="sophia-eval check")
    for name, fault, message in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="sophia", name=name)
        if fault:
            ElementTree.SubElement(case, fault, message=message)
    return ElementTree.tostring(suite, "utf-8", xml_declaration=True)
