"""Any generative lm-eval task as a benchmark, with its own prompt, examples, filters and metric."""

import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager

from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.harness import registration
from sophia_eval.harness.arguments import parse_request
from sophia_eval.harness.tasks import AnswerTask
from sophia_eval.hashing import digest
from sophia_eval.problems.benchmark import TASK_PREFIX, Benchmark, Prompt, remember
from sophia_eval.problems.questions import Columns, Problem

_EXAMPLES_SEED = 1234  # lm-eval's own
_PROMPT_SETTINGS = ("description", "doc_to_text", "doc_to_choice", "gen_prefix", "num_fewshot", "fewshot_config")
_MARKING_SETTINGS = ("filter_list", "metric_list", "process_results")

Document = dict[str, Any]


def open_task(
    source: str, examples: int | None = None, system: str | None = None, metric: str | None = None
) -> Benchmark:
    """From a stock name or a YAML file. From now on, `find_benchmark` knows it by its name."""
    task = _load(source)
    if isinstance(task, AnswerTask):
        if examples or system or metric:
            raise SophiaError(f"{source} is one of our tasks, which take no examples, system instruction or metric")
        return remember(task.benchmark)
    config, name = task.config, task.config.task
    if config.output_type != "generate_until":
        raise SophiaError(f"the task {name} scores log-likelihoods, so there is nothing to steer: use a generative one")
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False) or config.repeats != 1:
        raise SophiaError(f"the task {name} runs generated code, reads images or repeats itself: run it with lm_eval")
    config.num_fewshot = (config.num_fewshot or 0) if examples is None else examples
    filters = [each.name for each in task._filters]
    metrics = [f"{each},{filter}" for each in task.aggregation() for filter in filters]
    metric = metrics[0] if metric is None else metric if "," in metric else f"{metric},{filters[0]}"
    require_choice("metric", metric, metrics)
    budget, stop, _ = parse_request(dict(config.generation_kwargs))
    return remember(
        TaskBenchmark(TASK_PREFIX + name, budget=budget, stop=stop or (), metric=metric, task=task, system=system)
    )


def bare_question(document: Document, text: str) -> str:
    """The question without the task's wording around it, where the document has it in a field of the usual name."""
    fields = (document.get(name) for name in ("question", "problem"))
    return next((each for each in fields if isinstance(each, str) and 2 * len(each) >= len(text)), text)


def right_or_wrong(value: Any) -> bool | None:
    """None for a metric that gives anything else."""
    return bool(value) if not isinstance(value, list | tuple | dict | str) and value in (0, 1) else None


def _spelled(setting: Any) -> Any:
    if isinstance(setting, dict):
        return {name: _spelled(value) for name, value in setting.items()}
    if isinstance(setting, list):
        return list(map(_spelled, setting))
    return inspect.getsource(setting) if inspect.isfunction(setting) else setting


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


@dataclass
class _Split:
    """Prompts are made in order, as lm-eval makes them, since each draws its examples after the one before."""

    documents: list[Document]
    problems: list[Problem]
    upcoming: Iterator[Prompt]
    prompts: list[Prompt] = field(default_factory=list)

    def prompt(self, index: int) -> Prompt:
        while len(self.prompts) <= index:
            self.prompts.append(next(self.upcoming))
        return self.prompts[index]


@dataclass(frozen=True, eq=False)
class TaskBenchmark(Benchmark):
    task: Any = None
    system: str | None = None

    @cached_property
    def _splits(self) -> dict[str, _Split]:
        return {}

    @cached_property
    def _places(self) -> dict[str, list[tuple[_Split, int]]]:
        return {}

    @property
    def empty_prompt(self) -> Prompt:
        return self._digest(_PROMPT_SETTINGS, self.system)

    @property
    def marking(self) -> str:
        return self._digest(_MARKING_SETTINGS)

    def _digest(self, names: tuple[str, ...], *more: object) -> str:
        """Functions count by their source."""
        settings = self.task.dump_config()
        return digest(re.sub(r" at 0x[0-9a-f]+", "", repr([*more, *(_spelled(settings.get(each)) for each in names)])))

    def prompt(self, question: str) -> Prompt:
        split, index = self._find(question)[0]
        return split.prompt(index)

    def bare(self, question: str) -> str:
        split, index = self._find(question)[0]
        return bare_question(split.documents[index], question)

    def mark(self, answer: str, gold: str, question: str) -> bool:
        places = self._find(question)
        split, index = next((place for place in places if place[0].problems[place[1]].gold == gold), places[0])
        name, filter = self.metric.split(",", 1)
        instance = Instance("generate_until", split.documents[index], ("", {}), 0, resps=[answer])
        try:
            next(each for each in self.task._filters if each.name == filter).apply([instance])
            value = self.task.process_results(instance.doc, [instance.filtered_resps[filter]])[name]
        except Exception as error:
            raise SophiaError(f"the metric {name} of {self.name} fails ({first_line(error)}): mend it") from error
        if (verdict := right_or_wrong(value)) is None:
            raise SophiaError(f"the metric {name} gives {value!s:.40}, not right or wrong: choose one with --metric")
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
        return self._split(split).problems

    def _own_name(self, split: str) -> str | None:
        config = self.task.config
        scored = config.test_split or config.validation_split
        others = (config.training_split, config.validation_split, config.fewshot_split)
        return scored if split == "test" else next((name for name in others if name not in (None, scored)), None)

    def _split(self, split: str) -> _Split:
        if split not in self._splits:
            task, process = self.task, self.task.config.process_docs or (lambda rows: rows)
            documents = list(process(task.dataset[self._own_name(split)]))
            problems = [
                Problem(self.name, split, index, str(task.doc_to_text(each)), str(task.doc_to_target(each)))
                for index, each in enumerate(documents)
            ]
            self._splits[split] = made = _Split(documents, problems, self._prompts(documents, self._own_name(split)))
            for problem in problems:
                self._places.setdefault(problem.question, []).append((made, problem.index))
        return self._splits[split]

    def _find(self, question: str) -> list[tuple[_Split, int]]:
        for split in filter(self.may_have, ("train", "test")):
            if question not in self._places:
                self._split(split)
        if question not in self._places:
            raise SophiaError(f"{self.name} does not ask {question[:60]!r}: use the task and data of these traces")
        return self._places[question]

    def _prompts(self, documents: list[Document], split: str | None) -> Iterator[Prompt]:
        """No question is among its own examples. lm-eval sees to that only if their split is its test split."""
        task, pool = copy.copy(self.task), self.task.fewshot_cfg
        if split != self._own_name("test") and pool.samples is None and pool.split in (None, split):
            task._config = replace(task.config, test_split=pool.split)
        if hasattr(task, "sampler"):
            task.sampler = copy.copy(task.sampler)
        task.set_fewshot_seed(_EXAMPLES_SEED)
        for document in documents:
            yield task.fewshot_context(
                document,
                num_fewshot=task.config.num_fewshot,
                system_instruction=self.system,
                apply_chat_template=True,
                fewshot_as_multiturn=True,
                chat_template=lambda messages, **_: messages,
                gen_prefix=task.doc_to_prefix(document),
            )
