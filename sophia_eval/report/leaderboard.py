"""A folder of records as a leaderboard: a small static site, the same in Markdown, and a figure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.report import entries as entry
from sophia_eval.report import frontier, hit_rates, markdown, tables
from sophia_eval.report.figures import accuracy_against_tokens, render
from sophia_eval.report.findings import against_greedy, findings
from sophia_eval.report.pages import embedded, page
from sophia_eval.report.standings import Entrant, Standing, by_model, standings
from sophia_eval.report.table import MISSING, Table, caveats, listed, number, show
from sophia_eval.steering.arms import METHODS
from sophia_eval.steering.baselines.cut import Cut
from sophia_eval.store import files
from sophia_eval.store.joining import unpaired
from sophia_eval.store.records import MANIFEST, Scores

PAGE = "README.md"
WEB_PAGE = "index.html"
FIGURE = "accuracy.svg"
_MARK = "<!-- Generated from the records by `sophia-eval leaderboard`. -->\n"
_COLUMNS = ["Method", "Accuracy %", "Minus greedy", "Tokens", "Tokens saved %", "Cut off %", "Clearly beaten by"]
_HOW_TO_READ = (
    "Within a table, every method has the same questions and budget. Brackets are paired 95% intervals. In a ranking, "
    "methods that are at most one point less accurate than greedy come first, by their tokens, and the others follow "
    "by accuracy. One method clearly beats another if its interval shows it better in accuracy or in tokens, and it "
    "did no worse in the other. That is not corrected for the number of comparisons."
)
_CONTROLS = {
    "random": "The recipe's own gate and strength, along a random direction. It shows what any push would do.",
    "negative": "The recipe's own gate and strength, against its direction.",
    "global": "The recipe's own gate and strength, with one direction for all states.",
    "cut": Cut.about,
}


@dataclass(frozen=True)
class Section:
    """What the leaderboard shows of one model."""

    model: str
    headline: str
    overview: list[Table]
    rankings: list[Table]
    hit_rates: list[Table]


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
    for path in filter(Path.exists, made):
        if (b'id="records-' if path.name == FIGURE else _MARK.strip().encode()) not in path.read_bytes()[:2000]:
            raise SophiaError(f"{path} was not generated, and would be lost: move it away")
    files.write_files(made)
    return len(entries)


def figure_id(entries: Mapping[str, Scores]) -> str:
    """Written into the figure, whose bytes depend on matplotlib's version, to say which records it shows."""
    return f"records-{digest({name: scores.hash for name, scores in entries.items()})}"


def generated(entries: Mapping[str, Scores]) -> dict[str, bytes]:
    """By file name. The figure shows the first model, and there is none if that has no answers."""
    models = by_model(sorted(standings(list(entries.values())), key=_prominence))
    figures = {}
    if first := _main(next(iter(models.values()))):
        figure = accuracy_against_tokens(first)
        figure.set_gid(figure_id(entries))
        figures[FIGURE] = render(figure, "svg")
    front = {
        "sections": [_section(model, own, entries) for model, own in models.items()],
        "how_to_read": _HOW_TO_READ,
        "methods": _glossary(entries),
        "entries": {name: quote(name) for name in entries},
    }
    pages = {
        PAGE: page("leaderboard.md", figure=FIGURE if figures else None, markdown=markdown, **front),
        WEB_PAGE: page("leaderboard.html", figure=embedded(figures[FIGURE]) if figures else None, **front),
    }
    for name, scores in entries.items():
        found, (advice, command) = standings([scores]), entry.command(name, scores)
        own = {"name": name, "findings": findings(found), "tables": [*tables.tables(found), entry.provenance(scores)]}
        own |= {"advice": advice, "command": command, "home": "../" * len(name.split("/"))}
        pages[f"{name}/{PAGE}"] = page("entry.md", markdown=markdown, **own)
        pages[f"{name}/{WEB_PAGE}"] = page("entry.html", **own)
    return figures | {name: (_MARK + text).encode() for name, text in pages.items()}


def _prominence(standing: Standing) -> tuple[object, ...]:
    """Thinking models come first. Of one dataset's runs, that with the budget curve, or else the largest."""
    setup = standing.run.setup
    size = not frontier.has_curve(standing), -len(standing.entrants), -standing.questions, -setup.max_tokens
    return not setup.delimiters, standing.model, standing.dataset, *size


def _main(found: Sequence[Standing]) -> list[Standing]:
    """For each dataset, the most prominent that has answers."""
    return list({each.dataset: each for each in reversed(found) if each.entrants}.values())[::-1]


def _section(model: str, found: Sequence[Standing], entries: Mapping[str, Scores]) -> Section:
    main = _main(found)
    overview = [tables.summary(model, main), *frontier.tables(model, main)] if main else []
    return Section(
        model,
        _headline(model, main),
        [_winners(model, main), *(_linked(each, main, entries) for each in overview)] if main else [],
        [_linked(_ranking(each), [each], entries) for each in found if each.entrants],
        list(hit_rates.tables(model, found)),
    )


