"""Putting runs that are paired into one, so that any of their arms can be compared."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from sophia_eval.store import arms, runs
from sophia_eval.store.arms import StoredArm
from sophia_eval.store.records import Scores


def unpaired(one: Scores, other: Scores, relaxed: Sequence[str] = ()) -> str:
    """What keeps two runs from being compared sample by sample."""
    answered = one.answers and other.answers
    return one.setup.differences(other.setup, [*relaxed, *(() if answered else runs.ABOUT_ANSWERS)])


def joined(found: Iterable[Scores], later_wins: bool = False) -> list[Scores]:
    """As few runs as can hold them all.

    Two runs that give one arm different results, as two machines may give greedy, stay apart: each of their other arms
    was measured against its own. With `later_wins`, the later result replaces the earlier instead.
    """
    groups: list[Scores] = []
    for run in found:
        for at, group in enumerate(groups):
            if not unpaired(group, run) and (later_wins or _agree(group, run)):
                groups[at] = _both(group, run, later_wins)
                break
        else:
            groups.append(run)
    return groups


def _by_arm(run: Scores, kind: str) -> dict[str, list[Any]]:
    """By the arm's identity."""
    identities = {name: arm.identity for name, arm in run.arms.items()}
    rows: dict[str, list[Any]] = {}
    for row in getattr(run, kind):
        rows.setdefault(identities[row.condition], []).append(row)
    return rows


def _agree(one: Scores, other: Scores) -> bool:
    def results(run: Scores, kind: str) -> dict[str, list[Any]]:
        return {arm: [row.result for row in rows] for arm, rows in _by_arm(run, kind).items()}

    pairs = [(results(one, kind), results(other, kind)) for kind in ("answers", "replays")]
    return all(ours[arm] == theirs[arm] for ours, theirs in pairs for arm in ours.keys() & theirs.keys())


def _both(first: Scores, second: Scores, later_wins: bool) -> Scores:
    every: dict[str, StoredArm] = {}
    for arm in (*first.arms.values(), *second.arms.values()):
        known = every.get(arm.identity, arm)
        every[arm.identity] = replace(arm if later_wins else known, prefixes=arm.prefixes or known.prefixes)
    every = dict(sorted(every.items(), key=lambda pair: pair[1].method != "greedy"))
    names = dict(zip(every, arms.names(list(every.values())), strict=True))

    def rows(kind: str) -> tuple[Any, ...]:
        old, new = _by_arm(first, kind), _by_arm(second, kind)
        chosen = old | new if later_wins else new | old
        return tuple(replace(row, condition=name) for arm, name in names.items() for row in chosen.get(arm, ()))

    return Scores(
        (first if first.answers or not second.answers else second).setup,
        {names[identity]: arm for identity, arm in every.items()},
        None,
        runs.together([first.environment, second.environment]),
        *(rows("answers"), rows("replays"), rows("texts")),
    )


def gathered(found: Sequence[Scores]) -> list[Scores]:
    """For a report: paired runs joined, those of several seeds as samples of one, and outside responses beside them."""
    outside = [run for run in found if any(arm.outside for arm in run.arms.values())]
    groups: list[Scores] = []
    for run in joined(run for run in found if not any(run is each for each in outside)):
        at = next((at for at, group in enumerate(groups) if _differ_in_seed(group, run)), len(groups))
        groups[at : at + 1] = [_stacked(groups[at], run) if at < len(groups) else run]
    for run in outside:
        groups = _beside(groups, run)
    return groups


def _differ_in_seed(one: Scores, other: Scores) -> bool:
    def unseeded(run: Scores) -> tuple[object, ...]:
        arms = {name: replace(arm, settings=arm.settings | {"seed": 0}).identity for name, arm in run.arms.items()}
        return (run.setup.sampling or {}) | {"seed": 0}, arms

    sampled = one.setup.sampling and other.setup.sampling and one.setup.sampling != other.setup.sampling
    return bool(sampled) and unseeded(one) == unseeded(other) and not unpaired(one, other, ["sampling", "samples"])


def _stacked(first: Scores, second: Scores) -> Scores:
    """The second's responses become further samples of the first's questions."""
    count, order = first.setup.samples, {name: at for at, name in enumerate(first.arms)}

    def rows(kind: str) -> tuple[Any, ...]:
        later = (replace(row, sample=row.sample + count) for row in getattr(second, kind))
        return tuple(
            sorted([*getattr(first, kind), *later], key=lambda row: (order[row.condition], row.index, row.sample))
        )

    setup = replace(first.setup, samples=count + second.setup.samples)
    environment = runs.together([first.environment, second.environment])
    return replace(first, setup=setup, environment=environment, answers=rows("answers"), texts=rows("texts"))


def _beside(groups: list[Scores], outside: Scores) -> list[Scores]:
    """Responses from another system pair by question alone, with every run whose questions they all answer.

    If there is none, they pair with the run that shares the most questions, on just those.
    """
    own = {row.question_hash for row in outside.answers}

    def shared(group: Scores) -> set[str]:
        one, other = group.setup, outside.setup
        same = one.model.name == other.model.name or (one.model.fingerprint and one.model.same(other.model))
        return own & {row.question_hash for row in group.answers} if same and one.dataset == other.dataset else set()

    def both(group: Scores) -> Scores:
        return _both(group.on(shared(group)), outside.on(shared(group)), later_wins=False)

    whole = [bool(group.answers) and group.on(shared(group)).answers == group.answers for group in groups]
    if any(whole):
        return [both(group) if covered else group for group, covered in zip(groups, whole, strict=True)]
    best = max(groups, key=lambda group: len(shared(group)), default=outside)
    return [*groups, replace(both(best), replays=()) if best is not outside and shared(best) else outside]
