"""`run`: every arm on every question and prefix, in one pass, with shared work done once."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from sophia_eval.bank import hit_rate
from sophia_eval.bank.prefixes import fires_at_all_prefixes
from sophia_eval.bank.store import Prefix
from sophia_eval.engine.generator import SteeredGenerator, environment
from sophia_eval.engine.load import load
from sophia_eval.errors import SophiaError
from sophia_eval.pipeline import journaled, merge, processes
from sophia_eval.pipeline.plan import Plan, Work, prepare
from sophia_eval.pipeline.reuse import Known, arm_keys, known_in, loses_nothing
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.steering.arms import Arm
from sophia_eval.store import files, runs
from sophia_eval.store.runs import Answer, ReplayedStep, Run, RunSettings
from sophia_eval.store.shards import Shard

_SHARDS = "shards"


def run(plan: Plan, out: Path, overwrite: bool = False) -> Run | None:
    """Resume, finish or add to the run in `out`. What is there stays until its replacement is whole.

    Under `torchrun` or `accelerate launch` each process takes a shard, and only the first returns the run.
    """
    work = prepare(plan)
    with processes.joined() as group:
        if group.num_processes == 1:
            return _run_alone(work, out, overwrite, Known())
        if plan.shard:
            raise SophiaError("under a launcher, run makes its own shards: leave out --shard, or launch one process")
        with ExitStack() as scope:
            with group.main_process_first():
                if group.is_main_process:
                    scope.enter_context(files.locked(out))
                finished, known = _open(work, out, overwrite, claims=group.is_main_process)
            if finished is None:
                shards = [Shard(number + 1, group.num_processes) for number in range(group.num_processes)]
                folders = [out / _SHARDS / f"{shard.number}-of-{shard.count}" for shard in shards]
                _run_alone(work.part(shards[group.process_index]), folders[group.process_index], True, known)
                group.wait_for_everyone()
                if group.is_main_process:
                    finished = _store(merge.joined_runs({each: Run.load(each) for each in folders}), out)
            return finished if group.is_main_process else None


def _run_alone(work: Work, out: Path, overwrite: bool, known: Known) -> Run:
    with files.locked(out):
        finished, stored = _open(work, out, overwrite)
        return finished or _store(_Decoder(work, out / runs.JOURNAL, known | stored).run(), out)


def _store(made: Run, out: Path) -> Run:
    made.save(out)
    files.remove(out / runs.JOURNAL, out / _SHARDS)
    return Run.load(out)


def _open(work: Work, out: Path, overwrite: bool, claims: bool = True) -> tuple[Run | None, Known]:
    """The finished run, if it is the one asked for, or else what need not be decoded again."""
    settings = work.settings
    if not (out / runs.RESULTS).exists():
        if claims:
            _claim(out, settings, overwrite)
        return None, Known()
    try:
        stored = Run.load(out)
    except SophiaError:
        if overwrite:
            return None, Known()
        raise
    if changed := files.differences(asdict(replace(stored.settings, grader=settings.grader)), asdict(settings)):
        if not (overwrite or loses_nothing(stored, work)):
            raise files.occupied(out, changed)
        return None, known_in(stored, settings)
    if stored.settings.grader != settings.grader and claims:  # another grader needs no new decoding
        (stored := stored.regraded()).save(out)
    return stored, Known()


def _claim(out: Path, settings: RunSettings, overwrite: bool) -> None:
    if not (out / runs.SETTINGS).exists():
        files.require_empty(out)
    elif not overwrite and any((out / name).exists() for name in (runs.JOURNAL, _SHARDS)):
        started = replace(runs.started_with(out), grader=settings.grader)  # a start that failed holds no claim
        if changed := files.differences(asdict(started), asdict(settings)):
            raise files.occupied(out, changed)
    runs.start(out, settings)


class _Decoder:
    """Decodes what is not yet known."""

    def __init__(self, work: Work, journal: Path, known: Known) -> None:
        self._work, self._journal, self._known = work, journal, known
        self._keys = arm_keys(work.settings)

    @cached_property
    def _generator(self) -> SteeredGenerator:
        plan = self._work.plan
        generator = SteeredGenerator(load(plan.model, plan.options), plan.embedder, plan.batch_size)
        generator.check(self._work.bank)
        return generator

    def run(self) -> Run:
        work = self._work
        answers, steps = self._answers(), self._replays()
        if not (answers or steps or work.settings.shard):
            raise SophiaError("the gate fires at none of the prefixes that this bank of format 1 kept: build it again")
        return Run(work.settings, environment(self._generator.model), answers, steps)

    def _answers(self) -> tuple[Answer, ...]:
        work, settings, made = self._work, self._work.settings, dict(self._known.answers)
        asked = [(problem, sample) for problem in work.problems for sample in range(settings.samples)]
        todo = {}
        for problem, sample in asked:
            if arms := tuple(arm for arm in work.arms if (self._keys[arm.name], problem.question, sample) not in made):
                request = self._generator.request(
                    settings.dataset, problem.question, settings.max_tokens, arms, work.bank
                )
                greedy = made.get((self._keys.get("greedy", ""), problem.question, sample))
                expected = self._generator.model.tokenizer.encode(greedy.text) if greedy else ()
                todo[problem.question, sample] = replace(request.again(sample), stop=settings.stop, expected=expected)
        decoded = journaled.decode(self._generator, list(todo.values()), self._journal, "answers")
        for (who, request), generations in zip(todo.items(), decoded, strict=True):
            made |= {(self._keys[arm.name], *who): each for arm, each in zip(request.arms, generations, strict=True)}
        grade = find_benchmark(settings.dataset).grade
        return tuple(
            Answer(
                *(arm.name, each.hash, each.split, each.index, each.question, each.gold),
                correct=grade(generation, each.gold, each.question),
                generation=generation,
                sample=sample,
            )
            for arm in work.arms
            for each, sample in asked
            for generation in [made[self._keys[arm.name], each.question, sample]]
        )

    def _replays(self) -> tuple[ReplayedStep, ...]:
        made, todo = dict(self._known.replays), []

        def key(arm: Arm, prefix: Prefix) -> tuple[str, str, int]:
            return self._keys[arm.name], prefix.question_hash, prefix.step

        for each in self._work.replays:
            for prefix in each.prefixes:
                if arms := tuple(arm for arm in each.arms if key(arm, prefix) not in made):
                    request = self._generator.replay(self._work.bank, prefix, arms, fires_at_all_prefixes(each.recipe))
                    todo.append((each.recipe, prefix, request))
        decoded = journaled.decode(self._generator, [request for *_, request in todo], self._journal, "hit rate")
        for (recipe, prefix, request), generations in zip(todo, decoded, strict=True):
            for arm, generation in zip(request.arms, generations, strict=True):
                if step := hit_rate.outcome(recipe, prefix, generation):
                    made[key(arm, prefix)] = step
        return tuple(
            replace(made[key(arm, prefix)], condition=arm.name)
            for each in self._work.replays
            for arm in each.arms
            for prefix in each.prefixes
            if key(arm, prefix) in made
        )