def _headline(model: str, main: Sequence[Standing]) -> str:
    if (pooled := frontier.poolable(main)) and (scored := frontier.distances(pooled)):
        best, level = scored[0], [each.name for each in scored[1:] if each.rank == 1]
        above = "{} points ({} to {})".format(*(number(100 * each, 1, True) for each in vars(best.above).values()))
        verdict = "is clearly above" if best.above.low > 0 else "is not clearly above"
        sentence = (
            f"Pooled over {listed(each.dataset for each in pooled)}, {best.name} ranks first, "
            f"and {verdict} the budget curve: {above} at equal tokens."
        )
        return sentence + f" It is level with {listed(level)}." * bool(level)
    if not main:
        return ""
    standing, greedy, winners = main[0], main[0].greedy, main[0].winners()
    where = f"On {standing.dataset} ({standing.terms})"
    if standing.guessing:
        return (
            f"{where}, no method does better than always giving the most common answer, so only tokens tell them apart."
        )
    if not (greedy and winners):
        return f"{where}, no method that keeps greedy's accuracy clearly saves tokens."
    ties = f" It is level with {listed(each.name for each in winners[1:])}." * (len(winners) > 1)
    return f"{where}, {against_greedy(winners[0], greedy, winners[0].name)}.{ties}"


def _winners(model: str, found: Sequence[Standing]) -> Table:
    def row(standing: Standing) -> list[str]:
        winners, greedy = standing.winners(), standing.greedy
        if standing.guessing:
            guess = number(100 * standing.run.setup.commonest_gold)
            return [standing.dataset, f"none: a constant answer scores {guess}%", *[MISSING] * 3]
        best = winners[0] if winners else None
        shares = (show(each.accuracy if each else None, interval=False) for each in (best, greedy))
        return [standing.dataset, listed(each.name for each in winners), _saved(best, greedy), *shares]

    columns = ["Dataset", "Best method", "Tokens saved %", "Accuracy %", "Greedy's accuracy %"]
    note = (
        "The best takes the fewest tokens, of those that keep greedy's accuracy and clearly save some. "
        "Methods that are named together are level, and the figures are the first one's."
    )
    return Table(f"Which method wins: {model}", columns, list(map(row, found)), note)


def _saved(entrant: Entrant | None, greedy: Entrant | None) -> str:
    return (
        "{} [{}, {}]".format(*(round(100 * each) for each in entrant.saved(greedy))) if entrant and greedy else MISSING
    )


def _ranking(standing: Standing) -> Table:
    def row(entrant: Entrant) -> list[str]:
        greedy = None if entrant is standing.greedy else standing.greedy
        stronger = [each.name for each in standing.beaten_by(entrant)]
        return [
            entrant.name,
            show(entrant.accuracy, interval=False),
            show(entrant.measure("acc", greedy) if greedy else None),
            show(entrant.tokens, interval=False),
            _saved(entrant, greedy),
            show(entrant.measure("truncated"), interval=False),
            f"{stronger[0]} and {len(stronger) - 1} more" if stronger[3:] else listed(stronger),
        ]

    note = caveats((standing.dataset, each.arm) for each in standing.entrants).strip()
    return Table(
        f"{standing.model}, {standing.dataset}: {standing.terms}", _COLUMNS, list(map(row, standing.ranked())), note
    )


def _linked(table: Table, found: Sequence[Standing], entries: Mapping[str, Scores]) -> Table:
    """Each row, which starts with an arm's name, leads to the first entry that holds that arm."""

    def holders(name: str) -> Iterator[str]:
        for standing in sorted(found, key=lambda each: each.dataset not in table.title):
            if (arm := standing.run.arms.get(name)) is None:
                continue
            for path, run in entries.items():
                holds = run.answers and any(each.identity == arm.identity for each in run.arms.values())
                if holds and (arm.outside or not unpaired(run, standing.run, ["sampling", "samples"])):
                    yield quote(path)

    return replace(table, links=[next(holders(row[0]), "") for row in table.rows])


def _glossary(entries: Mapping[str, Scores]) -> Table:
    rows: dict[str, list[str]] = {}
    arms = [arm for run in entries.values() for arm in run.arms.values()]
    for arm in arms:
        kind = None if arm.outside else METHODS.get(arm.method)
        about, paper = (vars(kind).get("about", ""), kind.paper) if kind else (arm.about, arm.paper)
        name = arm.title + f":{arm.main.upper()}" * bool(arm.main) + "†" * arm.outside
        rows.setdefault(name, [name, about or MISSING, paper or ("this project" if kind and arm.control else MISSING)])
    used = {arm.control for arm in arms}
    controls = [[f"RECIPE/{name}", about, MISSING] for name, about in _CONTROLS.items() if name in used]
    return Table("What each method does", ["Method", "What it does", "From"], [*rows.values(), *controls])
