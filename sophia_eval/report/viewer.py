"""The HTML report: the tables, accuracy against tokens, and each question's conditions side by side."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Any

from sophia_eval.reasoning.generation import Generation
from sophia_eval.report import curves
from sophia_eval.report.figures import accuracy_against_tokens
from sophia_eval.report.measures import each_step, labels, measure
from sophia_eval.report.pages import embedded, page
from sophia_eval.report.tables import Table
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Answer

_FLAGS = ("fired", "steered", "overran", "repeat")


def report_page(runs: Sequence[Scores], tables: Sequence[Table]) -> str:
    steps = each_step(runs)
    views = [
        {"name": f"{run.settings.model_label}, {run.settings.dataset}, {label}", "questions": _questions(run)}
        for run, label in zip(steps, labels(steps), strict=True)
        if run.texts
    ]
    figures = {}
    if any(run.answers for run in runs):
        figures["Accuracy against tokens"] = accuracy_against_tokens(measure(runs))
        figures["Accuracy against the budget"] = curves.against_budget(runs)
    if curves.sweeps_alpha(runs):
        figures["Accuracy and tokens against alpha"] = curves.against_alpha(runs)
    return page(
        "report.html", tables=tables, figures={title: embedded(each) for title, each in figures.items()}, views=views
    )


def _questions(run: Scores) -> list[dict[str, Any]]:
    grouped: dict[str, dict[str, Answer]] = defaultdict(dict)
    for answer in run.texts:
        number = f"{answer.index}.{answer.sample}" if run.settings.samples > 1 else str(answer.index)
        grouped[number][answer.condition] = answer
    questions = []
    for index, answers in grouped.items():
        greedy = answers["greedy"]
        sophia = answers.get("sophia", greedy)
        filters = {
            "fixed": sophia.correct and not greedy.correct,
            "broken": greedy.correct and not sophia.correct,
            "looping": greedy.generation.repeated > 0,
            "cut": greedy.generation.truncated or sophia.generation.truncated,
        }
        columns = [
            {
                "condition": name,
                "verdict": "cut off" if answer.generation.truncated else "correct" if answer.correct else "wrong",
                "tokens": answer.generation.tokens,
                "blocks": _blocks(answer.generation, greedy.generation.text),
            }
            for name, answer in answers.items()
        ]
        filtered = [name for name, holds in filters.items() if holds]
        questions.append(
            {"index": index, "text": greedy.question, "gold": greedy.gold, "filters": filtered, "columns": columns}
        )
    return questions


def _blocks(made: Generation, greedy: str) -> list[dict[str, Any]]:
    """The whole text, step by step. The block in which it parts from greedy's has two pieces of text.

    It is cut here because a browser counts characters differently.
    """
    parting = next((at for at, (ours, theirs) in enumerate(zip_longest(made.text, greedy)) if ours != theirs), None)
    steps = {step.start: step for step in made.steps if step.end > step.start}
    edges = sorted({0, len(made.text), *(edge for step in steps.values() for edge in (step.start, step.end))})
    blocks = []
    for start, end in pairwise(edges):
        step = steps.get(start)
        parts_here = parting is not None and (start <= parting < end or parting == end == len(made.text))
        blocks.append(
            {
                "text": [made.text[start:parting], made.text[parting:end]] if parts_here else [made.text[start:end]],
                "step": step is not None,
                "state": step and step.state,
                "flags": [flag for flag in _FLAGS if step and getattr(step, flag)],
            }
        )
    return blocks
