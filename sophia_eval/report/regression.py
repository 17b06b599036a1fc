"""`check`: whether a run's steering is worse than a baseline's, on the same questions and prefixes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

import numpy as np

from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.reasoning.states import Array
from sophia_eval.report import markdown
from sophia_eval.report.measures import (
    ANSWER_MEASURES,
    REPLAY_MEASURES,
    Sample,
    by_condition,
    difference,
    identities,
    unpaired,
)
from sophia_eval.report.tables import Table
from sophia_eval.stats import Estimate, chances_of_loss
from sophia_eval.store import files
from sophia_eval.store.records import AnswerScore, Scores
from sophia_eval.store.runs import arm_name

# How much worse a mean may get. For tokens it is a share of the baseline's mean.
TOLERANCES = {"hit_rate": 0.05, "overran": 0.05, "acc": 0.02, "tokens": 0.05, "truncated": 0.05}
FEWEST_SAMPLES = 20
FALSE_ALARMS = 0.04  # over all the tests of a check, with room to spare below 5%
_HIGHER_IS_BETTER = ("hit_rate", "acc")
_EXIT_CODES = {"regression": 1, "too few": 3, "pass": 0}  # the first that occurs decides


@dataclass(frozen=True)
class Finding:
    name: str
    samples: int
    baseline: float
    run: float
    loss: Estimate  # paired; above zero is worse
    tolerance: float
    chance: float  # of so clear a loss in any measure, if the run were no worse
    verdict: Literal["pass", "regression", "too few"]


def compare(
    run: Scores, baseline: Scores, tolerances: Mapping[str, float] | None = None, other_weights: bool = False
) -> list[Finding]:
    """On all that is paired. `left_out` says what is not."""
    for name in tolerances or ():
        require_choice("tolerance", name, TOLERANCES)
    allowed = {**TOLERANCES, **(tolerances or {})}
    changed = unpaired(baseline, run, ("recipe", "target"), any_weights=other_weights)
    if changed := changed or files.differences(*({"sweep": list(each.settings.variants)} for each in (baseline, run))):
        hint = ", or pass --other-weights" * (not other_weights and not _same_weights(run, baseline))
        raise SophiaError(f"the run and its baseline are not comparable ({changed}): run them alike{hint}")
    pairs: list[_Pair] = []
    for variant, new, old in zip(["", *run.settings.variants], run.steps(), baseline.steps(), strict=True):
        if not left_out(new, old):
            pairs += _pairs(new.replays, old.replays, allowed, variant)
        elif not new.answers:
            raise SophiaError(f"the run and its baseline are not comparable ({left_out(new, old)}): run them alike")
        pairs += _pairs(new.answers, old.answers, allowed, variant)
    tests = [((now - before).tolist(), pair.questions) for pair in pairs for now, before in pair.contrasts]
    chances = chances_of_loss(tests) if tests else []
    return [
        finding
        for at, pair in enumerate(pairs)
        for finding in _judge(pair, allowed[pair.name], chances[2 * at : 2 * at + 2], run.settings.max_tokens)
    ]


def _same_weights(run: Scores, baseline: Scores) -> bool:
    return run.settings.model.same(baseline.settings.model)


def left_out(run: Scores, baseline: Scores) -> str:
    """Why the hit rates are not paired, if they are not."""
    if not (run.replays or baseline.replays):
        return ""
    if not _same_weights(run, baseline):
        return "other weights wrote the prefixes"
    return "the prefixes differ" * (run.settings.prefixes != baseline.settings.prefixes)


@dataclass(frozen=True)
class _Pair:
    """One measure's values by sample, signed so that more is worse."""

    name: str
    variant: str  # of a sweep
    questions: list[str]
    now: Array
    before: Array
    random_now: Array
    random_before: Array

    @property
    def contrasts(self) -> list[tuple[Array, Array]]:
        """Now and before: the measure itself, and how far it trails its random control."""
        return [(self.now, self.before), (self.now - self.random_now, self.before - self.random_before)]


