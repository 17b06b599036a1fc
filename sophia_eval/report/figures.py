"""Figures fit for a paper. None relies on colour alone."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sophia_eval.report.measures import Measure
from sophia_eval.steering.conditions import CONDITIONS, USUAL_BASELINES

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


def accuracy_against_tokens(measures: Sequence[Measure]) -> Figure:
    found = {(m.model, m.dataset, m.recipe, m.condition, m.name): m for m in measures if m.versus is None}
    rows = [key[:4] for key in found if key[4] == "acc"]
    panels = list(dict.fromkeys(row[:2] for row in rows))
    figure = Figure((7.5, 3.4 * len(panels)), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(len(panels), squeeze=False).flat, strict=True):
        own = [row for row in rows if row[:2] == panel]
        conditions, recipes = (list(dict.fromkeys(row[at] for row in own)) for at in (3, 2))
        for row in own:
            tokens, acc, style = found[*row, "tokens"], found[*row, "acc"], conditions.index(row[3]) % len(COLOURS)
            axes.errorbar(
                tokens.value,
                100 * acc.value,
                _spread(100 * acc.value, 100 * acc.low, 100 * acc.high),
                _spread(tokens.value, tokens.low, tokens.high),
                SHAPES[style],
                color=COLOURS[style],
                markerfacecolor="white" if recipes.index(row[2]) % 2 else None,
                elinewidth=0.8,
                label=literal(f"{row[2]}, {row[3]}"),
            )
        axes.set_title(", ".join(panel), parse_math=False)
        axes.set(xlabel="Tokens a response", ylabel="Accuracy, %")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return figure


def changes_from_greedy(entries: Mapping[str, Sequence[Measure]]) -> Figure:
    """A row for each entry, with every condition's paired difference and its interval."""
    panels = {"tokens": "Tokens a response", "acc": "Accuracy, points", "hit_rate": "Hit rate, points"}
    used = (each.condition for measures in entries.values() for each in measures if each.versus == "greedy")
    styles = list(dict.fromkeys([*CONDITIONS, *USUAL_BASELINES, *used]))
    figure = Figure((11, 1.3 + 0.62 * len(entries)), layout="constrained")
    handles = {}
    for axes, (name, title) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        scale = 1 if name == "tokens" else 100
        for row, measures in enumerate(entries.values()):
            changes = [each for each in measures if each.name == name and each.versus == "greedy"]
            axes.axhspan(row - 0.5, row + 0.5, color="white" if row % 2 else "#f3f3f3", linewidth=0)
            for at, change in enumerate(changes):
                style = styles.index(change.condition)
                handles[style] = axes.errorbar(
                    scale * change.value,
                    row - 0.5 + (at + 1) / (len(changes) + 1),
                    xerr=_spread(scale * change.value, scale * change.low, scale * change.high),
                    fmt=SHAPES[style % len(SHAPES)],
                    color=COLOURS[style % len(COLOURS)],
                    markerfacecolor="white" if style >= len(SHAPES) else None,
                    markersize=5,
                    elinewidth=1,
                )
        axes.axvline(0, color="black", linewidth=0.6)
        axes.set(title=title, xlabel="Minus greedy, with 95% interval", ylim=(len(entries) - 0.5, -0.5))
        axes.set_yticks(range(len(entries)), [entry.replace("/", "\n") for entry in entries], parse_math=False)
    shown = sorted(handles)
    figure.legend(
        [handles[style] for style in shown],
        [styles[style] for style in shown],
        loc="outside upper center",
        ncols=min(len(styles), 8),
        frameon=False,
    )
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
