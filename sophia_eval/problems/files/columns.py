"""Which columns of a user's file hold the question, and how a row gives its text."""

import ast
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from sophia_eval.grading import ANSWER_KINDS
from sophia_eval.problems.files.row import Row, is_conversation
from sophia_eval.problems.questions import LETTERS, with_options

QUESTION_ROLES = ("question", "context", "options", "gold")  # the columns that a user can name


def logged(*names: str) -> tuple[str, ...]:
    """The names, and where lm-eval's sample logs have them."""
    return (*names, *(f"doc.{name}" for name in names))


# A later tier counts only where no earlier one is filled.
_QUESTION = (
    logged("question", "problem", "questions"),
    logged("query", "instruction"),
    logged("prompt"),
    ("messages", "conversations"),
    ("request.messages",),
    logged("input"),
)
_ASKERS = ("user", "human")
_CONTEXT = logged("context", "passage", "paragraph", "article", "story", "body")
_OPTIONS = (*logged("options", "choices", "answer_choices"), *logged("choices.text"), "question.choices")
_OPTION_COLUMNS = (
    "{}",
    "doc.{}",
    "op{}",
    *(f"{word}{gap}{{}}" for word in ("option", "choice", "answer") for gap in ("_", "")),
)


@dataclass(frozen=True)
class Columns:
    """Names, or JMESPath expressions, that replace the usual ones."""

    question: str | None = None
    context: str | None = None
    options: str | None = None
    gold: str | None = None
    response: str | None = None
    reasoning: str | None = None
    tokens: str | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Columns":
        """From flags or model arguments such as `question_column`."""
        given = {role.name: arguments.get(f"{role.name}_column") for role in fields(cls)}
        return cls(**{role: str(name) for role, name in given.items() if name is not None})

    @property
    def headers(self) -> list[str]:
        """Those by which a table's header row is known."""
        return [self.question] if self.question else [name for tier in _QUESTION for name in tier]


def named(row: Row, role: str, given: str | None, *usual: Iterable[str], speakers: tuple[str, ...] = ()) -> str | None:
    """The filled column for a role that a row may leave empty. One that the user named must at least exist."""
    if given and row.value(given) is None and not row.has(given):
        raise row.missing(role, [given])
    return row.find(role, *([[given]] if given else usual), speakers=speakers)


def row_question(dataset: str, row: Row, columns: Columns) -> str:
    """The question as the model sees it: its context or system message, its stem and its options."""
    tiers = [[columns.question]] if columns.question else _QUESTION
    if not (column := row.find("question", *tiers, speakers=_ASKERS)):
        raise row.missing("question", columns.headers)
    stem = row.text(column, _ASKERS).strip()
    usual = [name for name in _CONTEXT if name != columns.question and not _is_numbers(row.value(name))]
    beside = ["input"] * (column == "instruction" and stem not in row.text("input"))  # as Alpaca has them
    context = named(row, "context", columns.context, usual, beside) or (
        column if is_conversation(row.value(column)) else None
    )
    if context and (text := "\n".join(row.texts(context, ("system",)))).strip() not in stem:
        stem = f"{stem}\n{text.strip()}" if column == "instruction" else f"{text}\n{stem}".strip()
    options = row_options(dataset, row, columns)
    written_out = re.search(r"\n[^\S\n]*\(?A[).:]", stem) and all(option.strip() in stem for option in options)
    return with_options(stem, [] if written_out else options).replace("\xa0", " ")  # editors put in no-break spaces


def row_options(dataset: str, row: Row, columns: Columns) -> list[str]:
    """Without their letters. They are looked for only where the answer is a letter."""
    wanted = columns.options or ANSWER_KINDS[dataset] == "letter"
    column, options = _listed_options(row, columns.options) if wanted else ("", [])
    if not all(map(str.strip, options)):
        raise row.fault(column, "one of its options is empty: fill it, or remove the row")
    if len(options) > len(LETTERS):
        raise row.fault(column, f"has {len(options)} options, and answers are read up to {LETTERS[-1]}: remove the row")
    lettered = all(re.match(rf"\(?{letter}[).:]", option) for letter, option in zip(LETTERS, options, strict=False))
    label = r"^(?:\(?{}[).:] ?)+" if lettered else r"^(?:{}[)] ?)+"
    return [re.sub(label.format(letter), "", option) for letter, option in zip(LETTERS, options, strict=False)]


def _is_numbers(value: Any) -> bool:
    """Ollama's `context` is token ids."""
    return isinstance(value, list) and all(isinstance(each, int) for each in value)


def _listed_options(row: Row, given: str | None) -> tuple[str, list[str]]:
    for column in [given] if given else _OPTIONS:
        if options := _as_list(row, column):
            return column, [Row(row.place, {column: each}).text(column) for each in options]
    if given and not row.has(given):
        raise row.missing("options", [given])
    for pattern in () if given else _OPTION_COLUMNS:
        numbered = pattern.startswith(("option", "choice"))
        for labels in (LETTERS, "0123456789", "123456789")[: 3 if numbered else 1]:
            names = [pattern.format(label.lower()) for label in labels]
            if len(row.filled(names)) > 1 and all(map(row.has, names[:2])):
                return names[0], [row.text(name) for name in names[: names.index(row.filled(names)[-1]) + 1]]
    return "", []


def _as_list(row: Row, column: str) -> list[Any]:
    value = row.value(column)
    if isinstance(value, str) and re.match(r"\s*[aA] ?\)", value):  # "a ) 3 , b ) 5"
        return [option.strip(" ,") for option in re.split(r"(?:^|(?<=[\s,]))[a-jA-J] ?\) ?", value.strip())[1:]]
    value = as_list(value)
    if isinstance(value, dict):
        return [] if "text" in value else [value[key] for key in sorted(value)]
    if not value:
        return []
    if not isinstance(value, list):
        raise row.fault(column, "is not a list of options: make it one, or write them into the question")
    if not isinstance(value[0], dict):
        return value
    if {"message", "finish_reason", "index"} & value[0].keys():  # `choices` is also where chat APIs put responses
        return []
    labelled = sorted(value, key=lambda each: str(each.get("label", each.get("key", ""))))
    return [next((each[key] for key in ("text", "content", "value") if key in each), each) for each in labelled]


def as_list(value: Any) -> Any:
    """A list as pandas writes one into a CSV cell. With bare numbers such as 1,200 in it, it cannot be split safely."""
    if (
        isinstance(value, str)
        and value.lstrip().startswith(("[", "{"))
        and not re.fullmatch(r"[^'\"]*\d,\d{3}[^'\"]*", value)
    ):
        with suppress(SyntaxError, ValueError, RecursionError):
            return ast.literal_eval(value if "," in value else re.sub(r"(?<=['\"])\s+(?=['\"])", ", ", value))
    return value
