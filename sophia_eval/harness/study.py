"""Around lm-eval's `evaluate`: a row of its table for each condition, and paired scores in its results file."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from lm_eval.api.metrics import mean, mean_stderr

from sophia_eval.harness.benchmark import right_or_wrong
from sophia_eval.harness.model import SophiaLM
from sophia_eval.harness.scores import answer_scores, replay_scores
from sophia_eval.harness.tasks import AnswerTask, HitRateTask
from sophia_eval.store import launches

Json = dict[str, Any]


@dataclass
class _ForCondition:
    """One of a task's filters, on one condition's responses. lm-eval gives each filter rows of its own."""

    condition: str
    inner: Any

    @property
    def name(self) -> str:
        return self.condition if self.inner.name == "none" else f"{self.inner.name}: {self.condition}"

    def apply(self, instances: Sequence[Any]) -> None:
        views = [
            replace(each, resps=[response.under(self.condition) for response in each.resps], filtered_resps={})
            for each in instances
        ]
        self.inner.apply(views)
        for instance, view in zip(instances, views, strict=True):
            instance.filtered_resps[self.name] = view.filtered_resps[self.inner.name]


def evaluate(original: Callable[..., Json | None], model: SophiaLM, arguments: Json) -> Json | None:
    tasks = {
        name: task
        for name, task in arguments["task_dict"].get("tasks", {}).items()
        if task.OUTPUT_TYPE == "generate_until" and hasattr(task, "_filters")
    }
    filters = {name: task._filters for name, task in tasks.items()}
    model.tasks = tasks
    try:
        if len(model.conditions) > 1:
            for task in tasks.values():
                task._filters = [_ForCondition(name, each) for each in task._filters for name in model.conditions]
        rows = {name: _rows(task, model) for name, task in tasks.items()}
        results = original(**arguments | {"log_samples": True})
    finally:
        for name, task in tasks.items():
            task._filters = filters[name]
    if results is None:  # on any process but the first
        return None
    records = []
    for name, task in tasks.items():
        samples = results["samples"][name]
        for sample in samples:
            _attach(sample, rows[name][sample["filter"]][1])
        by_filter = _by_filter(samples)
        _add_rows(results, name, task, by_filter)
        results["results"][name]["alias"] += f" ({model.title(name, samples[0]['doc'])})"
        first = {
            condition: by_filter[row] for row, (own, condition) in rows[name].items() if own == filters[name][0].name
        }
        records += _records(model, task, first, filters[name][0].name)
    results[launches.KEY] = list(map(launches.as_json, records))
    if not arguments.get("log_samples", True):
        del results["samples"]
    return results


def _rows(task: Any, model: SophiaLM) -> dict[str, tuple[str, str]]:
    """By the name of each row: the task's own filter, and the condition."""
    return {
        each.name: (each.inner.name, each.condition)
        if isinstance(each, _ForCondition)
        else (each.name, model.condition)
        for each in task._filters
    }


def _attach(sample: Json, condition: str) -> None:
    """Log the condition's own responses, and the first one's steps."""
    sample["resps"] = [[response.under(condition) for response in each] for each in sample["resps"]]
    sample["doc"] = {**sample["doc"], "sophia": asdict(sample["resps"][0][0].generation)}


def _by_filter(samples: Sequence[Json]) -> dict[str, list[Json]]:
    groups = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample["doc_id"]):
        groups[sample["filter"]].append(sample)
    return groups


def _add_rows(results: Json, name: str, task: Any, by_filter: Mapping[str, list[Json]]) -> None:
    """The hit rate by state, or for a task that is not ours, tokens and cut-offs."""

    def measures(sample: Json) -> Iterator[tuple[str, float, bool]]:
        if isinstance(task, HitRateTask):
            if "hit_rate" in sample and sample["doc"]["state"] is not None:
                yield f"hit_rate_C{sample['doc']['state']}", sample["hit_rate"], True
        elif not isinstance(task, AnswerTask):
            for each in {"tokens", "truncated"} - set(sample["metrics"]):
                yield each, mean([float(getattr(one.generation, each)) for one in sample["resps"][0]]), False

    for row, samples in by_filter.items():
        values = defaultdict(list)
        for measure, value, higher in (found for sample in samples for found in measures(sample)):
            values[measure].append(value)
            results["higher_is_better"][name] = results["higher_is_better"][name] | {measure: higher}
        for measure, some in values.items():
            error = mean_stderr(some) if len(some) > 1 else "N/A"
            results["results"][name] |= {f"{measure},{row}": mean(some), f"{measure}_stderr,{row}": error}


def _records(model: SophiaLM, task: Any, samples: Mapping[str, list[Json]], filter: str) -> list[Any]:
    """By the task's first filter and metric, where that marks a response right or wrong."""
    if isinstance(task, HitRateTask):
        return replay_scores(model, task, samples)
    every = [sample for some in samples.values() for sample in some]
    metric = next((name for name in task.aggregation() if name in every[0]["metrics"]), None)
    if metric is None or any(right_or_wrong(sample.get(metric)) is None for sample in every):
        return []
    return [answer_scores(model, task, samples, metric, filter)]
