"""A folder of records as a leaderboard: one page that compares them all, and a page for each."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sophia_eval.bank.presets import layers_text
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.problems.benchmark import BENCHMARKS, TASK_PREFIX
from sophia_eval.problems.questions import FILE_SPLIT
from sophia_eval.reasoning.thinking import STYLES
from sophia_eval.report.figures import changes_from_greedy, render
from sophia_eval.report.formats import markdown_table, markdown_text, text
from sophia_eval.report.measures import Measure, labels, measure
from sophia_eval.report.tables import Table, show
from sophia_eval.steering.conditions import BASELINES, CONDITIONS
from sophia_eval.store import files
from sophia_eval.store.records import MANIFEST, Scores
from sophia_eval.store.runs import arm_name

PAGE = "README.md"
FIGURE = "changes.svg"
_MARK = "<!-- Generated from the records by `sophia-eval leaderboard`. -->\n"
_COLUMNS = {
    "Accuracy %": ("acc", None),
    "Accuracy minus greedy": ("acc", "greedy"),
    "Tokens": ("tokens", None),
    "Tokens minus greedy": ("tokens", "greedy"),
    "Cut off %": ("truncated", None),
    "Hit rate %": ("hit_rate", None),
    "Hit rate minus greedy": ("hit_rate", "greedy"),
}


def read_entries(folder: Path) -> dict[str, Scores]:
    """Every record below the folder, by its path."""
    found = sorted(path.parent for path in folder.glob(f"*/**/{MANIFEST}"))
    if not found:
        raise SophiaError(f"{folder} has no record in it: add one with `sophia-eval record RUN --out {folder}/NAME`")
    return {path.relative_to(folder).as_posix(): Scores.load(path) for path in found}


def write_leaderboard(folder: Path) -> int:
    """Returns the number of entries."""
    entries = read_entries(folder)
    texts = {folder / name: page.encode() for name, page in pages(entries).items()}
    for path in texts:
        if path.exists() and not path.read_bytes().startswith(_MARK.strip().encode()):
            raise SophiaError(f"{path} was not generated, and would be lost: move it away")
    figure = changes_from_greedy({name: _pooled(scores) for name, scores in entries.items()})
    figure.set_gid(figure_id(entries))
    files.write_files(texts | {folder / FIGURE: render(figure, "svg")})
    return len(entries)


def figure_id(entries: Mapping[str, Scores]) -> str:
    """Written into the figure, whose bytes depend on matplotlib's version, to say which records it shows."""
    return f"records-{digest({name: scores.hash for name, scores in entries.items()})}"


def pages(entries: Mapping[str, Scores]) -> dict[str, str]:
    own = {f"{name}/{PAGE}": _entry_page(name, scores) for name, scores in entries.items()}
    return {name: _MARK + page for name, page in ({PAGE: _front_page(entries)} | own).items()}


