"""Which columns of a user's file hold the question, and how a row gives its text."""

import ast
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, fields
from typing import Any

from sophia_eval.problems.files.row import Row, column_key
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


def own_question(row: Row, columns: Columns) -> str:
    """From a user's file, in which an editor may have put no-break spaces. Benchmarks stay as they were published."""
    return row_question(row, columns).replace("\xa0", " ")


def row_question(row: Row, columns: Columns) -> str:
    """The question as the model sees it: its context, its stem and its options."""
    tiers = [[columns.question]] if columns.question else _QUESTION
    if not (column := row.find("question", *tiers, speakers=_ASKERS)):
        raise row.missing("question", columns.headers)
    stem = row.text(column, _ASKERS).strip()
    # Beside a question, `input` and `text` are what it is about, unless they are a prompt or a whole exchange.
    usual = [name for name in _CONTEXT if name != columns.question and not _is_numbers(row.value(name))]
    beside = [
        name
        for name in ("input", "text")
        if name not in map(column_key, filter(None, astuple(columns)))
        and isinstance(row.value(name), str)
        and stem not in row.text(name)
    ]
    context = named(row, "context", columns.context, usual, beside)
    if context and (text := "\n".join(row.texts(context, ("system",)))).strip() not in stem:
        stem = f"{stem}\n{text.strip()}" if column == "instruction" else f"{text}\n{stem}".strip()
    options = row_options(row, columns)
    if re.search(r"\n[^\S\n]*\(?A[).:]", stem) and all(option.strip() in stem for option in options):
        return stem  # they are written out already
    return with_options(stem, options)


def row_options(row: Row, columns: Columns) -> list[str]:
    """Without their letters."""
    column, options = _listed_options(row, columns.options)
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
            if len(row.filled(names[:2])) == 2:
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
