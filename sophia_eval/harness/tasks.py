"""The `sophia_*` tasks. Their YAML files name these classes, and model arguments reach them as metadata."""

from collections import Counter
from dataclasses import asdict
from functools import cache
from typing import Any

import datasets
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask

from sophia_eval.bank.recipes import Recipe, find_recipe
from sophia_eval.bank.shelf import Shelf
from sophia_eval.bank.store import Prefix
from sophia_eval.errors import SophiaError
from sophia_eval.grading import grade, grade_generation
from sophia_eval.harness.response import Response
from sophia_eval.problems import load_problems, prompt

PREFIX_ARGUMENT = "sophia_prefix"


class OurInstance(Instance):
    """A request of ours. The `sophia` model templates its question itself, once, whatever lm-eval's flags."""

    system_instruction: str | None = None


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
        return prompt(doc["dataset"], doc["question"])

    def build_all_requests(self, **options: Any) -> None:
        # lm-eval keys cached requests by task name alone, which would mix banks, budgets and question files.
        super().build_all_requests(**options | {"cache_requests": False, "rewrite_requests_cache": False})
        for instance in self.instances:
            instance.system_instruction = options.get("system_instruction")

    def construct_requests(self, doc: dict[str, Any], ctx: str, **options: Any) -> Instance:
        arguments = dict(self.config.generation_kwargs)
        if "prefix" in doc:  # prefixes of one question must not share a cache entry
            arguments[PREFIX_ARGUMENT] = doc["prefix"]
        return OurInstance("generate_until", doc, (ctx, arguments), 0, metadata=options["metadata"])

    def process_results(self, doc: dict[str, Any], results: list[str]) -> dict[str, float]:
        if isinstance(results[0], Response):
            doc["sophia"] = asdict(results[0].generation)  # lm-eval logs the document after this
        return self.score(doc, results[0])

    def score(self, doc: dict[str, Any], response: str) -> dict[str, float]:
        raise NotImplementedError


class AnswerTask(_Task):
    def documents(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        dataset = self.config.task.removeprefix("sophia_")
        problems = load_problems(dataset, "test", arguments.get("data_dir"), arguments.get("questions"))
        return [asdict(problem) | {"hash": problem.hash} for problem in problems]

    def score(self, doc: dict[str, Any], response: str) -> dict[str, float]:
        if not isinstance(response, Response):  # another model's: only its text is known
            return {"acc": float(grade(doc["dataset"], response, doc["gold"]))}
        made = response.generation
        return {
            "acc": float(grade_generation(doc["dataset"], made, doc["gold"])),
            "tokens": float(made.tokens),
            "truncated": float(made.truncated),
            "steered": made.steered,
            "repeated": made.repeated,
        }


class HitRateTask(_Task):
    def documents(self, arguments: dict[str, Any]) -> list[dict[str, Any]]:
        shelf = Shelf(arguments.get("bank"), str(arguments.get("pretrained", "")))
        kind = find_recipe(arguments.get("recipe", "paper"))
        self._recipes = {
            dataset: kind(bank, arguments.get("target"))
            for dataset, bank in shelf.banks.items()
            if arguments.get("dataset") in (None, dataset)
        }
        documents = [
            document
            for recipe in self._recipes.values()
            for document in prefix_documents(recipe, arguments.get("prefixes"), arguments.get("data_dir"))
        ]
        if not documents:
            raise SophiaError("no held-out prefix to replay: pass bank= with a bank built from more traces")
        return documents

    def score(self, doc: dict[str, Any], response: str) -> dict[str, float]:
        assert isinstance(response, Response)
        step = response.generation.steps[doc["step"]]
        closed = not step.overran and not response.generation.truncated
        return {
            "hit_rate": float(closed and self._recipes[doc["dataset"]].hit(doc["state"], step)),
            "overran": float(not closed),
        }


def prefix_documents(recipe: Recipe, most: int | None, data_dir: str | None) -> list[dict[str, Any]]:
    """The prefixes that a recipe can steer, `most` for each state, with their questions looked up."""
    bank = recipe.bank
    split = cache(
        lambda name: {problem.hash: problem.question for problem in load_problems(bank.dataset, name, data_dir)}
    )

    def question(prefix: Prefix) -> str:
        if prefix.question is not None:
            return prefix.question
        if prefix.split not in ("train", "validation", "test") or prefix.question_hash not in split(prefix.split):
            raise SophiaError(
                f"the bank's question {prefix.split}/{prefix.index} is not in this copy of {bank.dataset}: "
                "use the data that it was built from"
            )
        return split(prefix.split)[prefix.question_hash]

    taken: Counter[int | None] = Counter()
    documents = []
    for prefix in recipe.prefixes:
        taken[prefix.state] += 1
        if recipe.direction(prefix.state) is not None and (most is None or taken[prefix.state] <= most):
            documents.append(
                {
                    "dataset": bank.dataset,
                    "question": question(prefix),
                    "hash": prefix.question_hash,
                    "prefix": prefix.id,
                    "step": prefix.step,
                    "state": prefix.state,
                }
            )
    return documents
