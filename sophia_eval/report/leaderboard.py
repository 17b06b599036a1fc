"""A folder of records as a leaderboard: a front page in Markdown and in HTML, a figure, and a page for each entry."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from urllib.parse import quote

from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.report import markdown
from sophia_eval.report.entries import entry_page
from sophia_eval.report.figures import accuracy_against_tokens, render
from sophia_eval.report.findings import against_greedy, listed
from sophia_eval.report.measures import by_condition, each_step, labels
from sophia_eval.report.pages import embedded, page
from sophia_eval.report.standings import Method, Standing, standings
from sophia_eval.report.tables import MISSING, Table, replayed_conditions, show, what_a_hit_is
from sophia_eval.store import files
from sophia_eval.store.records import MANIFEST, ReplayScore, Scores

PAGE = "README.md"
WEB_PAGE = "index.html"
FIGURE = "accuracy.svg"
_MARK = "<!-- Generated from the records by `sophia-eval leaderboard`. -->\n"
_COLUMNS = ["Method", "Accuracy %", "Minus greedy", "Tokens", "Tokens saved %", "Cut off %", "Clearly beaten by"]
_HOW_TO_READ = (
    "Within a table, every method has the same questions and budget. Methods that are at most one point less accurate "
    "than greedy come first, by their tokens, and the others follow by accuracy. A recipe's name alone means steering "
    "by it; its controls follow a slash. Brackets are paired 95% intervals. One method clearly beats another if its "
    "interval shows it better in accuracy or in tokens, and it did no worse in the other. That is not corrected for "
    "the number of comparisons."
)


def read_entries(folder: Path) -> dict[str, Scores]:
    """Every record below the folder, by its path."""
    found = sorted(path.parent for path in folder.glob(f"*/**/{MANIFEST}"))
    if not found:
        raise SophiaError(f"{folder} has no record in it: add one with `sophia-eval record RUN --out {folder}/NAME`")
    return {path.relative_to(folder).as_posix(): Scores.load(path) for path in found}


def write_leaderboard(folder: Path) -> int:
    """Returns the number of entries."""
    entries = read_entries(folder)
    made = {folder / name: content for name, content in generated(entries).items()}
    for path in made:
        if path.name != FIGURE and path.exists() and not path.read_bytes().startswith(_MARK.strip().encode()):
            raise SophiaError(f"{path} was not generated, and would be lost: move it away")
    files.write_files(made)
    return len(entries)


def figure_id(entries: Mapping[str, Scores]) -> str:
    """Written into the figure, whose bytes depend on matplotlib's version, to say which records it shows."""
    return f"records-{digest({name: scores.hash for name, scores in entries.items()})}"


def generated(entries: Mapping[str, Scores]) -> dict[str, bytes]:
    """By file name. The figure shows the first model, and there is none if no entry has answers."""
    found = standings(list(entries.values()))
    main = [each for at, each in enumerate(found) if each.subject not in [other.subject for other in found[:at]]]
    figures = {}
    if main:
        figure = accuracy_against_tokens([each for each in main if each.subject[0] == main[0].subject[0]])
        figure.set_gid(figure_id(entries))
        figures[FIGURE] = render(figure, "svg")
    front = {
        "headline": _headline(main[0]) if main else None,
        "summary": _summary(main),
        "how_to_read": _HOW_TO_READ,
        "rankings": list(map(_ranking, found)),
        "hit_rates": list(_hit_rates(list(entries.values()))),
        "entries": {name: f"{quote(name)}/{PAGE}" for name in entries},
    }
    pages = {f"{name}/{PAGE}": entry_page(name, scores) for name, scores in entries.items()}
    pages[PAGE] = page("leaderboard.md", figure=FIGURE, markdown=markdown, **front)
    pages[WEB_PAGE] = page("leaderboard.html", figure=embedded(figures[FIGURE]) if figures else None, **front)
    return figures | {name: (_MARK + text).encode() for name, text in pages.items()}


def _headline(standing: Standing) -> str:
    where, greedy, best = f"With {' on '.join(standing.subject)} ({standing.terms})", standing.greedy, standing.winner()
    if not (greedy and best):
        return f"{where}, no method that keeps greedy's accuracy clearly saves tokens."
    return f"{where}, the best method is {best.name}: {against_greedy(best, greedy, 'it')}."


def _summary(found: Sequence[Standing]) -> Table:
    def row(standing: Standing) -> list[str]:
        greedy, best = standing.greedy, standing.winner()
        shares = (show(each.accuracy if each else None, interval=False) for each in (best, greedy))
        return [*standing.subject, best.name if best else "none", _saved(best, greedy), *shares]

    columns = ["Model", "Dataset", "Best method", "Tokens saved %", "Accuracy %", "Greedy's accuracy %"]
    note = "The best takes the fewest tokens, of those that keep greedy's accuracy and clearly save some."
    return Table("Which method wins", columns, list(map(row, found)), note)


def _saved(method: Method | None, greedy: Method | None) -> str:
    return "{} [{}, {}]".format(*(round(100 * each) for each in method.saved(greedy))) if method and greedy else MISSING


def _ranking(standing: Standing) -> Table:
    def row(method: Method) -> list[str]:
        greedy = None if method is standing.greedy else standing.greedy
        stronger = standing.beaten_by(method)
        return [
            method.name,
            show(method.accuracy, interval=False),
            show(method.measure("acc", greedy) if greedy else None),
            show(method.tokens, interval=False),
            _saved(method, greedy),
            show(method.measure("truncated"), interval=False),
            f"{stronger[0].name} and {len(stronger) - 1} more" if stronger[3:] else listed(stronger),
        ]

    title = f"{', '.join(standing.subject)}: {standing.terms}"
    return Table(title, _COLUMNS, list(map(row, standing.ranked())))


def _hit_rates(runs: Sequence[Scores]) -> Iterator[Table]:
    """The layout of the paper's Table 1: a block for each model, conditions down, and datasets with states across."""
    steps = sorted((each for each in each_step(runs) if each.replays), key=lambda each: not each.settings.delimiters)
    blocks: dict[tuple[str, str], list[Scores]] = {}
    for step, label in zip(steps, labels(steps), strict=True):
        blocks.setdefault((step.settings.model_label, label), []).append(step)
    for (model, recipe), own in blocks.items():
        conditions = replayed_conditions(own)
        columns = {"Condition": [*conditions, "Prefixes"]}
        for step in own:
            dataset, groups = step.settings.dataset, [by_condition(step.replays)[each] for each in conditions]
            states = sorted({each.state for each in step.replays if each.state is not None})
            if states:
                columns[f"{dataset} {' / '.join(f'C{state}' for state in states)}"] = _by_state(groups, states)
            columns[f"{dataset} all" if states else dataset] = _by_state(groups)
        rows = list(map(list, zip(*columns.values(), strict=True)))
        yield Table(f"{model}, {recipe}", list(columns), rows, what_a_hit_is(own[0]))


def _by_state(conditions: Sequence[Sequence[ReplayScore]], states: Sequence[int | None] = (None,)) -> list[str]:
    """A column: each condition's percent of hits in these states, and then the count of prefixes. None pools them."""
    hits = [[[each.hit for each in own if state in (None, each.state)] for state in states] for own in conditions]
    shares = [" / ".join(f"{100 * fmean(each):.1f}" if each else MISSING for each in own) for own in hits]
    return [*shares, " / ".join(str(max(map(len, state))) for state in zip(*hits, strict=True))]
