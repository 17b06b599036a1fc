"""`import`: caching traces that were made elsewhere."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.files.columns import Columns, row_question
from sophia_eval.problems.files.gold import row_gold
from sophia_eval.problems.files.responses import row_responses, row_tokens
from sophia_eval.problems.files.tabular import read_rows
from sophia_eval.problems.questions import FILE_SPLIT, labels_in
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.reasoning.thinking import STYLES, Delimiters, final_text, style_in
from sophia_eval.store import files
from sophia_eval.store.traces import Origin, Trace, TraceSet, TraceWriter


@dataclass(frozen=True)
class Entry:
    """One response in a user's file."""

    place: str
    model: str
    question: str
    response: str
    gold: str | None
    cut_off: bool  # as far as the file says
    tokens: int | None
    labels: dict[str, str]
    thinking: bool = False


def read_entries(
    path: Path, dataset: str, columns: Columns, given: Delimiters | None, with_tokens: bool = False
) -> tuple[Callable[[], Iterator[Entry]], Delimiters | None, str]:
    """Check every row. Returns a way to stream them again, their delimiters, and their hash."""
    content, survey = hashlib.sha256(), _Survey(given)
    for entry in _entries(path, dataset, columns, given, with_tokens):
        content.update(digest((entry.question, entry.response, entry.gold, entry.cut_off)).encode())
        survey.add(entry)
    if not (count := survey.rows.total()):
        raise SophiaError(f"{path} holds no responses: check the file")
    opened = survey.opened_by_template()

    def entries() -> Iterator[Entry]:
        for entry in tqdm(
            _entries(path, dataset, columns, given, with_tokens), "import", count, unit="response", disable=None
        ):
            yield replace(entry, thinking=bool(given or entry.model in opened or style_in(entry.response)))

    return entries, given or (next(iter(survey.styles)) if len(survey.styles) == 1 else None), content.hexdigest()[:16]


def import_traces(
    path: Path, dataset: str, out: Path, columns: Columns, given: Delimiters | None = None, overwrite: bool = False
) -> TraceSet:
    """The file is read twice, as a stream: once to check every row, and only then to write."""
    benchmark = find_benchmark(dataset)
    entries, delimiters, content = read_entries(path, dataset, columns, given)
    origin, number = Origin(dataset, content, StepRules(), delimiters=delimiters), 0
    with files.locked(out):
        writer = TraceWriter(out, origin, overwrite)
        for number, entry in enumerate(entries()):
            if not writer.get(number):
                cut_off = entry.cut_off or final_text(entry.response, delimiters, entry.thinking) is None
                trace = Trace(
                    FILE_SPLIT, number, entry.question, entry.gold, entry.response, None, cut_off, entry.thinking
                )
                writer[number] = trace if entry.gold is None else origin.graded(trace, benchmark)
        return writer.seal(number + 1)


class _Survey:
    """Where a chat template opened the thinking, a response that shows no delimiter was cut off. Else it is whole."""

    def __init__(self, given: Delimiters | None) -> None:
        self.rows: Counter[str] = Counter()  # by model
        self.styles: set[Delimiters] = set()
        self._given = given
        self._bare: Counter[str] = Counter()
        self._only_closing: dict[str, list[str]] = defaultdict(list)

    def add(self, entry: Entry) -> None:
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


def _entries(
    path: Path, dataset: str, columns: Columns, given: Delimiters | None, with_tokens: bool
) -> Iterator[Entry]:
    logged, repeats = dict[str, object](), 0
    for row in read_rows(path, columns.headers):
        question, gold = row_question(dataset, row, columns), row_gold(dataset, row, columns)
        responses = list(row_responses(row, columns, given or STYLES[0]))
        if row.has("doc_id") and row.has("resps"):  # lm-eval logs a document once for each filter
            key, filtered = (
                digest(str(row.value("doc_id")), question, responses),
                [row.value(each) for each in ("filter", "filtered_resps")],
            )
            if logged.setdefault(key, filtered) != filtered:
                continue
            repeats = repeats or len(responses)
            if len(set(responses[repeats - 1 :])) == 1:  # where it padded a short rank, it logs the last one again
                responses = responses[:repeats]
        counts = row_tokens(row, columns.tokens, len(responses)) if with_tokens else [None] * len(responses)
        labels = labels_in(row.cells) if with_tokens else {}
        for (response, cut_off), tokens in zip(responses, counts, strict=True):
            yield Entry(row.place, str(row.value("model")), question, response, gold, cut_off, tokens, labels)
