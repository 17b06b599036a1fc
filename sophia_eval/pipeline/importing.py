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
from sophia_eval.problems.questions import FILE_SPLIT, Columns, own_question
from sophia_eval.problems.responses import row_responses
from sophia_eval.problems.tabular import read_rows
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.reasoning.thinking import STYLES, Delimiters, final_text, style_in
from sophia_eval.store import files
from sophia_eval.store.traces import Origin, Trace, TraceSet, TraceWriter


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
        responses = list(row_responses(row, columns, given or STYLES[0]))
        if row.has("doc_id") and row.has("filter"):  # lm-eval logs a document once for each filter
            key = digest(str(row.value("doc_id")), question, responses)
            if filters.setdefault(key, row.value("filter")) != row.value("filter"):
                continue
        for response, cut_off in responses:
            yield _Entry(row.place, str(row.value("model")), question, response, gold, cut_off)
