"""Questions with their gold answers: from the hub, from local copies, or from a user's own file."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sophia_eval import starter
from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.grading import ANSWER_KINDS, read_gold
from sophia_eval.storage import digest
from sophia_eval.tabular import Row, read_rows

DATASETS = tuple(ANSWER_KINDS)
FILE_SPLIT = "file"  # the split of questions that come from a user's file
QUESTION_COLUMNS = ("question", "problem", "doc.question", "doc.problem")
GOLD_COLUMNS = ("gold", "ground_truth", "answer", "doc.gold", "doc.answer", "target", "solution", "correct")

_MATH_SUBJECTS = (
    *("algebra", "counting_and_probability", "geometry", "intermediate_algebra"),
    *("number_theory", "prealgebra", "precalculus"),
)


@dataclass(frozen=True)
class Problem:
    dataset: str
    split: str
    index: int
    question: str  # with its options, if it has any
    gold: str

    @property
    def hash(self) -> str:
        return question_hash(self.question)


def question_hash(question: str) -> str:
    """The same for a question however its spacing, case and options are laid out."""
    stem = re.split(r"\n\s*(?:Options:\s*|Answer Choices:\s*)?\(?A[).:]", question, maxsplit=1)[0]
    return digest("".join(stem.casefold().split()))


def prompt(dataset: str, question: str) -> str:
    """The user's turn: zero-shot, the same for every model."""
    wanted = "the letter of your answer" if ANSWER_KINDS[dataset] == "letter" else "your final answer"
    return f"{question}\n\nThink step by step, and put {wanted} in \\boxed{{}}."


def budget(dataset: str) -> int:
    """Tokens that a response may take by default. The task files say the same."""
    return 1024 if dataset == "starter" else 16384


def fitting_split(dataset: str, data_dir: str | Path | None = None) -> str:
    """The split that banks are made from: train, or validation in a local copy that has no train file."""
    folder = _local(data_dir)
    lacks_train = folder and not (folder / dataset / "train.jsonl").exists()
    return "validation" if lacks_train and dataset in ("aqua", "logiqa") else "train"


def load_problems(
    dataset: str, split: str, data_dir: str | Path | None = None, questions: str | Path | None = None
) -> list[Problem]:
    """A split of a dataset, or with `questions` a user's file, graded as that dataset is."""
    require_choice("dataset", dataset, DATASETS)
    folder = _local(data_dir)
    rows: Iterable[Row]
    if questions is not None:
        split, rows = FILE_SPLIT, read_rows(Path(str(questions)))
    elif dataset == "starter":
        require_choice("split", split, starter.SIZES)
        rows = _numbered(dataset, starter.rows(split))
    elif folder:
        rows = read_rows(folder / dataset / f"{split}.jsonl")
    else:
        rows = _numbered(dataset, _from_hub(dataset, split))
    problems = []
    for index, row in enumerate(rows):
        gold = row_gold(dataset, row)
        if gold is not None:
            problems.append(Problem(dataset, split, index, row_question(row), gold))
        elif questions is not None:
            raise row.fault("answer", "no gold answer: give every question one, in a column named answer or gold")
    if not problems:
        raise SophiaError(f"{questions or f'{dataset}/{split}'} holds no questions with answers: check the file")
    return problems


def row_question(row: Row, column: str | None = None) -> str:
    """The question as the model sees it, options included."""
    cells = row.cells
    if "query" in cells and "context" in cells and column is None:
        stem = f"{cells['context']}\n{cells['query']}"
    else:
        _, stem = row.find("question", (column,) if column else QUESTION_COLUMNS) or ("", "")
    options = cells.get("options") or []
    if not isinstance(options, list) or len(options) > 5:
        raise row.fault("options", "not a list of up to five options: write them into the question instead")
    lines = [
        f"{letter}) {re.sub(rf'^(?:{letter}[)] ?)+', '', str(option))}"
        for letter, option in zip("ABCDE", options, strict=False)
    ]
    return "\n".join([stem.strip(), *lines])


def row_gold(dataset: str, row: Row, column: str | None = None) -> str | None:
    if column is None and (option := row.find("gold", ("correct_option",), required=False)):
        if option[1] not in list("01234"):
            raise row.fault(option[0], f"{option[1]!r} is not an option's number: count from 0")
        return "ABCDE"[int(option[1])]
    if column and column.strip().casefold() not in row.cells:
        row.find("gold", (column,))
    # `correct` is AQuA's letter. In other files it says whether a response was right.
    names = (column,) if column else GOLD_COLUMNS if "options" in row.cells else GOLD_COLUMNS[:-1]
    found = row.find("gold", names, required=False, agree=False)
    if not found or "\\boxed{}" in found[1]:  # two of MATH's training solutions box nothing
        return None
    try:
        return read_gold(dataset, found[1])
    except SophiaError as error:
        raise row.fault(found[0], str(error)) from None


def _local(data_dir: str | Path | None) -> Path | None:
    name = data_dir or os.environ.get("SOPHIA_DATA_DIR")
    return Path(str(name)) if name else None


def _numbered(dataset: str, rows: Iterable[Mapping[str, Any]]) -> Iterable[Row]:
    return (Row(f"{dataset}, row {number}", dict(row)) for number, row in enumerate(rows, 1))


def _from_hub(dataset: str, split: str) -> Iterable[Mapping[str, Any]]:
    import datasets

    try:
        if dataset == "gsm8k":
            return datasets.load_dataset("openai/gsm8k", "main", split=split)
        if dataset == "aqua":
            return datasets.load_dataset("deepmind/aqua_rat", "raw", split=split)
        if dataset == "logiqa":
            return datasets.load_dataset("lucasmccabe/logiqa", revision="refs/convert/parquet", split=split)
        if split == "test":
            return datasets.load_dataset("HuggingFaceH4/MATH-500", split=split)
        subjects = [datasets.load_dataset("EleutherAI/hendrycks_math", name, split=split) for name in _MATH_SUBJECTS]
        return datasets.concatenate_datasets(subjects).shuffle(seed=0)  # so that a limit takes from every subject
    except Exception as error:  # the hub client, its HTTP library and `datasets` each have their own kinds
        raise SophiaError(
            f"cannot load {dataset}/{split} from the hub ({first_line(error)}): check the connection, "
            f"or set SOPHIA_DATA_DIR to a folder with {dataset}/{split}.jsonl"
        ) from error
