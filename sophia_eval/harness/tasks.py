"""The `sophia_*` tasks. Their YAML files name these classes, and model arguments reach them as metadata."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import datasets
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask

from sophia_eval.bank import hit_rate
from sophia_eval.bank.shelf import Shelf
from sophia_eval.errors import SophiaError
from sophia_eval.harness.arguments import parse_request, steering_in
from sophia_eval.harness.benchmark import LM_EVAL_SEED, open_task
from sophia_eval.harness.response import Response
from sophia_eval.problems.benchmark import TASK_PREFIX, Benchmark, find_benchmark
from sophia_eval.problems.files.columns import Columns
from sophia_eval.problems.questions import Problem
from sophia_eval.steering.policy import Policy

PREFIX_ARGUMENT = "sophia_prefix"


class OurInstance(Instance):
    """A request of ours. The `sophia` model templates its question itself, once, whatever lm-eval's flags."""

    system_instruction: str | None = None
    task: Any = None


class _Task(ConfigurableTask):
    def __init__(self, config: dict[str, Any]) -> None:
        # Unless `process_results` is set, lm-eval asks the hub for code under each of our metrics' names.
        config = {key: value for key, value in config.items() if key != "class"}
        super().__init__(config=config | {"process_results": f"{type(self).__name__}.score"})

    def download(self, *args: Any, **kwargs: Any) -> None:
        self.dataset = {"test": datasets.Dataset.from_list(self.documents(self.config.metadata))}

    def documents(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        raise NotImplementedError

    def doc_to_text(self, doc: dict[str, Any], *args: Any) -> str:
        return str(doc["question"])

    def build_all_requests(self, **options: Any) -> None:
        # lm-eval keys cached requests by task name alone, which would mix banks, budgets and question files.
        super().build_all_requests(**options | {"cache_requests": False, "rewrite_requests_cache": False})
        for instance in self.instances:
            instance.system_instruction, instance.task = options.get("system_instruction"), self

    def construct_requests(self, doc: dict[str, Any], ctx: str, **options: Any) -> Instance:
        arguments = dict(self.config.generation_kwargs)
        if "prefix" in doc:  # prefixes of one question must not share a cache entry
            arguments[PREFIX_ARGUMENT] = doc["prefix"]
        return OurInstance("generate_until", doc, (ctx, arguments), 0, metadata=options["metadata"])

    def process_results(self, doc: dict[str, Any], results: list[str]) -> dict[str, float]:
        return self.score(doc, results[0])

    def score(self, doc: dict[str, Any], response: str) -> dict[str, float]:
        raise NotImplementedError


class AnswerTask(_Task):
    @cached_property
    def benchmark(self) -> Benchmark:
        """Its dataset's. A task that includes ours under a new name has that name, and may have its own prompt."""
        config = self.config
        own = find_benchmark(config.dataset_name or config.task.removeprefix("sophia_"))
        if config.num_fewshot or config.description or config.gen_prefix:
            raise SophiaError(f"{config.task} includes one of our tasks, whose whole prompt is its doc_to_text")
        if config.task == f"sophia_{own.name}" and config.doc_to_text == "question":
            return own

        def wording(question: str) -> str:
            return ConfigurableTask.doc_to_text(self, {"question": question})

        return replace(
            own,
            name=TASK_PREFIX + config.task,
            like=own.name,
            wording=None if config.doc_to_text == "question" else wording,
            budget=None,
            seed=LM_EVAL_SEED,
            decoding=parse_request(config.generation_kwargs),
        )

    def documents(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        sources = arguments.get("data_dir"), arguments.get("questions"), Columns.of(arguments)
        self._problems = {each.index: each for each in self.benchmark.problems("test", *sources)}
        names = ("dataset", "split", "index", "question", "gold", "hash")
        return [{name: getattr(problem, name) for name in names} for problem in self._problems.values()]

    def problem(self, doc: dict[str, Any]) -> Problem:
        return self._problems[doc["index"]]

    def doc_to_text(self, doc: dict[str, Any], *args: Any) -> str:
        return self.benchmark.prompt(doc["question"])

    def score(self, doc: dict[str, Any], response: str) -> dict[str, float]:
        if not isinstance(response, Response):  # another model's: only its text is known
            return {"acc": float(self.benchmark.mark(response, self.problem(doc)))}
        made = response.generation
        return {
            "acc": float(self.benchmark.grade(made, self.problem(doc))),
            "tokens": float(made.tokens),
            "truncated": float(made.truncated),
            "steered": made.steered,
            "repeated": made.repeated,
        }


class HitRateTask(_Task):
    benchmarks: dict[str, Benchmark]  # of each bank, by its dataset

    def documents(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        shelf = Shelf(arguments.get("bank"), str(arguments.get("pretrained", "")))
        task = open_task(str(arguments["task"])) if arguments.get("task") else None
        banks = {dataset: bank for dataset, bank in shelf.banks.items() if not bank.portable}
        self.benchmarks = {dataset: find_benchmark(dataset, task) for dataset in banks}
        gate, documents = steering_in(arguments).arm("greedy"), []
        for dataset, bank in banks.items():
            recipe = Policy(gate, bank).recipe
            assert recipe
            most, data_dir, traces = (arguments.get(name) for name in ("prefixes", "data_dir", "traces"))
            documents += [
                {
                    "dataset": dataset,
                    "question": prefix.question,
                    "hash": prefix.question_hash,
                    "prefix": prefix.id,
                    "step": prefix.step,
                    "state": prefix.state,
                }
                for prefix in hit_rate.replayable(recipe, most, data_dir, traces, task=self.benchmarks[dataset])
            ]
        if not documents:
            raise SophiaError("no prefix to replay: pass bank= with a bank built from more traces")
        return documents

    def score(self, doc: dict[str, Any], response: str) -> dict[str, float]:
        assert isinstance(response, Response)
        step = response.replayed
        return {} if step is None else {"hit_rate": float(step.hit), "overran": float(step.overran)}
