"""A benchmark as data: where its questions come from, how they are asked, and how answers are marked."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from sophia_eval import grading
from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.problems import hub, logiqa, starter
from sophia_eval.problems.gold import row_gold
from sophia_eval.problems.questions import FILE_SPLIT, Columns, Problem, own_question, row_question
from sophia_eval.problems.row import Row
from sophia_eval.problems.tabular import read_rows
from sophia_eval.reasoning.generation import Generation

TASK_PREFIX = "task:"  # lm-eval has a gsm8k of its own
THINKING_BUDGET = 16384
_PLAIN_BUDGET = 256  # lm-eval's

Prompt = str | list[dict[str, str]]  # the user's turn, or whole chat messages

_INSTRUCTION = "Think step by step, and put {} in \\boxed{{}}."


def default_budget(thinks: bool) -> int:
    """For a task that sets none. lm-eval's own would cut off all thinking."""
    return THINKING_BUDGET if thinks else _PLAIN_BUDGET


@dataclass(frozen=True)
class Benchmark:
    """One dataset with its prompt and grader.

    Args:
        name: The value of `--dataset`. Its task is `sophia_<name>`.
        source: Gives the rows of a split.
        asks_for: What the prompt tells the model to put in a box.
        budget: Tokens that a response may take by default. The task files say the same.
        fitting_splits: Banks are made from the first of these that a copy has.
        paper_traces: How many traces the paper collected (its Table 6), if the paper used it.
        built_in: The package makes its questions, so no local copy is looked for.
        stop, metric: Those of an lm-eval task.
        like, wording: For a task that includes one of ours: that one's dataset, and its own prompt, if it has one.

    Example:
        >>> find_benchmark("starter").prompt("What is 2 + 2?").splitlines()[-1]
        'Think step by step, and put your final answer in \\\\boxed{}.'
    """

    name: str
    source: Callable[[str], hub.Rows] = lambda split: ()
    asks_for: str = "your final answer"
    budget: int | None = THINKING_BUDGET
    fitting_splits: tuple[str, ...] = ("train",)
    paper_traces: int | None = None
    built_in: bool = False
    stop: tuple[str, ...] = ()
    metric: str = ""
    like: str = ""
    wording: Callable[[str], str] | None = None

    @property
    def dataset(self) -> str:
        """Whose questions and grader it has."""
        return self.like or self.name

    @property
    def empty_prompt(self) -> Prompt:
        """Stands for the wording of all its prompts."""
        return self.prompt("")

    @property
    def marking(self) -> str:
        """Stands for the filters and metrics of a task that marks its own answers."""
        return ""

    def prompt(self, question: str) -> Prompt:
        """Ours are zero-shot, and the same for every model."""
        return self.wording(question) if self.wording else f"{question}\n\n{_INSTRUCTION.format(self.asks_for)}"

    def bare(self, question: str) -> str:
        """The part of a question by which a bank knows it, whatever the wording around it."""
        return question

    def budget_for(self, thinks: bool) -> int:
        return self.budget or default_budget(thinks)

    def grade(self, generation: Generation, gold: str, question: str = "") -> bool:
        """A response that the budget cut off, or whose thinking never ended, is wrong."""
        ended = not generation.truncated and generation.answer is not None
        return ended and self.mark(generation.answer or "", gold, question)

    def mark(self, answer: str, gold: str, question: str) -> bool:
        return grading.grade(self.dataset, answer, gold)

    def may_have(self, split: str, data_dir: str | Path | None = None) -> bool:
        """A local copy need not have every split."""
        return (path := self._copy(split, data_dir)) is None or path.exists()

    def fitting_split(self, data_dir: str | Path | None = None) -> str:
        return next((split for split in self.fitting_splits if self.may_have(split, data_dir)), self.fitting_splits[0])

    def problems(
        self,
        split: str,
        data_dir: str | Path | None = None,
        questions: str | Path | None = None,
        columns: Columns | None = None,
    ) -> list[Problem]:
        """A split, or with `questions` a user's file that is asked and marked in this benchmark's way."""
        columns = columns or Columns()
        if questions is not None:
            split = FILE_SPLIT
        elif columns != Columns():
            raise SophiaError("columns are named only for a file of your own: give it with --questions")
        problems, read = [], row_question if questions is None else own_question
        for index, row in enumerate(
            self._rows(split, data_dir) if questions is None else read_rows(Path(str(questions)), columns.headers)
        ):
            gold = row_gold(self.dataset, row, columns)
            if gold is not None:
                problems.append(Problem(self.name, split, index, read(row, columns), gold))
            elif questions is not None:
                raise row.fault(
                    "answer", "no gold answer: give every question one, or name its column with --gold-column"
                )
        if not problems:
            raise SophiaError(f"{questions or f'{self.name}/{split}'} holds no questions with answers: check the file")
        return problems

    def _copy(self, split: str, data_dir: str | Path | None) -> Path | None:
        folder = data_dir or os.environ.get("SOPHIA_DATA_DIR")
        if not folder or self.built_in:
            return None
        original = Path(str(folder)) / f"{self.dataset}-original" / logiqa.FILES.get(split, split)
        return original if original.is_file() else Path(str(folder)) / self.dataset / f"{split}.jsonl"

    def _rows(self, split: str, data_dir: str | Path | None) -> Iterable[Row]:
        if (path := self._copy(split, data_dir)) and path.suffix == ".jsonl":
            return read_rows(path)
        try:
            rows = logiqa.read(path) if path else self.source(split)
        except SophiaError:
            raise
        except Exception as error:  # the hub client, its HTTP library and `datasets` each have their own kinds
            raise SophiaError(
                f"cannot load {self.name}/{split} from {path or 'the hub'} ({first_line(error)}): "
                f"check the connection, or set SOPHIA_DATA_DIR to a folder with {self.name}/{split}.jsonl"
            ) from error
        return (Row(f"{self.name}, row {number}", dict(row)) for number, row in enumerate(rows, 1))


_LETTER = "the letter of your answer"
BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark("gsm8k", hub.gsm8k, paper_traces=500),
        Benchmark("aqua", hub.aqua, _LETTER, fitting_splits=("train", "validation"), paper_traces=254),
        Benchmark("logiqa", logiqa.download, _LETTER, fitting_splits=("train", "validation"), paper_traces=500),
        Benchmark("math", hub.math, paper_traces=500),
        Benchmark("starter", starter.rows, budget=1024, built_in=True),
    )
}
_tasks: dict[str, Benchmark] = {}


def find_benchmark(name: str) -> Benchmark:
    if name.startswith(TASK_PREFIX) and name not in _tasks:
        raise SophiaError(f"this needs the lm-eval task {name.removeprefix(TASK_PREFIX)}: name it with --task")
    require_choice("dataset", name, BENCHMARKS | _tasks)
    return (BENCHMARKS | _tasks)[name]


def remember(benchmark: Benchmark) -> Benchmark:
    """Let `find_benchmark` find a task that has been opened."""
    if benchmark.name not in BENCHMARKS:
        _tasks[benchmark.name] = benchmark
    return benchmark
