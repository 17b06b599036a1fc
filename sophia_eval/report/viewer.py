"""The HTML report: the findings, the responses of any arms side by side, the figures and the tables."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sophia_eval.reasoning.generation import Step
from sophia_eval.report import curves
from sophia_eval.report.figures import accuracy_against_tokens, render
from sophia_eval.report.findings import findings
from sophia_eval.report.measures import labels
from sophia_eval.report.pages import embedded, page
from sophia_eval.report.standings import standings
from sophia_eval.report.tables import Table
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Answer

_FLAGS = ("fired", "steered", "overran", "repeat")  # a step's bits, from the lowest
_TITLE = 60  # characters of a question in the list of them


def report_page(runs: Sequence[Scores], tables: Sequence[Table]) -> str:
    views = [_view(run, label) for run, label in zip(runs, labels(runs), strict=True) if run.texts]
    figures = {}
    if any(run.answers for run in runs):
        figures["Accuracy against tokens"] = accuracy_against_tokens(standings(runs))
        figures["Accuracy against the budget"] = curves.against_budget(runs)
    if curves.sweeps_alpha(runs):
        figures["Accuracy and tokens against alpha"] = curves.against_alpha(runs)
    drawn = {title: embedded(render(each, "svg")) for title, each in figures.items()}
    return page("report.html", findings=findings(runs), tables=tables, figures=drawn, views=views, flags=_FLAGS)


def _view(run: Scores, label: str) -> dict[str, Any]:
    grouped: dict[str, list[Answer]] = defaultdict(list)
    for answer in run.texts:
        grouped[f"{answer.index}.{answer.sample}" if run.settings.samples > 1 else str(answer.index)].append(answer)
    return {
        "name": f"{run.settings.model_label}, {run.settings.dataset}, {label}",
        "arms": list(dict.fromkeys(answer.condition for answer in run.texts)),
        "questions": [_question(number, answers) for number, answers in grouped.items()],
    }


def _question(number: str, answers: Sequence[Answer]) -> dict[str, Any]:
    """What the filters need, by arm. The rest is compressed, and the page opens it only to draw it."""
    made = [answer.generation for answer in answers]
    texts = list(dict.fromkeys(each.text for each in made))
    whole = {
        "question": answers[0].question,
        "gold": answers[0].gold,
        "texts": texts,
        "tokens": [each.tokens for each in made],
        "steps": [[_step(step) for step in each.steps] for each in made],
    }
    return {
        "title": f"{number}: {answers[0].question[:_TITLE]}",
        "verdicts": [each.verdict for each in answers],
        "texts": [texts.index(each.text) for each in made],
        "loops": any(step.repeat for step in made[0].steps),
        "packed": base64.b64encode(zlib.compress(json.dumps(whole, separators=(",", ":")).encode())).decode(),
    }


def _step(step: Step) -> list[int | None]:
    bits = sum(getattr(step, flag) << bit for bit, flag in enumerate(_FLAGS))
    return [step.start, step.end, step.tokens, step.state, bits]
