"""The paper's Table 1, and beside it what the steps behind those hits were like."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sophia_eval.bank.recipes import RECIPES
from sophia_eval.report.measures import measure
from sophia_eval.report.standings import CONTROLS, HitRate, Standing
from sophia_eval.report.table import MISSING, Table, caveats, number, show
from sophia_eval.store.records import ReplayScore

POOLED = "pooled"
_ORDER = ("greedy", *CONTROLS, "sophia")


def by_recipe(found: Sequence[Standing]) -> dict[str, dict[str, HitRate]]:
    """One model's hit rates, by their recipe and then their dataset."""
    groups: dict[str, dict[str, HitRate]] = {}
    for standing in found:
        for each in standing.hit_rates:
            own = groups.setdefault(each.name, {})
            own[standing.dataset + f" #{len(own) + 1}" * (standing.dataset in own)] = each
    return groups


def with_pooled(rates: dict[str, HitRate]) -> dict[str, HitRate]:
    """If there are several datasets, also all their prefixes together, under the conditions that they share."""
    first, *others = rates.values()
    shared = [name for name in first.replays if all(name in each.replays for each in others)]
    replays = {name: [row for each in rates.values() for row in each.replays[name]] for name in shared}
    return rates | {POOLED: replace(first, replays=dict(replays))} if others else rates


def tables(model: str, found: Sequence[Standing]) -> Iterator[Table]:
    for recipe, rates in by_recipe(found).items():
        arm = next(iter(rates.values())).arm
        goal = arm.goal or (RECIPES[arm.method].goal if arm.method in RECIPES else "that its recipe accepts")
        conditions = [name for name in _ORDER if any(name in each.replays for each in rates.values())]
        doubts = caveats((dataset, each.arm) for dataset, each in rates.items())
        note = (
            "One step is written after each prefix of a training trace at which the gate fires. "
            f"A hit is a next step {goal}. A step that overran is never a hit.{doubts}"
        )
        if arm.states:
            yield _by_state(f"Hit rate by state, %: {model}, {recipe}", rates, conditions, note)
            note = f"An exit is a hit. The column To counts the exits by the state that they reach.{doubts}"
        yield _summary(f"Hit rate: {model}, {recipe}", with_pooled(rates), note)


def _by_state(title: str, rates: dict[str, HitRate], conditions: Sequence[str], note: str) -> Table:
    """The paper's layout: conditions down, and each dataset's states across."""
    groups, columns, cells = [""], ["Condition"], [[*conditions, "Prefixes", "Questions"]]
    for dataset, rate in with_pooled(rates).items():
        present = {row.state for rows in rate.replays.values() for row in rows} if dataset != POOLED else set()
        for state in (*sorted(each for each in present if each is not None), None):
            own = [[row for row in rate.replays.get(name, ()) if state in (None, row.state)] for name in conditions]
            found = [measure("hit_rate", rows) for rows in own]
            behind = next(filter(None, found), None)
            groups.append(dataset)
            columns.append("all" if state is None else f"C{state}")
            counts = map(str, (behind.n, behind.questions)) if behind else (MISSING, MISSING)
            cells.append([*(show(each, interval=False, count=False) for each in found), *counts])
    return Table(title, columns, list(map(list, zip(*cells, strict=True))), note, groups=groups)


def _summary(title: str, rates: dict[str, HitRate], note: str) -> Table:
    def row(dataset: str, rate: HitRate, name: str, rows: Sequence[ReplayScore]) -> list[str]:
        steered = rate.replays.get("sophia") if name != "sophia" else None
        by_state = dataset != POOLED and rate.arm.states
        return [
            *(dataset, name),
            show(measure("hit_rate", rows)),
            show(measure("hit_rate", steered, rows)) if steered else MISSING,
            show(measure("overran", rows), interval=False, count=False),
            show(measure("exit_doubts", rows), interval=False),
            show(measure("tokens_step", rows), interval=False),
            _destinations(rows) if by_state else MISSING,
        ]

    columns = [
        "Dataset",
        "Condition",
        "Hit rate %",
        "Sophia minus it",
        "Overran %",
        "Hits that doubt %",
        "Step tokens",
        "To",
    ]
    rows = [row(dataset, rate, *each) for dataset, rate in rates.items() for each in rate.replays.items()]
    return Table(title, columns, rows, note, keys=2).without_empty_columns()


def _destinations(rows: Sequence[ReplayScore]) -> str:
    counts = Counter(
        "end" if each.reached is None else f"C{each.reached}" for each in rows if each.hit and each.tokens is not None
    )
    return ", ".join(f"{state} {number(counts[state])}" for state in sorted(counts)) or MISSING
