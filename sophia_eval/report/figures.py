"""Figures fit for a paper. None relies on colour alone."""

import io
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sophia_eval.report.standings import Standing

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


def accuracy_against_tokens(standings: Sequence[Standing]) -> Figure:
    """A panel for each. Budget forcing is a line that ends at greedy: a method above it is worth having."""
    figure = Figure((8, 4.2 * len(standings)), layout="constrained")
    for standing, axes in zip(standings, figure.subplots(len(standings), squeeze=False).flat, strict=True):
        capped = [each for each in standing.methods if each.condition.partition(":")[0] == "budget"]
        for at, method in enumerate(each for each in standing.methods if each not in capped):
            tokens, share = method.tokens, method.accuracy
            *_, bars = axes.errorbar(
                tokens.value,
                100 * share.value,
                _spread(100 * share.value, 100 * share.low, 100 * share.high),
                _spread(tokens.value, tokens.low, tokens.high),
                SHAPES[at % len(SHAPES)],
                color=COLOURS[(at - 1) % len(COLOURS)],
                markerfacecolor="white" if method.is_control or at >= len(SHAPES) else None,
                markersize=8,
                label=literal(method.name),
            )
            for each in bars:
                each.set(alpha=0.35, linewidth=0.9)
        if capped:
            curve = sorted(filter(None, [*capped, standing.greedy]), key=lambda each: each.tokens.value)
            points = {each: (each.tokens.value, 100 * each.accuracy.value) for each in curve}
            axes.plot(*zip(*points.values(), strict=True), ".--", color="#666666", zorder=1, label="budget forcing")
            for method in capped:
                cap = method.condition.partition(":")[2]
                axes.annotate(cap, points[method], (3, -12), textcoords="offset points", color="#444444", size="small")
        axes.set_title(f"{', '.join(standing.subject)}, {standing.questions} questions", parse_math=False)
        axes.set(xlabel="Tokens a response", ylabel="Accuracy, %")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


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
