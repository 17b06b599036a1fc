"""The public benchmarks: where each is downloaded from, and how one of its rows gives a question and a gold answer."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from sophia_eval.grading import read_gold
from sophia_eval.problems.questions import LETTERS, with_options

Rows = Iterable[Mapping[str, Any]]

_MATH_SUBJECTS = (
    *("algebra", "counting_and_probability", "geometry", "intermediate_algebra"),
    *("number_theory", "prealgebra", "precalculus"),
)
_REVISIONS = {
    "openai/gsm8k": "e53f048856ff4f594e959d75785d2c2d37b678ee",
    "deepmind/aqua_rat": "33301c6a050c96af81f63cad5562cb5363e88971",
    "HuggingFaceH4/MATH-500": "6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be",
    "EleutherAI/hendrycks_math": "21a5633873b6a120296cce3e2df9d5550074f4a3",
}


def _load(*names: str, split: str) -> Any:
    import datasets  # slow to import, and the engine must work without it

    return datasets.load_dataset(*names, split=split, revision=_REVISIONS[names[0]])


def gsm8k(split: str) -> Rows:
    return _load("openai/gsm8k", "main", split=split)


def aqua(split: str) -> Rows:
    return _load("deepmind/aqua_rat", "raw", split=split)


def math(split: str) -> Rows:
    import datasets

    if split == "test":
        return _load("HuggingFaceH4/MATH-500", split=split)
    subjects = [_load("EleutherAI/hendrycks_math", name, split=split) for name in _MATH_SUBJECTS]
    return datasets.concatenate_datasets(subjects).shuffle(seed=0)  # so that a limit takes from every subject


def word_problem(row: Mapping[str, Any]) -> tuple[str, str | None]:
    return row["question"].strip(), read_gold("gsm8k", str(row["answer"]).strip())


def aqua_problem(row: Mapping[str, Any]) -> tuple[str, str | None]:
    labelled = zip(LETTERS, row["options"], strict=False)
    options = [re.sub(rf"^(?:\(?{letter}[).:] ?)+", "", option) for letter, option in labelled]  # one has it twice
    return with_options(row["question"].strip(), options), read_gold("aqua", row["correct"])


def logiqa_problem(row: Mapping[str, Any]) -> tuple[str, str | None]:
    stem = f"{row['context']}\n{row['query'].strip()}".strip()
    return with_options(stem, row["options"]), LETTERS[int(row["correct_option"])]


def math_problem(row: Mapping[str, Any]) -> tuple[str, str | None]:
    """Two of its training solutions box nothing."""
    gold = str(row.get("answer") or row["solution"]).strip()
    return row["problem"].strip(), None if "\\boxed{}" in gold else read_gold("math", gold)
