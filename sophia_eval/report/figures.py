"""Figures fit for a paper. None relies on colour alone."""

import io
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sophia_eval.report import frontier
from sophia_eval.report.standings import Entrant, Standing

# Okabe and Ito's palette, which the common kinds of colour blindness keep apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999", "#000000")
SHAPES = "os^Dv<>P"


def render(figure: Figure, kind: str) -> bytes:
    """The same bytes for the same figure: no date, and no random ids."""
    data = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "sophia", "pdf.fonttype": 42}):
        figure.savefig(
            data, format=kind, dpi=160, metadata={"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
        )
    return data.getvalue()


def literal(label: str) -> str:
    """A user's name, which a legend must not read as mathematics."""
    return label.replace("$", r"\$")


def _spread(value: float, low: float, high: float) -> list[list[float]]:
    return [[max(value - low, 0)], [max(high - value, 0)]]


def percent_axis(axes: Any) -> None:
    """Keep its y axis within 0 to 100, and at least five points tall."""
    low, high = axes.get_ylim()
    low = max(min(low, high - 5), -0.5)
    axes.set_ylim(low, min(max(high, low + 5), 100.5))


def accuracy_against_tokens(found: Sequence[Standing]) -> Figure:
    """A panel for each. The dashed line is the budget curve, as it is scored: a method above it is worth having."""
    across = min(len(found), 2)
    down = -(-len(found) // across)
    figure = Figure((5.2 * across + 2.2, 3.9 * down), layout="constrained")
    panels = list(figure.subplots(down, across, squeeze=False).flat)
    names = list(
        dict.fromkeys(each.name for standing in found for each in standing.entrants if each not in _curve(standing))
    )
    legend: dict[str, Any] = {}
    for standing, axes in zip(found, panels, strict=False):
        curve = _curve(standing)
        for entrant in standing.entrants:
            at = names.index(entrant.name) if entrant not in curve else None
            style = {"color": "#666666", "fmt": "o", "markersize": 4}
            if at is not None:
                hollow = "white" if entrant.is_control or at >= len(SHAPES) else None
                style = {
                    "color": COLOURS[(at - 1) % len(COLOURS)],
                    "fmt": SHAPES[at % len(SHAPES)],
                    "markersize": 8,
                    "mfc": hollow,
                }
            tokens, share = entrant.tokens, entrant.accuracy
            errors = (
                _spread(100 * share.value, 100 * share.low, 100 * share.high),
                _spread(tokens.value, tokens.low, tokens.high),
            )
            drawn = axes.errorbar(tokens.value, 100 * share.value, *errors, **style)
            for each in drawn[2]:
                each.set(alpha=0.3, linewidth=0.9)
            if at is None:
                label, point = entrant.name.removeprefix("budget:"), (tokens.value, 100 * share.value)
                axes.annotate(
                    literal(label), point, (4, -11), textcoords="offset points", color="#444444", size="small"
                )
            else:
                legend[literal(entrant.name)] = drawn[0]
        if curve:
            points = np.array([(100 * each.accuracy.value, each.tokens.value) for each in curve])
            along = np.union1d(points[:, 1], np.linspace(points[:, 1].min(), points[:, 1].max(), 100))
            [legend["budget curve"]] = axes.plot(along, frontier.height(points, along), "--", color="#666666", zorder=1)
        model = f"{standing.model}\n" * (len({each.model for each in found}) > 1)
        axes.set_title(f"{model}{standing.dataset}, {standing.questions} questions", parse_math=False)
        axes.set(xlabel="Tokens a response", ylabel="Accuracy, %")
        axes.spines[["top", "right"]].set_visible(False)
        percent_axis(axes)
    for unused in panels[len(found) :]:
        unused.set_visible(False)
    if len({each.model for each in found}) == 1:
        figure.suptitle(found[0].model, parse_math=False)
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
    return figure


def _curve(standing: Standing) -> list[Entrant]:
    return list(filter(frontier.on_curve, standing.entrants)) if frontier.has_curve(standing) else []


def analysis_figures(analysis: dict[str, Any]) -> dict[str, Figure]:
    return {"groups": _groups(analysis["groups"]), "transitions": _transitions(analysis), "map": _map(analysis)}


def _groups(groups: dict[str, Any]) -> Figure:
    titles = {
        "tokens": "Reasoning tokens",
        "states_visited": "States visited",
        "self_loop_rate": "Self-loop rate",
        "longest_run": "Longest run",
    }
    figure = Figure((9, 2.8), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        for (label, group), colour, hatch in zip(groups.items(), COLOURS, ("//", "", ".."), strict=False):
            if group["traces"]:
                axes.bar(
                    f"{label}\nn={group['traces']}",
                    group[name]["value"],
                    yerr=_spread(**group[name]),
                    color=colour,
                    hatch=hatch,
                    capsize=3,
                )
        axes.set_title(title)
    return figure


def _transitions(analysis: dict[str, Any]) -> Figure:
    counts = np.array(analysis["transitions"])
    raw = np.argsort([state["raw_id"] for state in analysis["states"]])
    panels = [
        ("Counts, in K-means' own order", counts[np.ix_(raw, raw)], "", "d"),
        ("P(next | current), by mean step", counts / np.maximum(counts.sum(1, keepdims=True), 1), "C", ".2f"),
    ]
    figure = Figure((9, 4), layout="constrained")
    for axes, (title, cells, mark, form) in zip(figure.subplots(1, 2), panels, strict=True):
        axes.imshow(cells, cmap="Blues", vmin=0)
        for (row, column), cell in np.ndenumerate(cells):
            axes.text(
                column,
                row,
                format(cell, form),
                ha="center",
                va="center",
                color="white" if cell > 0.6 * cells.max() else "black",
            )
        ticks, names = range(len(cells)), [f"{mark}{state}" for state in range(len(cells))]
        axes.set(
            title=title,
            xlabel="Next state",
            ylabel="Current state",
            xticks=ticks,
            yticks=ticks,
            xticklabels=names,
            yticklabels=names,
        )
    return figure


def _map(analysis: dict[str, Any]) -> Figure:
    points, states = np.array(analysis["map"]["points"]), np.array(analysis["map"]["states"])
    figure = Figure((6, 4.5), layout="constrained")
    axes = figure.subplots()
    for state, colour, shape in zip(range(len(analysis["states"])), cycle(COLOURS), cycle(SHAPES), strict=False):
        x, y = points[states == state].T
        axes.scatter(x, y, s=9, color=colour, marker=shape, linewidths=0, label=f"C{state}")
    axes.set(title=f"t-SNE of {len(points)} steps", xticks=[], yticks=[])
    axes.legend(markerscale=2, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
