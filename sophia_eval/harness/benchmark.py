"""Any generative lm-eval task as a benchmark, with its own requests, filters and metric."""

import copy
import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager

from sophia_eval.bank.user_code import function_hash
from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.harness import registration
from sophia_eval.harness.arguments import parse_request
from sophia_eval.hashing import digest
from sophia_eval.problems.benchmark import BOXED_CUE, TASK_PREFIX, Benchmark, Posed, Prompt, Verbatim
from sophia_eval.problems.files.columns import Columns
from sophia_eval.problems.questions import Problem, labels_in, with_copies_numbered

LM_EVAL_SEED = 1234  # its default, for few-shot examples and for sampling
_PROMPT_SETTINGS = ("description", "doc_to_text", "doc_to_choice", "gen_prefix", "num_fewshot", "fewshot_config")
_MARKING_SETTINGS = ("filter_list", "metric_list", "process_results", "doc_to_choice")
# Each with what closes it. The first that a task can mark is the one that prompts for a forced answer.
_CUES = {BOXED_CUE: "}", "\n\nThe answer is ": ".", "\n\nAnswer: ": "", "\n#### ": ""}
_CUE_TRIALS = 8  # questions

Document = dict[str, Any]


def open_task(
    source: str,
    examples: int | None = None,
    system: str | None = None,
    metric: str | None = None,
    thinking: bool | None = None,
) -> Benchmark:
    """From a stock name or a YAML file."""
    task = _load(source)
    if ours := getattr(task, "benchmark", None):
        if examples or system or metric:
            raise SophiaError(f"{source} is one of our tasks, which take no examples, system instruction or metric")
        return ours
    config, name = task.config, task.config.task
    if config.output_type != "generate_until":
        raise SophiaError(f"the task {name} scores log-likelihoods, so there is nothing to steer: use a generative one")
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False) or config.repeats != 1:
        raise SophiaError(f"the task {name} runs generated code, reads images or repeats itself: run it with lm_eval")
    config.num_fewshot = (config.num_fewshot or 0) if examples is None else examples
    return TaskBenchmark.of(task, system=system, metric=metric, thinking=thinking)


def right_or_wrong(value: Any) -> bool | None:
    """None for a metric that gives anything else."""
    return bool(value) if not isinstance(value, list | tuple | dict | str) and value in (0, 1) else None


def posed_by(context: Any, arguments: dict[str, Any]) -> Posed:
    """From the arguments of one of lm-eval's requests."""
    prompt = Verbatim(context) if type(context) is str else context
    return Posed(prompt, parse_request(arguments, of_task=True))


def _spelled(setting: Any, spell: Any) -> Any:
    if isinstance(setting, dict):
        return {name: _spelled(value, spell) for name, value in setting.items()}
    if isinstance(setting, list):
        return [_spelled(each, spell) for each in setting]
    return spell(setting) if inspect.isfunction(setting) or inspect.isclass(setting) else setting


def _load(source: str) -> Any:
    registration.register_tasks()
    is_file = source.endswith((".yaml", ".yml"))
    if is_file and not Path(source).is_file():
        raise SophiaError(f"there is no file {source}: name a task's YAML file, or one of `lm_eval ls tasks`")
    try:
        tasks = TaskManager(include_defaults=not is_file).load(source)["tasks"]
    except SophiaError:
        raise
    except Exception as error:  # YAML, Jinja, the hub and the task's own code each have their own kinds
        raise SophiaError(f"lm-eval cannot load the task {source} ({first_line(error)}): mend it") from error
    if len(tasks) != 1 or not isinstance(task := next(iter(tasks.values())), ConfigurableTask):
        raise SophiaError(f"{source} is not one task: name one of {', '.join(list(tasks)[:8])}")
    return task


