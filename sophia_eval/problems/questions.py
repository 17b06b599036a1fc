"""A question with its gold answer."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sophia_eval.hashing import digest
from sophia_eval.problems.identity import question_hash, stem_of

FILE_SPLIT = "file"  # the split of questions that come from a user's file
LETTERS = "ABCDEFGHIJ"
_LONGEST_LABEL = 40  # characters in a cell by which a report may group questions


@dataclass(frozen=True)
class Problem:
    dataset: str
    split: str
    index: int
    question: str  # with its options, if it has any
    gold: str
    copy: int = 0  # how many earlier rows ask the same. Each copy gets samples of its own
    labels: Mapping[str, str] = field(default_factory=dict, compare=False)  # its row's short cells, such as `level`

    @property
    def hash(self) -> str:
        return question_hash(self.question)


class QuestionIndex:
    """Finds a question by its key in another copy of its dataset, where its place or its options may differ."""

    def __init__(self, problems: Iterable[Problem], key: Callable[[Problem], str]) -> None:
        self._by_stem: dict[str, list[tuple[str, Problem]]] = defaultdict(list)
        for problem in problems:
            own = key(problem)
            self._by_stem[stem_of(own)].append((own, problem))

    def find(self, key: str, index: int | None = None) -> Problem | None:
        alike = self._by_stem[stem_of(key)]
        return max(alike, key=lambda each: (each[0] == key, each[1].index == index))[1] if alike else None


def with_options(stem: str, options: Sequence[str]) -> str:
    return "\n".join([stem, *(f"{letter}) {option}" for letter, option in zip(LETTERS, options, strict=False))])


def labels_in(row: Mapping[str, Any]) -> dict[str, str]:
    cells = {str(name): str(cell) for name, cell in row.items() if isinstance(cell, str | int | float)}
    return {name: cell for name, cell in cells.items() if len(cell) <= _LONGEST_LABEL}


def commonest_gold(problems: Sequence[Problem]) -> float:
    """The share of these that one constant answer gets right."""
    return max(Counter(each.gold for each in problems).values(), default=0) / max(len(problems), 1)


def shuffled(problems: Sequence[Problem], seed: int | None) -> list[Problem]:
    """In an order that depends on the seed and on their text alone. Without a seed, as they stand."""
    return list(problems) if seed is None else sorted(problems, key=lambda each: digest(seed, each.hash))


def with_copies_numbered(problems: Iterable[Problem]) -> list[Problem]:
    seen, numbered = Counter[str](), []
    for problem in problems:
        numbered.append(replace(problem, copy=seen[key]) if seen[key := problem.hash] else problem)
        seen[key] += 1
    return numbered
