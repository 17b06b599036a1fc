"""Writing an analysis out: one page, its numbers as JSON, and its figures as files."""

from pathlib import Path
from typing import Any

from sophia_eval.bank.health import caution
from sophia_eval.report.figures import analysis_figures, render
from sophia_eval.report.pages import embedded, page
from sophia_eval.report.table import MISSING, Table
from sophia_eval.store import files
from sophia_eval.store.formats import ANALYSIS

_MEASURES = {
    "tokens": ("Reasoning tokens", ".0f"),
    "steps": ("Steps", ".1f"),
    "states_visited": ("States visited", ".2f"),
    "self_loop_rate": ("Self-loop rate", ".2f"),
    "longest_run": ("Longest run", ".1f"),
}


def write_analysis(analysis: dict[str, Any], out: Path) -> None:
    figures = analysis_figures(analysis)
    for name, figure in figures.items():
        for kind in ("pdf", "png"):
            files.write_bytes(out / "figures" / f"{name}.{kind}", render(figure, kind))
    files.write_json(out / "analysis.json", {"format": ANALYSIS.version, **analysis})
    html = page(
        "analysis.html",
        analysis=analysis,
        figures={name: embedded(render(figure, "svg")) for name, figure in figures.items()},
        groups=_groups(analysis),
        topic=_topic(analysis["topic"]["one_state_traces"]),
        banks=[table for name, summary in analysis["banks"].items() for table in _health(name, summary)],
    )
    files.write_bytes(out / "index.html", html.encode(errors="replace"))


def _groups(analysis: dict[str, Any]) -> Table:
    groups = analysis["groups"] | {"incorrect minus correct, at matched length": analysis["matched"]}
    rows = [
        [
            label,
            str(group["traces"]),
            *(
                "{value:{0}} [{low:{0}}, {high:{0}}]".format(form, **group[name])
                for name, (_, form) in _MEASURES.items()
            ),
        ]
        for label, group in groups.items()
        if group["traces"]
    ]
    note = "Means with 95% intervals, over traces of two steps or more. Matched pairs are within 25% in steps."
    return Table(
        "Correct and incorrect traces", ["Traces", "n", *(title for title, _ in _MEASURES.values())], rows, note
    )


def _topic(one_state: float | None) -> str:
    if one_state is None:
        return "The traces are too short to tell whether the states follow the reasoning."
    verdict = "follow the problem's topic more than the reasoning" if one_state > 0.5 else "tell more than the topic"
    return f"{one_state:.0%} of traces with three steps or more never leave one state: the states {verdict}."


def _health(name: str, summary: dict[str, Any]) -> list[Table]:
    def number(value: float | None) -> str:
        return MISSING if value is None else f"{value:.2f}"

    def row(state: int) -> list[str]:
        if not (support := summary["vectors"].get(f"exit.{state}")):
            return [f"C{state}", MISSING, MISSING, MISSING, "No vector."]
        verdict = f"It {caution(support) or 'tells unseen crossers from stayers'}."
        return [f"C{state}", str(support["toward"]), str(support["away"]), number(support["separation"]), verdict]

    names = [f"C{state}" for state in range(len(summary["states"]))]
    rows = list(map(row, range(len(names))))
    cosines = [[state, *map(number, row)] for state, row in zip(names, summary["cosines"], strict=True)]
    return [
        Table(
            f"Health of {name}",
            ["State", "Crossers", "Stayers", "Unseen AUC", "In words"],
            rows,
            _topic(summary["one_state_traces"]),
        ),
        Table(
            f"Cosines between the vectors of {name}",
            ["", *names],
            cosines,
            "Near 1, one global vector would do as well.",
        ),
    ]
