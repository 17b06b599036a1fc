"""`check`: whether a run's steering is worse than a baseline's, on the same questions and prefixes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

import numpy as np

from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.reasoning.states import Array
from sophia_eval.report.formats import markdown_table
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
from sophia_eval.store.records import AnswerScore, Scores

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


def compare(run: Scores, baseline: Scores, tolerances: Mapping[str, float] | None = None) -> list[Finding]:
    for name in tolerances or ():
        require_choice("tolerance", name, TOLERANCES)
    allowed = {**TOLERANCES, **(tolerances or {})}
    if changed := unpaired(baseline, run, also=("recipe", "target", "prefixes")):
        raise SophiaError(f"the run and its baseline are not comparable ({changed}): run them alike")
    pairs = [
        pair
        for new, old in ((run.replays, baseline.replays), (run.answers, baseline.answers))
        for pair in _pairs(new, old, allowed)
    ]
    tests = [((now - before).tolist(), pair.questions) for pair in pairs for now, before in pair.contrasts]
    chances = chances_of_loss(tests) if tests else []
    return [
        finding
        for at, pair in enumerate(pairs)
        for finding in _judge(pair, allowed[pair.name], chances[2 * at : 2 * at + 2], run.settings.max_tokens)
    ]


@dataclass(frozen=True)
class _Pair:
    """One measure's values by sample, signed so that more is worse."""

    name: str
    questions: list[str]
    now: Array
    random_now: Array
    before: Array
    random_before: Array

    @property
    def contrasts(self) -> list[tuple[Array, Array]]:
        """Now and before: the measure itself, and how far it trails its random control."""
        return [(self.now, self.before), (self.now - self.random_now, self.before - self.random_before)]


def _pairs(new: Sequence[Sample], old: Sequence[Sample], names: Collection[str]) -> Iterator[_Pair]:
    groups = [by_condition(side)[condition] for side in (new, old) for condition in ("sophia", "random")]
    if any(identities(group) != identities(groups[0]) for group in groups):
        raise SophiaError("the run and its baseline are not comparable (their samples differ): run them alike")
    readers = {} if not groups[0] else ANSWER_MEASURES if isinstance(groups[0][0], AnswerScore) else REPLAY_MEASURES
    for name in (name for name in names if name in readers):
        values = (_sign(name) * np.array([readers[name](sample) for sample in group], float) for group in groups)
        yield _Pair(name, [sample.question_hash for sample in groups[0]], *values)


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
            name, len(now), sign * before.mean() + 0.0, sign * now.mean() + 0.0, loss, tolerance, chance, verdict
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


def summary(findings: Sequence[Finding], graders: tuple[int, int]) -> str:
    note = (
        f"A loss fails when it passes its tolerance, and p, which allows for all measures, is at most {FALSE_ALARMS}."
    )
    if graders[0] != graders[1]:
        note += f" Grader {graders[0]} marked the run and grader {graders[1]} the baseline: record the baseline again."
    rows = [_row(each) for each in findings]
    return markdown_table(Table(f"Steering check: {outcome(findings)[0]}", _COLUMNS, rows, note))


def junit_error(message: str) -> bytes:
    """For a check that could not be made."""
    suite = ElementTree.Element("testsuite", tests="1", failures="0", errors="1", name="sophia-eval check")
    ElementTree.SubElement(
        ElementTree.SubElement(suite, "testcase", classname="sophia", name="comparable"), "error", message=message
    )
    return ElementTree.tostring(suite, "utf-8", xml_declaration=True)


def junit(findings: Sequence[Finding]) -> bytes:
    verdicts = [finding.verdict for finding in findings]
    counts = {"tests": len(verdicts), "failures": verdicts.count("regression"), "errors": verdicts.count("too few")}
    suite = ElementTree.Element(
        "testsuite", {key: str(count) for key, count in counts.items()}, name="sophia-eval check"
    )
    for finding in findings:
        case = ElementTree.SubElement(suite, "testcase", classname="sophia", name=finding.name)
        if finding.verdict != "pass":
            message = ", ".join(f"{column}: {cell}" for column, cell in zip(_COLUMNS, _row(finding), strict=True))
            ElementTree.SubElement(case, "failure" if finding.verdict == "regression" else "error", message=message)
    return ElementTree.tostring(suite, "utf-8", xml_declaration=True)
