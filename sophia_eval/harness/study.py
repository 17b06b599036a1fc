"""Around lm-eval's `evaluate`: a row of its table for each condition, and paired scores in its results file."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

from lm_eval.api.metrics import mean, mean_stderr
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import _handle_back_comp

from sophia_eval.engine.generator import environment
from sophia_eval.harness.benchmark import TaskBenchmark, right_or_wrong
from sophia_eval.harness.launch import Asked, Launch
from sophia_eval.harness.tasks import AnswerTask, HitRateTask
from sophia_eval.pipeline.plan import Work
from sophia_eval.pipeline.run import answer
from sophia_eval.problems.benchmark import Benchmark
from sophia_eval.store import launches
from sophia_eval.store.records import AnswerScore, ReplayScore, Scores

Json = dict[str, Any]


def _row(filter: str, condition: str) -> str:
    """lm-eval gives each filter rows of its own, so each condition passes for one."""
    return condition if filter == "none" else f"{filter}: {condition}"


@dataclass
class _ForCondition:
    """One of a task's filters, on one condition's responses."""

    condition: str
    inner: Any
    name: str

    def apply(self, instances: Sequence[Any]) -> None:
        # Past its `repeats`, an instance has only the copies with which lm-eval padded a short rank.
        views = [
            replace(each, resps=[one.under(self.condition) for one in each.resps[: each.repeats]], filtered_resps={})
            for each in instances
        ]
        self.inner.apply(views)
        for instance, view in zip(instances, views, strict=True):
            instance.filtered_resps[self.name] = view.filtered_resps[self.inner.name]


def evaluate(original: Callable[..., Json | None], launch: Launch, arguments: Json) -> Json | None:
    loaded = arguments["task_dict"]
    groups, every = (loaded.get("groups", {}), loaded["tasks"]) if "tasks" in loaded else _handle_back_comp(loaded)
    tasks = {
        name: task
        for name, task in every.items()
        if task.OUTPUT_TYPE == "generate_until" and isinstance(task, ConfigurableTask)
    }
    launch.tasks, launch.chosen = tasks, arguments.get("samples") or {}
    launch.benchmarks = {
        name: TaskBenchmark.of(
            task, system=arguments.get("system_instruction"), thinking=None, layout=_layout(task, launch, arguments)
        )
        for name, task in tasks.items()
        if not isinstance(task, AnswerTask | HitRateTask)
    }
    several = launch.condition == "all"
    with ExitStack() as restoring:
        for name, task in tasks.items():
            restoring.callback(setattr, task, "_filters", task._filters)
            task._filters = [
                _ForCondition(condition, each, _row(each.name, condition) if several else each.name)
                for each in task._filters
                for condition in launch.conditions(name)
            ]
        for metric in (each for group in groups.values() for each in group.aggregate_metric_list or ()):
            if several and metric.filter_list:
                restoring.callback(setattr, metric, "filter_list", metric.filter_list)
                metric.filter_list = [_row(each, one) for each in metric.filter_list for one in launch.conditions("")]
        rows = {name: task._filters for name, task in tasks.items()}
        results = original(**arguments | {"log_samples": True})
    if results is None:  # on any process but the first
        return None
    results[launches.KEY] = [
        launches.as_json(scores) for name in tasks for scores in _add_ours(results, launch, name, rows[name])
    ]
    if not arguments.get("log_samples", True):
        del results["samples"]
    return results


def _layout(task: Any, launch: Launch, arguments: Json) -> str:
    """Empty where prompts are laid out as `collect` lays them out."""
    if not arguments.get("apply_chat_template"):
        return "plain" * bool(launch.generator().model.tokenizer.template)
    return "one turn" * bool(task.config.num_fewshot and not arguments.get("fewshot_as_multiturn"))


def _add_ours(results: Json, launch: Launch, name: str, rows: Sequence[_ForCondition]) -> list[Scores]:
    """Add to a task's logs and rows. Returns its scores, by its first filter and metric, where that marks responses."""
    task, by_row = launch.tasks[name], defaultdict[str, list[Json]](list)
    conditions, repeats = {row.name: row.condition for row in rows}, task.config.repeats
    for sample in sorted(results["samples"][name], key=lambda sample: sample["doc_id"]):
        sample["resps"] = [
            [one.under(conditions[sample["filter"]]) for one in each[:repeats]] for each in sample["resps"]
        ]
        by_row[sample["filter"]].append(sample)
    _add_rows(results, name, task, by_row)
    samples = [by_row[row.name] for row in rows if row.inner is rows[0].inner]  # for each condition
    asked = [Asked(each["doc_id"], each["doc"], *each["arguments"][0][:2]) for each in samples[0]]
    works = list(launch.works(name, asked, repeats))
    results["results"][name]["alias"] += f" ({_title(launch, works)})"
    for sample in results["samples"][name]:
        sample["doc"] = {**sample["doc"], "sophia": asdict(sample["resps"][0][0].generation)}
    place = environment(launch.generator().model)
    if isinstance(task, HitRateTask):
        return [Scores(work.setup, work.arms, None, place, (), _replays(work, samples)) for work in works]
    benchmark = launch.benchmarks.get(name) or task.benchmark
    metric = getattr(benchmark, "measure", "acc")
    if any(right_or_wrong(sample.get(metric)) is None for some in samples for sample in some):
        return []
    return [
        Scores(work.setup, work.arms, None, place, tuple(_answers(work, samples, benchmark, metric)), ())
        for work in works
    ]


