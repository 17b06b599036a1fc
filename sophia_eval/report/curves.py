"""Figures of accuracy and tokens against a setting: the alpha of a sweep, or the budget."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from sophia_eval.errors import SophiaError
from sophia_eval.report.figures import COLOURS, SHAPES, literal
from sophia_eval.report.measures import by_condition, each_step, labels, measure
from sophia_eval.steering.conditions import PATCHED
from sophia_eval.store.records import AnswerScore, Scores

_TITLES = {"acc": "Accuracy, %", "tokens": "Tokens a response"}


def sweeps_alpha(runs: Sequence[Scores]) -> bool:
    steps = [step.settings for step in each_step(runs) if step.answers]
    return len({(each.dataset, each.recipe, each.alpha) for each in steps}) > len(
        {(each.dataset, each.recipe) for each in steps}
    )


def against_alpha(runs: Sequence[Scores]) -> Figure:
    """A line for each steered condition, which starts from greedy at alpha 0."""
    if not sweeps_alpha(runs):
        raise SophiaError("there is no sweep to plot: give `run` several values, as in --alpha 0.01 0.02")
    found = {(m.model, m.dataset, m.recipe, m.condition, m.name): m for m in measure(runs) if m.versus is None}
    steps = each_step(runs)
    panels = defaultdict[tuple[str, str], dict[str, dict[float, tuple[str, str]]]](dict)
    greedy: dict[tuple[str, str], tuple[str, str]] = {}
    for step, label in zip(steps, labels(steps), strict=True):
        own, panel = step.settings, (step.settings.model_label, step.settings.dataset)
        for condition in by_condition(step.answers):
            if condition == "greedy":
                greedy.setdefault(panel, (label, condition))
            elif condition in PATCHED and own.alpha is not None:
                layers = f", layers {own.layers[0]}-{own.layers[-1]}" * (
                    len({each.settings.layers for each in steps}) > 1
                )
                panels[panel].setdefault(f"{own.recipe}{layers}, {condition}", {})[own.alpha] = label, condition
    figure = Figure((10, 3.6 * len(panels)), layout="constrained")
    for (panel, lines), pair in zip(panels.items(), figure.subplots(len(panels), 2, squeeze=False), strict=True):
        for axes, (name, title) in zip(pair, _TITLES.items(), strict=True):
            for at, (line, rows) in enumerate(lines.items()):
                rows = dict(sorted((({0.0: greedy[panel]} if panel in greedy else {}) | rows).items()))
                points = [found[*panel, *row, name] for row in rows.values()]
                value, low, high = np.array([(m.value, m.low, m.high) for m in points]).T * (
                    100 if name == "acc" else 1
                )
                colour = COLOURS[at % len(COLOURS)]
                axes.plot(list(rows), value, marker=SHAPES[at % len(SHAPES)], color=colour, label=literal(line))
                axes.fill_between(list(rows), low, high, color=colour, alpha=0.1, linewidth=0)
            axes.set(xlabel="Alpha (0 is greedy)", ylabel=title)
        pair[0].set_title(", ".join(panel), loc="left", parse_math=False)
        pair[1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return figure


def accuracy_within(answers: Sequence[AnswerScore], budgets: Sequence[int]) -> list[float]:
    """A lower budget changes no token of a response. It only cuts off, and so makes wrong, those that are longer."""
    lengths = sorted(each.tokens for each in answers if each.correct)
    return (np.searchsorted(lengths, budgets, side="right") / len(answers)).tolist()


def against_budget(runs: Sequence[Scores]) -> Figure:
    steps = [step for step in each_step(runs) if step.answers]
    panels = defaultdict(list)
    for step, label in zip(steps, labels(steps), strict=True):
        for condition, answers in by_condition(step.answers).items():
            if not (condition == "greedy" and step.shares_greedy):
                panels[step.settings.model_label, step.settings.dataset].append((f"{label}, {condition}", answers))
    figure = Figure((8, 3.6 * len(panels)), layout="constrained")
    for (panel, lines), axes in zip(panels.items(), figure.subplots(len(panels), squeeze=False).flat, strict=True):
        budgets = list(range(max(each.tokens for _, answers in lines for each in answers) + 1))
        for at, (line, answers) in enumerate(lines):
            axes.plot(
                budgets,
                100 * np.array(accuracy_within(answers, budgets)),
                color=COLOURS[at % len(COLOURS)],
                marker=SHAPES[at % len(SHAPES)],
                markevery=(at / len(lines) / 6, 1 / 6),
                label=literal(line),
            )
        axes.set_title(", ".join(panel), parse_math=False)
        axes.set(xlabel="Budget, in tokens", ylabel=_TITLES["acc"])
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return figure
