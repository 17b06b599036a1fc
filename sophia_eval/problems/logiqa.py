"""LogiQA (Liu et al., 2020), from its authors' own files. The copies on the hub have lost parts of some options."""

import re
from pathlib import Path

import fsspec

from sophia_eval.problems.public import Rows

FILES = {"train": "Train.txt", "validation": "Eval.txt", "test": "Test.txt"}
_REPOSITORY = "https://raw.githubusercontent.com/lgw863/LogiQA-dataset/ff6c4cbca47627b3ac2da94a29fa28204a167b41"
_LETTERS = "ABCD"
_LINES = 8  # in a record: a blank one, the answer, the context, the question and four options


def download(split: str) -> Rows:
    from huggingface_hub import cached_assets_path

    cache = {"cache_storage": str(cached_assets_path("sophia-eval", "logiqa"))}
    with fsspec.open(f"simplecache::{_REPOSITORY}/{FILES[split]}", "rt", encoding="utf-8", simplecache=cache) as file:
        return parse(file.read())


def read(path: Path) -> Rows:
    return parse(path.read_text("utf-8-sig"))


def parse(text: str) -> Rows:
    lines = text.rstrip().split("\n")
    records = [lines[start : start + _LINES] for start in range(0, len(lines), _LINES)]
    return [
        {
            "context": context,
            "query": query,
            "options": _options(options),
            "correct_option": _LETTERS.index(answer.strip().upper()),
        }
        for _, answer, context, query, *options in records
    ]


def _options(lines: list[str]) -> list[str]:
    """Without their labels. Some records list them as A, C, B, D, and the answer goes by the label."""
    if sorted(line[:1] for line in lines) == list(_LETTERS):
        lines = sorted(lines)
    return [re.sub(rf"(?i)^{letter}[.?\s]", "", line).strip() for letter, line in zip(_LETTERS, lines, strict=True)]
