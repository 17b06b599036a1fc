"""Figures of accuracy and tokens against a setting: the alpha of a sweep, or the budget."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from sophia_eval.errors import SophiaError
from sophia_eval.report.figures import COLOURS, SHAPES, literal, percent_axis
from sophia_eval.report.standings import Entrant, Standing
from sophia_eval.store import arms
from sophia_eval.store.records import AnswerScore

_TITLES = {"acc": "Accuracy, %", "tokens": "Tokens a response"}


def alpha_lines(standing: Standing) -> dict[str, dict[float, Entrant]]:
    """Arms that differ only in alpha, by the name that they share. Empty if there is no sweep."""
    patched = [each for each in standing.entrants if "alpha" in each.arm.settings]
    alike = [replace(each.arm, settings=each.arm.settings | {"alpha": 0}) for each in patched]
    lines = defaultdict[str, dict[float, Entrant]](dict)
    for entrant, name in zip(patched, arms.names(alike), strict=True):
        lines[name][entrant.arm.settings["alpha"]] = entrant
    return lines if any(len(line) > 1 for line in lines.values()) else {}


def against_alpha(found: Sequence[Standing]) -> Figure:
    """A line for each steered arm, which starts from greedy at alpha 0."""
    if not (swept := list(filter(alpha_lines, found))):
        raise SophiaError("there is no sweep to plot: give `run` several values, as in --alpha 0.01 0.02")
    figure = Figure((10, 3.6 * len(swept)), layout="constrained")
    for standing, pair in zip(swept, figure.subplots(len(swept), 2, squeeze=False), strict=True):
        for axes, (name, title) in zip(pair, _TITLES.items(), strict=True):
            for at, (label, line) in enumerate(alpha_lines(standing).items()):
                line = dict(sorted((({0.0: standing.greedy} if standing.greedy else {}) | line).items()))
                points = [each.of(name) for each in line.values()]
                value, low, high = np.array([(m.value, m.low, m.high) for m in points]).T * (
                    100 if name == "acc" else 1
                )
                colour = COLOURS[at % len(COLOURS)]
                axes.plot(list(line), value, marker=SHAPES[at % len(SHAPES)], color=colour, label=literal(label))
                axes.fill_between(list(line), low, high, color=colour, alpha=0.1, linewidth=0)
            axes.set(xlabel="Alpha (0 is greedy)", ylabel=title)
        percent_axis(pair[0])
        pair[0].set_title(f"{standing.model}, {standing.dataset}", loc="left", parse_math=False)
        pair[1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return figure


def accuracy_within(answers: Sequence[AnswerScore], budgets: Sequence[int]) -> list[float]:
    """A lower budget changes no token of a response. It only cuts off, and so makes wrong, those that are longer."""
    lengths = sorted(each.tokens for each in answers if each.correct)
    return (np.searchsorted(lengths, budgets, side="right") / len(answers)).tolist()


def against_budget(found: Sequence[Standing]) -> Figure:
    figure = Figure((8, 3.6 * len(found)), layout="constrained")
    for standing, axes in zip(found, figure.subplots(len(found), squeeze=False).flat, strict=True):
        lines = standing.entrants
        budgets = list(range(max(each.tokens for line in lines for each in line.answers) + 1))
        for at, line in enumerate(lines):
            axes.plot(
                budgets,
                100 * np.array(accuracy_within(line.answers, budgets)),
                color=COLOURS[at % len(COLOURS)],
                marker=SHAPES[at % len(SHAPES)],
                markevery=(at / len(lines) / 6, 1 / 6),
                label=literal(line.name),
            )
        percent_axis(axes)
        axes.set_title(f"{standing.model}, {standing.dataset}", parse_math=False)
        axes.set(xlabel="Budget, in tokens", ylabel=_TITLES["acc"])
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return figure