def remake(scores: Scores) -> list[str]:
    """The arguments of the `run` that makes these scores again, all but `--out` and a bank that does not ship."""
    settings, steps = scores.settings, [step.settings for step in scores.steps()]
    given = None if settings.delimiters in STYLES else settings.delimiters
    prefixes = Counter((each.condition, each.state) for each in scores.replays)
    recipes = list(dict.fromkeys(each.recipe for each in steps))
    conditions = [name for name in settings.conditions if name in CONDITIONS]
    sampling = {name: value for name, value in (settings.sampling or {}).items() if name != "seed"}

    def swept(values: Iterable[object]) -> list[object]:
        """Nothing, where each recipe took its own from the bank."""
        pairs = set(zip((each.recipe for each in steps), values := list(values), strict=True))
        return list(dict.fromkeys(values)) if len(pairs) == len(recipes) * len(set(values)) else []

    options: dict[str, Any] = {
        "model": settings.model.name,
        "revision": settings.model.revision,
        "dtype": settings.dtype,
        "quantize": settings.quantize,
        "think-start-token": given and given.start,
        "think-end-token": given and given.end,
        "dataset" if settings.dataset in BENCHMARKS else "task": settings.dataset.removeprefix(TASK_PREFIX),
        "metric": settings.metric or None,
        "questions": "FILE" if any(answer.split == FILE_SPLIT for answer in scores.answers) else None,
        "recipe": " --recipe ".join(recipes).split(),
        "target": settings.target,
        "limit": len({(each.split, each.index) for each in scores.answers}),
        "prefixes": max(prefixes.values(), default=0),
        "max-tokens": settings.max_tokens,
        "alpha": swept(each.alpha for each in steps),
        "layers": swept(layers_text(each.layers) for each in steps),
        "seed": settings.seed,
        "min-dwell": settings.min_dwell,
        "samples": settings.samples if settings.samples > 1 else None,
        "gen-kwargs": ",".join(f"{name}={value}" for name, value in sampling.items()) or None,
        "conditions": conditions if len(conditions) < len(CONDITIONS) else [],
        "baselines": [name for name in settings.conditions if name.partition(":")[0] in BASELINES],
    }
    words = {
        name: value if isinstance(value, list) else [value] for name, value in options.items() if value is not None
    }
    named = [str(word) for name, values in words.items() if values for word in (f"--{name}", *values)]
    return ["run", *named, *["--transfer"] * bool(settings.transferred_from)]


def _pooled(scores: Scores) -> list[Measure]:
    """Over all states, and under the names of the run's arms."""
    variants = dict(zip(labels(scores.steps()), ["", *scores.settings.variants], strict=True))
    return [
        replace(each, condition=arm_name(each.condition, variants[each.recipe]))
        for each in measure([scores])
        if each.state is None
    ]


def _front_page(entries: Mapping[str, Scores]) -> str:
    parts = [
        "# Leaderboard\n",
        "Conditions are paired within an entry. Entries differ in their questions and budgets, so they are not ranked "
        "against each other. Brackets are 95% intervals. An entry's own page has its settings, its hit rate by state, "
        "and the command that remakes it.\n",
        f"![Each condition's paired differences from greedy. The tables give the numbers.]({FIGURE})\n",
    ]
    for name, scores in entries.items():
        found = {(each.condition, each.name, each.versus): each for each in _pooled(scores)}
        rows = [
            [condition, *(show(found.get((condition, *key)), interval=bool(key[1])) for key in _COLUMNS.values())]
            for condition in scores.settings.conditions
        ]
        settings = scores.settings
        title = f"{settings.model_label}, {settings.dataset}, {settings.recipe}"
        note = f"Budget: {settings.max_tokens} tokens. Details: [{markdown_text(name)}]({quote(name)}/{PAGE})."
        parts.append(markdown_table(Table(title, ["Condition", *_COLUMNS], rows, note)))
    return "\n".join(parts)


def _entry_page(name: str, scores: Scores) -> str:
    settings, model = scores.settings, scores.settings.model
    facts = {
        "Model": f"{settings.model_label}, {settings.dtype}",
        "Revision": model.revision or "none",
        "Weights' fingerprint": model.fingerprint,
        "Bank's hash": settings.bank,
        "Questions' hash": settings.questions,
        "Versions": ", ".join(map(" ".join, scores.environment.get("versions", {}).items())),
        "Hardware": scores.environment.get("hardware", ""),
    }
    command = " ".join(shlex.join(["sophia-eval", *remake(scores), "--out", f"out/{name}"]).splitlines())
    return "\n".join(
        [
            f"# {markdown_text(name)}\n",
            "This command holds the settings, and remakes the run. Add `--bank` if its bank does not ship.\n",
            f"```sh\n{command}\n```\n",
            markdown_table(Table("Provenance", ["Item", "Value"], [list(pair) for pair in facts.items()])),
            text([scores], "markdown"),
        ]
    )
