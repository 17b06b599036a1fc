"""`import`: caching traces that were made elsewhere."""

import hashlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from tqdm import tqdm

from sophia_eval import storage
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.grading import grade
from sophia_eval.problems import DATASETS, FILE_SPLIT, row_gold, row_question
from sophia_eval.steps import StepRules, closes_thinking, final_text
from sophia_eval.tabular import Row, read_rows
from sophia_eval.traces import Origin, Trace, TraceSet, TraceWriter

_RESPONSE_COLUMNS = ("response", "full_response", "model_answer", "completion", "generation", "output", "resps")


@dataclass(frozen=True)
class Columns:
    """Names that replace the usual ones."""

    question: str | None = None
    response: str | None = None
    gold: str | None = None


@dataclass(frozen=True)
class _Entry:
    question: str
    response: str
    gold: str | None
    cut_off: bool  # as far as the file says


def import_traces(path: Path, dataset: str, out: Path, columns: Columns, overwrite: bool = False) -> TraceSet:
    """Read the file twice, as a stream: once to check every row, and only then to write."""
    require_choice("dataset", dataset, DATASETS)
    content, count, unopened = hashlib.sha256(), 0, False
    for entry in _entries(path, dataset, columns):
        content.update(storage.digest(astuple(entry)).encode())
        count += 1
        unopened |= closes_thinking(entry.response) and final_text(entry.response.lstrip()[:12]) is not None
    if not count:
        raise SophiaError(f"{path} holds no traces: check the file")
    with storage.locked(out):
        writer = TraceWriter(out)
        writer.claim(Origin(dataset, content.hexdigest()[:16], StepRules()), overwrite)
        for number, entry in enumerate(
            tqdm(_entries(path, dataset, columns), "import", count, unit="trace", disable=None)
        ):
            if number in writer:
                continue
            # Where the chat template opened the thinking, a response that never closes it was cut off.
            thinking = unopened or closes_thinking(entry.response) or final_text(entry.response) is None
            truncated = entry.cut_off or final_text(entry.response, thinking) is None
            correct = None if entry.gold is None else not truncated and grade(dataset, entry.response, entry.gold)
            writer[number] = Trace(
                FILE_SPLIT, number, entry.question, entry.gold, entry.response, correct, truncated, thinking
            )
        return writer.seal(count)


def _entries(path: Path, dataset: str, columns: Columns) -> Iterator[_Entry]:
    logged: set[object] = set()
    for row in read_rows(path):
        if "resps" in row.cells and "doc_id" in row.cells:  # lm-eval logs a document once for each filter
            if row.cells["doc_id"] in logged:
                continue
            logged.add(row.cells["doc_id"])
        question = row_question(row, columns.question)
        cut_off = (
            str(row.cells.get("truncated")).lower() in ("1", "1.0", "true")
            or row.cells.get("finish_reason") == "length"
        )
        yield _Entry(question, _response(row, columns.response), row_gold(dataset, row, columns.gold), cut_off)


def _response(row: Row, column: str | None) -> str:
    names = (column.strip().casefold(),) if column else _RESPONSE_COLUMNS
    found = row.find("response", names, required=not any(name in row.cells for name in names))
    return found[1] if found else ""  # a model may answer nothing, and that is a wrong answer
