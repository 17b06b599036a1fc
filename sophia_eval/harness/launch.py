"""One launch of `lm_eval --model sophia`: from lm-eval's requests to the same work that `run` would prepare."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lm_eval.api.instance import Instance

from sophia_eval.bank.shelf import Shelf
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import SteeredGenerator, Steering
from sophia_eval.errors import SophiaError
from sophia_eval.harness.arguments import parse_request
from sophia_eval.harness.benchmark import TaskBenchmark, posed_by
from sophia_eval.harness.response import Response
from sophia_eval.harness.tasks import AnswerTask, HitRateTask, OurInstance
from sophia_eval.pipeline import jobs
from sophia_eval.pipeline.jobs import Job
from sophia_eval.pipeline.plan import Plan, Work, prepare
from sophia_eval.pipeline.run import replayed_step
from sophia_eval.problems.benchmark import TASK_PREFIX, Benchmark, Decoding, Posed
from sophia_eval.problems.questions import Problem
from sophia_eval.steering.arms import CONDITIONS, CONTROLS
from sophia_eval.steering.policy import Policy


@dataclass(frozen=True)
class Asked:
    """One of lm-eval's requests, as a request or as a logged sample has it."""

    index: int
    doc: dict[str, Any]
    context: str
    arguments: dict[str, Any]


@dataclass
class Launch:
    """`common` holds the fields of `Plan` that the model's arguments give."""

    generator: Callable[[], SteeredGenerator]
    steering: Steering
    condition: str
    shelf: Shelf | None  # None if no arm is a recipe
    common: dict[str, Any]
    budget: int | None = None  # for a task that sets none
    # While lm-eval evaluates: its tasks, the benchmarks of those that are not ours, and any choice of their documents.
    tasks: dict[str, Any] = field(default_factory=dict)
    benchmarks: dict[str, TaskBenchmark] = field(default_factory=dict)
    chosen: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def conditions(self, task: str) -> tuple[str, ...]:
        """The last is the one whose responses lm-eval sees first."""
        if self.condition != "all":
            return (self.condition,)
        if isinstance(self.tasks.get(task), HitRateTask) and self.shelf:
            recipes = (Policy(self.steering.arm("greedy"), bank).recipe for bank in self.shelf.banks.values())
            if all(recipe and recipe.global_direction() is not None for recipe in recipes):
                return (*CONDITIONS[:-1], "global", CONDITIONS[-1])
        return CONDITIONS

    def works(self, task: str, asked: Sequence[Asked], repeats: int = 1) -> Iterator[Work]:
        """One, or for the hit rate one for each bank."""
        arms = [self.steering.arm(each, banked=bool(self.shelf)) for each in self.conditions(task)]
        found, profile = self.tasks.get(task), self.generator().model.profile
        if not isinstance(found, HitRateTask):
            benchmark, problems, posed = self._questions(task, asked)
            posed = [replace(each, decoding=each.decoding.over(Decoding(self.budget))) for each in posed]
            plan = Plan(benchmark, problems, arms, self._bank(benchmark), posed, repeats=repeats, **self.common)
            yield prepare(replace(plan, prefixes=0), profile)
            return
        if self.condition not in (*CONTROLS, "all") or self.condition == "cut" or not self.shelf:
            raise SophiaError(
                f"the hit rate is defined for a recipe under {', '.join(CONDITIONS)}: choose one of those"
            )
        for dataset in dict.fromkeys(each.doc["dataset"] for each in asked):
            plan = Plan(found.benchmarks[dataset], [], arms, self.shelf[dataset], **self.common)
            work, wanted = (
                prepare(replace(plan, transfer=False), profile),
                {each.doc["prefix"] for each in asked if each.doc["dataset"] == dataset},
            )
            yield replace(work, replays=[job for job in work.replays if job.case.id in wanted])

    def respond(self, requests: Sequence[Instance], store: jobs.Store, label: str | None) -> list[Response]:
        by_task: dict[str, dict[int, Instance]] = defaultdict(dict)
        for each in requests:  # `repeats` sends one instance several times, and so does the padding of a short rank
            by_task[each.task_name or ""][id(each)] = each
        wanted: dict[tuple[int, int], list[Job]] = defaultdict(list)  # by instance and turn: a job for each condition
        for task, instances in by_task.items():
            wanted |= self._jobs(task, list(instances.values()))
        made = jobs.decode([job for some in wanted.values() for job in some], self.generator, store, label)
        profile, turns, responses = self.generator().model.profile, Counter[int](), []
        for instance in requests:
            own = {}
            turn, turns[id(instance)] = turns[id(instance)] % (instance.repeats or 1), turns[id(instance)] + 1
            for condition, job in zip(
                self.conditions(instance.task_name or ""), wanted[id(instance), turn], strict=True
            ):
                found = made[job.key]
                # Our tasks get the whole text. Others' graders know nothing of thinking, so they get what follows it.
                text = found.text if isinstance(instance, OurInstance) else found.answer or ""
                own[condition] = Response.of(
                    text, found, replayed_step(job, found, profile) if job.request.one_step else None
                )
            responses.append(Response.of(text, found, own[condition].replayed))
            responses[-1].others = own if len(own) > 1 else None
        return responses

    def _jobs(self, task: str, instances: Sequence[Instance]) -> dict[tuple[int, int], list[Job]]:
        if isinstance(first := instances[0], OurInstance):
            self.tasks.setdefault(task, first.task)
            if first.system_instruction:
                raise SophiaError("the sophia tasks have one fixed prompt: leave out --system_instruction")
        chosen, found = sorted(self.chosen.get(task, ())), defaultdict(list)
        places = [each.doc_id or 0 for each in instances]
        asked = [
            Asked(chosen[at] if chosen else at, each.doc, *each.args[:2])
            for at, each in zip(places, instances, strict=True)
        ]
        by_prefix = {
            (each.doc.get("dataset"), each.doc.get("prefix")): each
            for each in instances
            if isinstance(each, OurInstance)
        }
        for work in self.works(task, asked, first.repeats or 1):
            for job in work.answers:
                found[id(instances[job.place]), job.sample].append(job)
            for job in work.replays:
                found[id(by_prefix[work.setup.dataset, job.case.id]), 0].append(job)
        return found

    def _questions(self, task: str, asked: Sequence[Asked]) -> tuple[Benchmark, list[Problem], list[Posed]]:
        if isinstance(found := self.tasks.get(task), AnswerTask):
            posed = [Posed(found.doc_to_text(each.doc), parse_request(each.arguments)) for each in asked]
            return found.benchmark, [found.problem(each.doc) for each in asked], posed
        posed = [posed_by(each.context, each.arguments) for each in asked]
        if benchmark := self.benchmarks.get(task):
            return benchmark, [benchmark.problems("test")[each.index] for each in asked], posed
        unknown = Benchmark(TASK_PREFIX + task, budget=None)  # the caller made these requests itself
        return unknown, [Problem(unknown.name, "test", each.index, each.context, "") for each in asked], posed

    def _bank(self, benchmark: Benchmark) -> Bank | None:
        return self.shelf.find(benchmark, self.common["transfer"]) if self.shelf else None
