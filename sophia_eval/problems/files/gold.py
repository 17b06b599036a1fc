"""The gold answer in a row. What a spreadsheet may have mangled is refused, and never guessed."""

import re
from contextlib import suppress

from sophia_eval.errors import SophiaError
from sophia_eval.grading import ANSWER_KINDS, grade, read_gold
from sophia_eval.problems.files.columns import Columns, logged, named, row_options
from sophia_eval.problems.files.row import Row, column_key
from sophia_eval.problems.questions import LETTERS

_GOLD = logged(
    "gold",
    "gold_answer",
    "ground_truth",
    "correct_answer",
    "expected_answer",
    "reference_answer",
    "true_answer",
    "gt",
    "ideal",
    "answerkey",
)
# In a file of traces, any of these could be the model's own answer. Those that are filled must agree.
_LIKELY = (*logged("answer", "answers"), "target", "reference", "expected")
_LAST_RESORT = logged("solution", "final_answer")
_MONTH = r"(?:jan|feb|mar|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_DATE = re.compile(
    rf"\d+[-. /]+{_MONTH}(?:[-. /]+\d+)?|{_MONTH}[-. /]+\d+|\d{{4}}-\d\d-\d\d.*|\d+([./])\d+\1\d{{4}}", re.IGNORECASE
)
_ROUNDED = re.compile(r"-?\d[.,]\d{1,5}E\+(?:1[1-9]|[2-9]\d)")


def row_gold(dataset: str, row: Row, columns: Columns) -> str | None:
    options = row_options(dataset, row, columns)
    if not columns.gold and (column := row.find("gold", logged("correct_option"))):
        return _option_by_number(row, column, len(options) or len(LETTERS))
    # `correct` is AQuA's letter. In other files it says whether a response was right.
    letter = [name for name in logged("correct") if options and isinstance(row.value(name), str)]
    if columns.gold:
        filled = [column] if (column := named(row, "gold", columns.gold)) else []
    elif any(column_key(name) in row.cells for name in _GOLD):  # where that is blank, no other column stands in
        filled = row.filled(_GOLD)
    else:
        filled = next(filter(None, (row.filled(tier) for tier in (_GOLD, _LIKELY, _LAST_RESORT, letter))), [])
    if not filled or "\\boxed{}" in row.text(filled[0]):  # two of MATH's training solutions box nothing
        return None
    gold = _read(dataset, row, filled[0], options)
    if not columns.gold and filled[0] not in _GOLD and str(row.value("label")) not in ("0", "1", "True", "False"):
        filled += row.filled(["label"])
    for rival in filled[1:]:
        other = None
        with suppress(SophiaError):  # then it is no answer, but an option's number or a verdict
            other = _read(dataset, row, rival, options)
        if other is not None and not grade(dataset, f"\\boxed{{{other}}}", gold):
            raise row.fault(filled[0], f"{rival!r} could also be the gold answer: name one with --gold-column")
    return gold


def _option_by_number(row: Row, column: str, count: int) -> str:
    if (text := row.text(column).strip()) not in list(map(str, range(count))):
        raise row.fault(column, f"{text!r} is not the number of one of {count} options: count from 0, or give letters")
    return LETTERS[int(text)]


def _read(dataset: str, row: Row, column: str, options: list[str]) -> str:
    text, kind = row.text(column).strip(), ANSWER_KINDS[dataset]
    if kind == "letter":
        return _letter(dataset, row, column, text, options)
    if _DATE.fullmatch(text) or _ROUNDED.fullmatch(text):
        raise row.fault(column, f"{text!r} looks like a spreadsheet's date or rounded number: type the answer as text")
    if re.match(r"#[A-Z]+[/!?]|=[A-Z]", text):
        raise row.fault(column, f"{text!r} is a spreadsheet's formula or error: put its value there")
    if isinstance(row.value(column), str):
        text = _with_decimal_dot(row, column, text, kind)
    if kind == "number":  # negatives as accountants write them
        text = re.sub(r"^\(([^()]*\d[^()]*)\)$|^(.*\d)\s?-$", r"-\1\2", text.removeprefix("'"))
    return _checked(dataset, row, column, text)


def _letter(dataset: str, row: Row, column: str, text: str, options: list[str]) -> str:
    if text.isdecimal() and int(text) <= len(options):
        raise row.fault(
            column,
            f"{text!r} could count options from 0 or from 1: give letters, or count from 0 in `correct_option`",
        )
    if len(text) > 1 or not text.isalpha():
        same = [letter for letter, option in zip(LETTERS, options, strict=False) if option.strip() == text]
        text = same[0] if len(same) == 1 else text
    letter = _checked(dataset, row, column, text)
    if options and letter not in LETTERS[: len(options)]:
        raise row.fault(column, f"{letter} is not one of its {len(options)} options: mend the row")
    return letter


def _with_decimal_dot(row: Row, column: str, text: str, kind: str) -> str:
    mark = row.decimals.get(column_key(column), ".")
    if (
        mark == "."
        or not re.fullmatch(r"[^\w.,]*\d[\d.,\s]*[^\w.,]*", text)
        or ", " in text
        or not re.search("[.,]", text)
    ):
        return text
    if mark == "," and kind == "number":
        return re.sub(r"[.\s]", "", text).replace(",", ".")
    if "," in text or re.search(r"\.\d{3}\D*$", text):
        raise row.fault(
            column, f"in this file {text!r} can be read in two ways: write numbers as 1234.5, and lists as 1, 2"
        )
    return text


def _checked(dataset: str, row: Row, column: str, text: str) -> str:
    try:
        return read_gold(dataset, text)
    except SophiaError as error:
        raise row.fault(column, str(error)) from None
