"""A benchmark: where its questions come from, how they are asked, and how answers are marked."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sophia_eval import grading
from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.problems import logiqa, public, starter
from sophia_eval.problems.files.columns import Columns, row_question
from sophia_eval.problems.files.gold import row_gold
from sophia_eval.problems.files.tabular import read_rows
from sophia_eval.problems.questions import FILE_SPLIT, Problem, labels_in, with_copies_numbered
from sophia_eval.reasoning.generation import Generation

TASK_PREFIX = "task:"  # lm-eval has a gsm8k of its own
THINKING_BUDGET = 16384
BOXED_CUE = "\n\nThe final answer is \\boxed{"
_PLAIN_BUDGET = 256  # lm-eval's
_INSTRUCTION = "Think step by step, and put {} in \\boxed{{}}."

Chat = list[dict[str, str]]


class Verbatim(str):
    """A prompt that lm-eval has rendered, and that goes to the model as it stands."""

    chat: Chat | None = None  # the messages that it was rendered from, if any


Prompt = str | Chat  # the user's turn, or whole chat messages


@dataclass(frozen=True)
class Decoding:
    """What a task or a user says about generation. What is None is left to whoever speaks next."""

    budget: int | None = None
    stop: tuple[str, ...] | None = None
    samples: bool | None = None  # whether tokens are sampled
    sampling: Mapping[str, Any] = field(default_factory=dict)  # settings of `Sampling`

    def over(self, other: "Decoding") -> "Decoding":
        return Decoding(
            self.budget or other.budget,
            other.stop if self.stop is None else self.stop,
            other.samples if self.samples is None else self.samples,
            {**other.sampling, **self.sampling},
        )


@dataclass(frozen=True)
class Posed:
    """A question as a benchmark puts it to a model."""

    prompt: Prompt
    decoding: Decoding = field(default_factory=Decoding)


@dataclass(frozen=True)
class Benchmark:
    """One dataset with its prompt and grader. An lm-eval task becomes one through `harness.benchmark.open_task`.

    Args:
        name: The value of `--dataset`. Its task is `sophia_<name>`.
        source, reader: Give the rows of a split, and a row's question and gold answer.
        asks_for: What the prompt tells the model to put in a box.
        budget: Tokens that a response may take if nothing else says so. The task files say the same.
        fitting_splits: Banks are made from the first of these that a copy has.
        paper_traces: How many traces the paper collected (its Table 6), if the paper used it.
        built_in: The package makes its questions, so no local copy is looked for.
        thinking: The value of the chat template's `enable_thinking`. With None, the template decides.
        seed: Of sampling, where the user gives none. With None, the bank's.
        like, wording, decoding: For a task that includes one of ours: that one's dataset, and what the task changes.

    Example:
        >>> find_benchmark("starter").prompt("What is 2 + 2?").splitlines()[-1]
        'Think step by step, and put your final answer in \\\\boxed{}.'
    """

    name: str
    source: Callable[[str], public.Rows] = lambda split: ()
    reader: Callable[[Mapping[str, Any]], tuple[str, str | None]] = public.word_problem
    asks_for: str = "your final answer"
    budget: int | None = THINKING_BUDGET
    fitting_splits: tuple[str, ...] = ("train",)
    paper_traces: int | None = None
    built_in: bool = False
    thinking: bool | None = True
    seed: int | None = None
    like: str = ""
    wording: Callable[[str], str] | None = None
    decoding: Decoding = field(default_factory=Decoding, hash=False)

    @property
    def dataset(self) -> str:
        """Whose questions and grader it has."""
        return self.like or self.name

    @property
    def empty_prompt(self) -> Prompt:
        """Stands for the wording of all its prompts. A bank belongs to one."""
        return self.prompt("")

    @property
    def metric(self) -> str:
        """For a task that marks its own answers: which of its metrics does, and after which filter."""
        return ""

    def marking(self, problems: Sequence[Problem]) -> str:
        """For such a task, a hash of all that decides its verdicts on these questions."""
        return ""

    @property
    def cue(self) -> str | None:
        """Words after which a short answer can be marked, for a method that ends the reasoning by force."""
        return BOXED_CUE

    def prompt(self, question: str) -> str:
        """Ours are zero-shot, and the same for every model."""
        return self.wording(question) if self.wording else f"{question}\n\n{_INSTRUCTION.format(self.asks_for)}"

    def posed(self, problems: Sequence[Problem], templated: bool = True) -> list[Posed]:
        """`templated` says whether the model has a chat template."""
        return [Posed(self.prompt(each.question), self.decoding) for each in problems]

    def bare(self, problem: Problem) -> str:
        """The part of a question by which a bank knows it, whatever the wording around it."""
        return problem.question

    def budget_for(self, thinks: bool) -> int:
        """Where nothing sets one. lm-eval's own would cut off all thinking."""
        return self.budget or (THINKING_BUDGET if thinks else _PLAIN_BUDGET)

    def grade(self, generation: Generation, problem: Problem) -> bool:
        """A response that the budget cut off, or whose thinking never ended, is wrong."""
        ended = not generation.truncated and generation.answer is not None
        return ended and self.mark(generation.answer or "", problem)

    def mark(self, answer: str, problem: Problem) -> bool:
        return grading.grade(self.dataset, answer, problem.gold)

    def first_right_step(self, steps: Sequence[str], problem: Problem) -> int:
        """The first that, read alone, gives the gold answer. If none does, the last."""
        return next((at for at, step in enumerate(steps[:-1]) if self.mark(step, problem)), len(steps) - 1)

    def is_public(self, data_dir: str | Path | None = None) -> bool:
        """Whether its splits are known to be the published ones. A local copy could hold anything."""
        return self.dataset in BENCHMARKS and self._copy("test", data_dir) is None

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
        if questions is None and columns != Columns():
            raise SophiaError("columns are named only for a file of your own: give it with --questions")
        found = self._split(split, data_dir) if questions is None else self._file(Path(str(questions)), columns)
        if not (problems := with_copies_numbered(found)):
            raise SophiaError(f"{questions or f'{self.name}/{split}'} holds no questions with answers: check the file")
        return problems

    def _file(self, path: Path, columns: Columns) -> Iterator[Problem]:
        for index, row in enumerate(read_rows(path, columns.headers)):
            if (gold := row_gold(self.dataset, row, columns)) is None:
                raise row.fault(
                    "answer", "no gold answer: give every question one, or name its column with --gold-column"
                )
            question = row_question(self.dataset, row, columns)
            yield Problem(self.name, FILE_SPLIT, index, question, gold, labels=labels_in(row.cells))

    def _split(self, split: str, data_dir: str | Path | None) -> Iterator[Problem]:
        for index, row in enumerate(self._rows(split, data_dir)):
            try:
                question, gold = self.reader(row)
            except (SophiaError, LookupError, AttributeError, TypeError, ValueError) as error:
                raise SophiaError(
                    f"row {index + 1} of {self.name}/{split} is not as it was published ({first_line(error)}): "
                    "use a copy with the same columns, or give your own questions with --questions"
                ) from error
            if gold is not None:
                yield Problem(self.name, split, index, question, gold, labels=labels_in(row))

    def _copy(self, split: str, data_dir: str | Path | None) -> Path | None:
        folder = data_dir or os.environ.get("SOPHIA_DATA_DIR")
        if not folder or self.built_in:
            return None
        original = Path(str(folder)) / f"{self.dataset}-original" / logiqa.FILES.get(split, split)
        return original if original.is_file() else Path(str(folder)) / self.dataset / f"{split}.jsonl"

    def _rows(self, split: str, data_dir: str | Path | None) -> Iterable[Mapping[str, Any]]:
        if (path := self._copy(split, data_dir)) and path.suffix == ".jsonl":
            return (row.cells for row in read_rows(path))
        try:
            return logiqa.read(path) if path else self.source(split)
        except SophiaError:
            raise
        except Exception as error:  # the hub client, its HTTP library and `datasets` each have their own kinds
            raise SophiaError(
                f"cannot load {self.name}/{split} from {path or 'the hub'} ({first_line(error)}): "
                f"check the connection, or set SOPHIA_DATA_DIR to a folder with {self.name}/{split}.jsonl"
            ) from error


_CHOICE: dict[str, Any] = {"asks_for": "the letter of your answer", "fitting_splits": ("train", "validation")}
BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark("gsm8k", public.gsm8k, paper_traces=500),
        Benchmark("aqua", public.aqua, public.aqua_problem, paper_traces=254, **_CHOICE),
        Benchmark("logiqa", logiqa.download, public.logiqa_problem, paper_traces=500, **_CHOICE),
        Benchmark("math", public.math, public.math_problem, paper_traces=500),
        Benchmark("starter", starter.rows, budget=1024, built_in=True),
    )
}


def find_benchmark(name: str, task: Benchmark | None = None) -> Benchmark:
    """One of ours, or the task that the user has named. Stored files never make us open one, since a task runs code."""
    if name.startswith(TASK_PREFIX):
        if not task or task.name != name:
            raise SophiaError(
                f"this needs the lm-eval task {name.removeprefix(TASK_PREFIX)}: name it with --task or task="
            )
        return task
    require_choice("dataset", name, BENCHMARKS)
    return BENCHMARKS[name]
