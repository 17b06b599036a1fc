"""`import`: caching traces that were made elsewhere."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from sophia_eval import grading
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.gold import row_gold
from sophia_eval.problems.questions import FILE_SPLIT, Columns, named, own_question
from sophia_eval.problems.row import Row
from sophia_eval.problems.tabular import read_rows
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.reasoning.thinking import STYLES, Delimiters, final_text, style_in
from sophia_eval.store import files
from sophia_eval.store.traces import Origin, Trace, TraceSet, TraceWriter

_RESPONSE = (
    "response",
    "responses",
    "full_response",
    "model_answer",
    "model_response",
    "model_output",
    "completion",
    "generation",
    "generated_text",
    "output",
    "resps",
)
# Where logs of chat APIs keep their choices, and where conversations keep the model's turn.
_CHOICES = ("choices", "response.choices", "response.body.choices", "output.choices")
_MESSAGES = ("messages[?role=='assistant']", "message", "response")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_ENDING = ("finish_reason", "stop_reason", "done_reason")
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_length", "max_length")
_YES = ("1", "1.0", "true", "yes", "y", "x")


@dataclass(frozen=True)
class _Entry:
    place: str
    model: str
    question: str
    response: str
    gold: str | None
    cut_off: bool  # as far as the file says


def import_traces(
    path: Path, dataset: str, out: Path, columns: Columns, given: Delimiters | None = None, overwrite: bool = False
) -> TraceSet:
    """Read the file twice, as a stream: once to check every row, and only then to write."""
    find_benchmark(dataset)
    content, survey = hashlib.sha256(), _Survey(given)
    for entry in _entries(path, dataset, columns, given):
        content.update(digest((entry.question, entry.response, entry.gold, entry.cut_off)).encode())
        survey.add(entry)
    if not (count := survey.rows.total()):
        raise SophiaError(f"{path} holds no traces: check the file")
    opened = survey.opened_by_template()
    delimiters = given or (next(iter(survey.styles)) if len(survey.styles) == 1 else None)
    with files.locked(out):
        writer = TraceWriter(
            out, Origin(dataset, content.hexdigest()[:16], StepRules(), delimiters=delimiters), overwrite
        )
        entries = tqdm(_entries(path, dataset, columns, given), "import", count, unit="trace", disable=None)
        for number, entry in enumerate(entries):
            if writer.get(number):
                continue
            thinking = bool(given or entry.model in opened or style_in(entry.response))
            answer = None if entry.cut_off else final_text(entry.response, delimiters, thinking)
            writer[number] = Trace(
                split=FILE_SPLIT,
                index=number,
                question=entry.question,
                gold=entry.gold,
                response=entry.response,
                correct=None if entry.gold is None else grading.grade(dataset, answer or "", entry.gold),
                truncated=answer is None,
                thinking=thinking,
                grader=grading.VERSION,
            )
        return writer.seal(count)


class _Survey:
    """Where a chat template opened the thinking, a response that shows no delimiter was cut off. Else it is whole."""

    def __init__(self, given: Delimiters | None) -> None:
        self.rows: Counter[str] = Counter()  # by model
        self.styles: set[Delimiters] = set()
        self._given = given
        self._bare: Counter[str] = Counter()
        self._only_closing: dict[str, list[str]] = defaultdict(list)

    def add(self, entry: _Entry) -> None:
        self.rows[entry.model] += 1
        if style := style_in(entry.response):
            self.styles.add(style)
            if style.start not in entry.response:
                self._only_closing[entry.model].append(entry.place)
        elif not entry.cut_off:
            self._bare[entry.model] += 1

    def opened_by_template(self) -> set[str]:
        for model, places in self._only_closing.items():
            if len(places) < self._bare[model] and not self._given:
                raise SophiaError(
                    f"{places[0]} closes thinking that it never opened, but {self._bare[model]} other responses show "
                    "none: pass --think-end-token if those were cut off while thinking, or else mend this row"
                )
        return set(self._only_closing)


def _entries(path: Path, dataset: str, columns: Columns, given: Delimiters | None) -> Iterator[_Entry]:
    filters: dict[str, object] = {}
    for row in read_rows(path, columns.headers):
        question, gold = own_question(row, columns), row_gold(dataset, row, columns)
        responses = list(_responses(row, columns, given or STYLES[0]))
        if row.has("doc_id") and row.has("filter"):  # lm-eval logs a document once for each filter
            key = digest(str(row.value("doc_id")), question, responses)
            if filters.setdefault(key, row.value("filter")) != row.value("filter"):
                continue
        for response, cut_off in responses:
            yield _Entry(row.place, str(row.value("model")), question, response, gold, cut_off)


def _responses(row: Row, columns: Columns, style: Delimiters) -> Iterator[tuple[str, bool]]:
    """Each response of a row with its reasoning before it, and whether the row says that it was cut off."""
    for text, holders in _messages(row, columns.response):
        cut_off = any(
            str(holder.value(name)).strip().casefold() in values
            for holder in holders
            for names, values in ((_ENDING, _CUT_OFF), (("truncated", "is_truncated", "cut_off"), _YES))
            for name in names
        )
        thought = _reasoning(holders, columns).strip()
        if thought and thought not in text:
            thought = thought.removeprefix(style.start).removesuffix(style.end)
            text = style.start + thought + (style.end + text if text.strip() else "")
        yield text, cut_off


def _reasoning(holders: list[Row], columns: Columns) -> str:
    if columns.reasoning:
        column = named(holders[-1], "reasoning", columns.reasoning)
        return holders[-1].text(column) if column else ""
    # Those names also stand for settings, such as `thinking: true`.
    found = (holder.value(name) for holder in holders for name in _REASONING if name != columns.response)
    return next(
        (
            Row(holders[-1].place, {"reasoning": text}).text("reasoning")
            for text in found
            if isinstance(text, str) and text.strip()
        ),
        "",
    )


def _messages(row: Row, given: str | None) -> list[tuple[str, list[Row]]]:
    """Each text, with the objects around it from the nearest outwards: any of them may say more about it."""

    def inner(value: object) -> list[Row]:
        return [
            Row(row.place, each) for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)
        ]

    if column := named(row, "response", given, _RESPONSE):
        parents = [column.rsplit(".", depth)[0] for depth in range(1, column.count(".") + 1)]
        around = [found[0] for parent in parents if len(found := inner(row.value(parent))) == 1]
        return [(text, [*around, row]) for text in row.texts(column)]
    for path in () if given else _CHOICES:
        choices = [(choice, inner(choice.value("message"))) for choice in inner(row.value(path))]
        if choices and all(message or choice.has("finish_reason") for choice, message in choices):
            return [
                (message[0].text("content") if message else choice.text("text"), [*message, choice, row])
                for choice, message in choices
            ]
    for path in () if given else _MESSAGES:
        if messages := [each for each in inner(row.value(path)) if each.has("content")]:
            if len(messages) > 1:
                raise row.fault(path, "has several turns of the model: name one with --response-column")
            return [(messages[0].text("content"), [messages[0], row])]
    if not given and (column := row.find("response", ["conversations[?from=='gpt' || from=='assistant'].value"])):
        return [(row.text(column), [row])]
    names = [given] if given else _RESPONSE
    if objects := [name for name in names if isinstance(row.value(name), dict)]:
        raise row.fault(objects[0], "holds an object: name the text in it with --response-column")
    if not any(map(row.has, names)):
        raise row.missing("response", names)
    return [("", [row])]  # a model may answer nothing, and that is a wrong answer
