"""A folder of records as a leaderboard: one page that compares them all, and a page for each."""

import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.problems.questions import FILE_SPLIT
from sophia_eval.reasoning.thinking import STYLES
from sophia_eval.report.figures import changes_from_greedy, render
from sophia_eval.report.formats import FORMATS, markdown_table, markdown_text
from sophia_eval.report.measures import Measure, measure
from sophia_eval.report.tables import Table, show
from sophia_eval.steering.conditions import BASELINES
from sophia_eval.store import files
from sophia_eval.store.records import MANIFEST, Scores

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
    texts = {folder / name: text.encode() for name, text in pages(entries).items()}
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
    return {name: _MARK + text for name, text in ({PAGE: _front_page(entries)} | own).items()}


def remake(scores: Scores) -> list[str]:
    """The arguments of the `run` that makes these scores again, all but `--out` and a bank that does not ship."""
    settings = scores.settings
    given = None if settings.delimiters in STYLES else settings.delimiters
    prefixes = Counter(replay.state for replay in scores.replays if replay.condition == "greedy")
    options = {
        "model": settings.model.name,
        "revision": settings.model.revision,
        "dtype": settings.dtype,
        "quantize": settings.quantize,
        "think-start-token": given and given.start,
        "think-end-token": given and given.end,
        "dataset": settings.dataset,
        "questions": "FILE" if any(answer.split == FILE_SPLIT for answer in scores.answers) else None,
        "recipe": settings.recipe,
        "target": settings.target,
        "limit": sum(answer.condition == "greedy" for answer in scores.answers),
        "prefixes": max(prefixes.values(), default=0),
        "max-tokens": settings.max_tokens,
        "alpha": settings.alpha,
        "layers": _layers(settings.layers),
        "seed": settings.seed,
        "min-dwell": settings.min_dwell,
    }
    baselines = [name for name in settings.conditions if name in BASELINES]
    named = [word for name, value in options.items() if value is not None for word in (f"--{name}", str(value))]
    return ["run", *named, *(["--baselines", *baselines] if baselines else [])]


def _layers(layers: tuple[int, ...]) -> str:
    unbroken = len(layers) == layers[-1] - layers[0] + 1
    return f"{layers[0]}-{layers[-1]}" if unbroken else "+".join(map(str, layers))


def _pooled(scores: Scores) -> list[Measure]:
    return [each for each in measure([scores]) if each.state is None]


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
            FORMATS["markdown"]([scores]),
        ]
    )