def _pairs(new: Sequence[Sample], old: Sequence[Sample], names: Collection[str], variant: str) -> Iterator[_Pair]:
    """Where the baseline has no random control, steering stands in for it, and so has no lead to lose."""
    now, before = by_condition(new), by_condition(old)
    if (new or old) and not (now["sophia"] or before["sophia"]):
        raise SophiaError("neither run has the condition sophia, which is the one to check: add it")
    groups = [
        side[condition]
        for condition in ("sophia", "random" if before["random"] else "sophia")
        for side in (now, before)
    ]
    if any(identities(group) != identities(groups[0]) for group in groups):
        raise SophiaError("the run and its baseline are not comparable (their samples differ): run them alike")
    readers = {} if not groups[0] else ANSWER_MEASURES if isinstance(groups[0][0], AnswerScore) else REPLAY_MEASURES
    for name in (name for name in names if name in readers):
        values = (_sign(name) * np.array([readers[name](sample) for sample in group], float) for group in groups)
        yield _Pair(name, variant, [sample.question_hash for sample in groups[0]], *values)


def _sign(name: str) -> int:
    return -1 if name in _HIGHER_IS_BETTER else 1


def _judge(pair: _Pair, tolerance: float, chances: Sequence[float], budget: int) -> Iterator[Finding]:
    def gap(worse: Array, better: Array) -> Estimate:
        return difference(pair.name, worse.tolist(), better.tolist(), pair.questions, budget)

    def finding(name: str, test: int, sign: int, may_fail: bool = True) -> Finding:
        (now, before), chance = pair.contrasts[test], chances[test]
        loss = gap(now, before)
        verdict = _verdict(may_fail and loss.value > tolerance and chance <= FALSE_ALARMS, len(now) >= FEWEST_SAMPLES)
        return Finding(
            arm_name(name, pair.variant),
            len(now),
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
    return "too few" if not enough else "regression" if failed else "pass"


def outcome(findings: Sequence[Finding]) -> tuple[str, int]:
    """The overall verdict and its exit code."""
    verdicts = {finding.verdict for finding in findings} or {"too few"}
    return next(pair for pair in _EXIT_CODES.items() if pair[0] in verdicts)


def _row(finding: Finding) -> list[str]:
    loss = f"{finding.loss.value + 0.0:+.3f} [{finding.loss.low + 0.0:+.3f}, {finding.loss.high + 0.0:+.3f}]"
    means = [f"{value:.3f}" for value in (finding.baseline, finding.run)]
    return [
        finding.name,
        str(finding.samples),
        *means,
        loss,
        f"{finding.tolerance:.3f}",
        f"{finding.chance:.4f}",
        finding.verdict,
    ]


_COLUMNS = ["Measure", "n", "Baseline", "Run", "Worse by", "Tolerance", "p", "Verdict"]


def summary(findings: Sequence[Finding], run: Scores, baseline: Scores) -> str:
    note = (
        f"A loss fails when it passes its tolerance, and p, which allows for all measures, is at most {FALSE_ALARMS}."
    )
    for reason in dict.fromkeys(filter(None, map(left_out, run.steps(), baseline.steps()))):
        note += f" The hit rate and overruns are left out, since {reason}."
    if (graders := (run.settings.grader, baseline.settings.grader))[0] != graders[1]:
        note += f" Grader {graders[0]} marked the run and grader {graders[1]} the baseline: record the baseline again."
    rows = [_row(each) for each in findings]
    return markdown.table(Table(f"Steering check: {outcome(findings)[0]}", _COLUMNS, rows, note))


def junit_error(message: str) -> bytes:
    """For a check that could not be made."""
    return _suite([("comparable", "error", message)])


def junit(findings: Sequence[Finding]) -> bytes:
    def message(finding: Finding) -> str:
        return ", ".join(f"{column}: {cell}" for column, cell in zip(_COLUMNS, _row(finding), strict=True))

    faults = {"regression": "failure", "too few": "error"}
    return _suite([(each.name, faults.get(each.verdict), message(each)) for each in findings])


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
