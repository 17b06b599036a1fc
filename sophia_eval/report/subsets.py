"""`report --by`: the questions of a run, split by the value of one of their columns."""

import re
from collections.abc import Mapping
from dataclasses import replace

from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import BENCHMARKS
from sophia_eval.problems.files.row import column_key
from sophia_eval.report.standings import Standing
from sophia_eval.store.records import Scores

_MOST_VALUES = 50


def split_by(standing: Standing, column: str) -> list[Standing]:
    """Without the hit rate, whose prefixes come from other questions."""
    run = standing.run
    labels = {key: {column_key(name): cell for name, cell in each.items()} for key, each in _labels(run).items()}
    values = {key: each.get(column_key(column), "none") for key, each in labels.items()}
    if not any(column_key(column) in each for each in labels.values()):
        known = ", ".join(dict.fromkeys(name for each in labels.values() for name in each)) or "none is known here"
        raise SophiaError(
            f"the questions of {standing.dataset} have no short column {column!r}: use one of theirs ({known})"
        )
    if len(set(values.values())) > _MOST_VALUES:
        raise SophiaError(
            f"the column {column!r} has more than {_MOST_VALUES} values: choose one that groups the questions"
        )

    def part(value: str) -> Standing:
        some = run.on({key for key, each in values.items() if each == value})
        return Standing(
            replace(some, replays=(), environment={}), standing.model, f"{standing.dataset}, {column} {value}"
        )

    def naturally(value: str) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(9), value)

    return [part(value) for value in sorted(set(values.values()), key=naturally)]


def _labels(run: Scores) -> dict[str, Mapping[str, str]]:
    """By each question's hash. A record holds none, so those of a public benchmark are looked up."""
    found: dict[str, Mapping[str, str]] = {each.question_hash: each.labels for each in run.texts if each.labels}
    asked = {each.question_hash for each in run.answers}
    if asked - found.keys() and run.setup.dataset in BENCHMARKS and any(each.split == "test" for each in run.answers):
        found |= {
            each.hash: each.labels for each in BENCHMARKS[run.setup.dataset].problems("test") if each.hash in asked
        }
    return {key: found.get(key, {}) for key in asked}