@dataclass(frozen=True, eq=False)
class TaskBenchmark(Benchmark):
    task: Any = None
    filter: Any = None  # the one of the task's that marks
    measure: str = ""  # and its metric
    system: str | None = None
    layout: str = ""  # how lm-eval was told to lay prompts out, if not as chats with a turn for each example

    @classmethod
    def of(cls, task: Any, metric: str | None = None, **others: Any) -> "TaskBenchmark":
        filters = {each.name: each for each in task._filters}
        metrics = [f"{each},{name}" for each in task.aggregation() for name in filters] or [f",{next(iter(filters))}"]
        metric = metrics[0] if metric is None else metric if "," in metric else f"{metric},{next(iter(filters))}"
        require_choice("metric", metric, metrics)
        measure, name = metric.split(",", 1)
        common: dict[str, Any] = {
            "budget": None,
            "seed": LM_EVAL_SEED,
            "decoding": parse_request(task.config.generation_kwargs, True),
        }
        return cls(TASK_PREFIX + task.config.task, task=task, filter=filters[name], measure=measure, **common, **others)

    @property
    def metric(self) -> str:
        return f"{self.measure},{self.filter.name}"

    @property
    def empty_prompt(self) -> Prompt:
        settings = self.task.dump_config()
        spelled = [self.system, *(_spelled(settings.get(each), inspect.getsource) for each in _PROMPT_SETTINGS)]
        return digest(re.sub(r" at 0x[0-9a-f]+", "", repr(spelled))) + self.layout

    def marking(self, problems: Sequence[Problem]) -> str:
        """Functions count with the files that they come from, and a metric may read any field of a document."""
        settings = [_spelled(getattr(self.task.config, each), function_hash) for each in _MARKING_SETTINGS]
        documents = [self._document(each) for each in problems]
        return digest(
            json.dumps(
                [settings, function_hash(type(self.task)) * (type(self.task) is not ConfigurableTask), documents],
                default=str,
            )
        )

    @cached_property
    def cue(self) -> str | None:
        """A right answer after it must be marked right. A gold that is a worked solution ends on the answer."""

        def reads(cue: str, closer: str, answer: Any) -> bool:
            problems = [each for each in self.problems("test")[:_CUE_TRIALS] if each.gold.strip()]
            try:
                right = sum(self.mark(f"Let us see.{cue}{answer(each.gold)}{closer}", each) for each in problems)
            except SophiaError:  # its metric does not say right or wrong, so there is nothing to go by
                return True
            return right > len(problems) / 2

        ways = (lambda gold: gold.split()[-1], str.strip)
        return next((cue for answer in ways for cue, closer in _CUES.items() if reads(cue, closer, answer)), None)

    def posed(self, problems: Sequence[Problem], templated: bool = True) -> list[Posed]:
        counts: dict[str, int] = {}
        for each in problems:
            self._document(each)
            counts[each.split] = max(counts.get(each.split, 0), each.index + 1)
        requests = {split: self._requests(split, count, templated) for split, count in counts.items()}
        return [posed_by(*requests[each.split][each.index].args[:2]) for each in problems]

    def bare(self, problem: Problem) -> str:
        """The question without the task's wording around it, where its document has it in a field of the usual name."""
        fields = map(self._document(problem).get, ("question", "problem"))
        return next(
            (each for each in fields if isinstance(each, str) and 2 * len(each) >= len(problem.question)),
            problem.question,
        )

    def mark(self, answer: str, problem: Problem) -> bool:
        instance = Instance("generate_until", self._document(problem), ("", {}), 0, resps=[answer])
        try:
            self.filter.apply([instance])
            value = self.task.process_results(instance.doc, [instance.filtered_resps[self.filter.name]])[self.measure]
        except Exception as error:
            raise SophiaError(
                f"the metric {self.measure} of {self.name} fails ({first_line(error)}): mend it"
            ) from error
        if (verdict := right_or_wrong(value)) is None:
            raise SophiaError(
                f"the metric {self.measure} gives {value!s:.40}, not right or wrong: choose one with --metric"
            )
        return verdict

    def may_have(self, split: str, data_dir: str | Path | None = None) -> bool:
        return self._own_name(split) is not None

    def fitting_split(self, data_dir: str | Path | None = None) -> str:
        if not self.may_have("train"):
            raise SophiaError(
                f"{self.name} has no split to fit on besides the one that it scores: give it a training_split, "
                "or run it with another bank and --transfer"
            )
        return "train"

    def problems(
        self,
        split: str,
        data_dir: str | Path | None = None,
        questions: str | Path | None = None,
        columns: Columns | None = None,
    ) -> list[Problem]:
        if questions or (columns or Columns()) != Columns():
            raise SophiaError("a task names its own data: leave out --questions and the columns, or use --dataset")
        return self._read(split)[1]

    def _own_name(self, split: str) -> str | None:
        config = self.task.config
        scored = config.test_split or config.validation_split
        others = (config.training_split, config.validation_split, config.fewshot_split)
        return scored if split == "test" else next((name for name in others if name not in (None, scored)), None)

    def _on(self, split: str) -> Any:
        """A copy of the task that scores this split. No question is then among its own examples."""
        task = copy.copy(self.task)
        if split != "test":
            own, pool = self._own_name(split), task.fewshot_cfg
            task._config = replace(task.config, test_split=own)
            task.fewshot_cfg = replace(pool, split=own) if pool.split is None and pool.samples is None else pool
        return task

    @cached_property
    def _splits(self) -> dict[str, tuple[list[Document], list[Problem]]]:
        return {}

    def _read(self, split: str) -> tuple[list[Document], list[Problem]]:
        if split not in self._splits:
            task, documents = self.task, list(self._on(split).eval_docs)
            problems = (
                Problem(
                    self.name,
                    split,
                    at,
                    str(task.doc_to_text(each)),
                    str(task.doc_to_target(each)),
                    labels=labels_in(each),
                )
                for at, each in enumerate(documents)
            )
            self._splits[split] = documents, with_copies_numbered(problems)
        return self._splits[split]

    def _document(self, problem: Problem) -> Document:
        documents, problems = self._read(problem.split)
        if problem.index >= len(problems) or problems[problem.index].question != problem.question:
            raise SophiaError(
                f"{self.name} does not ask {problem.question[:60]!r}: use the task and data of these traces"
            )
        return documents[problem.index]

    def _requests(self, split: str, count: int, templated: bool) -> list[Instance]:
        """The first so many, which lm-eval builds in order, since each draws its examples after the one before."""
        task = self._on(split)
        if hasattr(task, "sampler"):
            task.sampler = copy.copy(task.sampler)
        task.set_fewshot_seed(LM_EVAL_SEED)
        task.build_all_requests(
            limit=count,
            system_instruction=self.system,
            apply_chat_template=templated,
            fewshot_as_multiturn=templated,
            chat_template=lambda messages, **_: messages,
        )
        return task.instances
