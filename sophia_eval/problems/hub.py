"""The public benchmarks, as their cards on the Hugging Face hub describe them."""

from collections.abc import Iterable, Mapping
from typing import Any

Rows = Iterable[Mapping[str, Any]]

_MATH_SUBJECTS = (
    *("algebra", "counting_and_probability", "geometry", "intermediate_algebra"),
    *("number_theory", "prealgebra", "precalculus"),
)


def _load(*names: str, **options: str) -> Any:
    import datasets  # slow to import, and the engine must work without it

    return datasets.load_dataset(*names, **options)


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
