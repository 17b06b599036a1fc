"""The HTML report: the findings, the responses of any arms side by side, the figures and the tables."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from sophia_eval.reasoning.generation import Generation, Step
from sophia_eval.report import curves
from sophia_eval.report.figures import accuracy_against_tokens, render
from sophia_eval.report.findings import findings
from sophia_eval.report.pages import embedded, page
from sophia_eval.report.standings import Standing
from sophia_eval.report.table import Table
from sophia_eval.store.runs import Answer

_FLAGS = ("fired", "steered", "overran", "repeat")  # a step's bits, from the lowest
_TITLE = 60  # characters of a question in the list of them


def report_page(found: Sequence[Standing], tables: Sequence[Table]) -> str:
    figures = {}
    if answered := [each for each in found if each.entrants]:
        figures["Accuracy against tokens"] = accuracy_against_tokens(answered)
        figures["Accuracy against the budget"] = curves.against_budget(answered)
    if any(map(curves.alpha_lines, answered)):
        figures["Accuracy and tokens against alpha"] = curves.against_alpha(answered)
    drawn = {title: embedded(render(each, "svg")) for title, each in figures.items()}
    views = [_view(each) for each in found if each.run.texts]
    return page("report.html", findings=findings(found), tables=tables, figures=drawn, views=views, flags=_FLAGS)


def _view(standing: Standing) -> dict[str, Any]:
    run, grouped = standing.run, defaultdict[tuple[str, int], dict[str, Answer]](dict)
    arms = list(dict.fromkeys(answer.condition for answer in run.texts))
    numbers: dict[str, int] = {}
    for answer in run.texts:
        # Responses from another system are numbered by their own file, and share only the question.
        number = numbers.setdefault(answer.question_hash, answer.index)
        grouped[str(number if run.arms[answer.condition].outside else answer.index), answer.sample][
            answer.condition
        ] = answer
    several = any(sample for _, sample in grouped)
    return {
        "name": f"{standing.model}, {standing.dataset}",
        "arms": arms,
        "steers": [run.arms[name].steers for name in arms],
        "questions": [
            _question(f"{number}.{sample}" if several else number, [own[name] for name in arms])
            for (number, sample), own in grouped.items()
            if len(own) == len(arms)
        ],
    }


def _question(number: str, answers: Sequence[Answer]) -> dict[str, Any]:
    """What the filters need, by arm. The rest is compressed, and the page opens it only to draw it."""
    made = [answer.generation for answer in answers]
    texts = list(dict.fromkeys(each.text for each in made))
    whole = {
        "question": answers[0].question,
        "gold": answers[0].gold,
        "texts": texts,
        "responses": list(map(_response, made)),
    }
    return {
        "id": number,
        "title": f"{number}: {answers[0].question[:_TITLE]}",
        "verdicts": [each.verdict for each in answers],
        "texts": [texts.index(each.text) for each in made],
        "loops": any(step.repeat or step.overran for step in made[0].steps),
        "packed": base64.b64encode(zlib.compress(json.dumps(whole, separators=(",", ":")).encode())).decode(),
    }


def _response(made: Generation) -> dict[str, Any]:
    return {
        "tokens": made.tokens,
        "steered": made.steered_tokens,
        "answer": made.answer_start if made.thinking else made.steps[-1].start,
        "steps": list(map(_step, made.steps)),
        "pushed": list(map(astuple, made.pushed or ())),
    }


def _step(step: Step) -> list[int | None]:
    bits = sum(getattr(step, flag) << bit for bit, flag in enumerate(_FLAGS))
    return [step.start, step.end, step.tokens, step.state, bits]