def _title(launch: Launch, works: Sequence[Work]) -> str:
    """What was run, for lm-eval's table."""
    condition = "all conditions" if launch.condition == "all" else launch.condition
    arms = [list(work.arms.values())[-1] for work in works]
    if not arms[0].control:
        return condition
    alphas = {arm.settings["alpha"] for arm in arms if "alpha" in arm.settings}
    parts = [
        *(arms[0].title, condition),
        *(["each bank's alpha"] if len(alphas) > 1 else [f"alpha {alpha}" for alpha in alphas]),
        *(f"bank of {arm.transferred_from}" for arm in arms if arm.transferred_from),
        *["some vectors may be noise"] * any(arm.cautions for arm in arms),
    ]
    return ", ".join(parts)


def _add_rows(results: Json, name: str, task: Any, by_row: Mapping[str, list[Json]]) -> None:
    """The hit rate by state and what its exits are, or for a task that is not ours, tokens and cut-offs."""

    def measures(sample: Json) -> Iterator[tuple[str, float, bool | None]]:
        responses = sample["resps"][0]
        if step := responses[0].replayed:
            yield from [(f"hit_rate_C{step.state}", float(step.hit), True)] * (step.state is not None)
            yield from [("exit_doubts", float(step.doubts), False)] * step.hit
            yield "step_tokens", step.tokens, None
        elif not isinstance(task, AnswerTask | HitRateTask):
            for each in {"tokens", "truncated"} - set(sample["metrics"]):
                yield each, mean([float(getattr(one.generation, each)) for one in responses]), False

    for row, samples in by_row.items():
        values = defaultdict(list)
        for measure, value, higher in (found for sample in samples for found in measures(sample)):
            values[measure].append(value)
            results["higher_is_better"][name] = results["higher_is_better"][name] | {measure: higher}
        for measure, some in values.items():
            error = mean_stderr(some) if len(some) > 1 else "N/A"
            results["results"][name] |= {f"{measure},{row}": mean(some), f"{measure}_stderr,{row}": error}


def _replays(work: Work, samples: Sequence[list[Json]]) -> tuple[ReplayScore, ...]:
    own = (each for some in samples for each in some if each["doc"]["dataset"] == work.setup.dataset)
    return tuple(ReplayScore.of(step) for each in own if (step := each["resps"][0][0].replayed))


def _answers(work: Work, samples: Sequence[list[Json]], benchmark: Benchmark, metric: str) -> Iterator[AnswerScore]:
    """With `repeats`, an answer costs the tokens of all its responses, and is cut off only if they all are."""
    by_name = dict(zip(work.arms, samples, strict=True))
    for job in (job for job in work.answers if not job.sample):
        sample = by_name[job.name][job.place]
        made = [AnswerScore.of(answer(job, one.generation, benchmark)) for one in sample["resps"][0]]
        if len(made) == 1 and made[0].correct == bool(sample[metric]):
            yield made[0]
            continue
        counts: dict[str, Any] = {name: sum(getattr(each, name) for each in made) for name in _COUNTS}
        truncated = all(each.truncated for each in made)
        yield replace(
            made[0],
            correct=bool(sample[metric]) and not truncated,
            truncated=truncated,
            tokens_after_answer=None,
            **counts,
        )


_COUNTS = ("tokens", "steered_tokens", "steps", "repeats", "thinking_tokens", "prompt_tokens", "embedded_tokens")
