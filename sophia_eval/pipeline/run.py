"""`run`: every arm on every question and prefix, with shared work done once and stored work not done again."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from sophia_eval.bank import hit_rate
from sophia_eval.engine.generator import SteeredGenerator, environment
from sophia_eval.engine.load import LoadOptions, load, read_profile
from sophia_eval.engine.model import Profile
from sophia_eval.errors import SophiaError
from sophia_eval.pipeline import jobs, processes
from sophia_eval.pipeline.jobs import Job, response_in
from sophia_eval.pipeline.plan import Plan, Work, prepare
from sophia_eval.problems.benchmark import Benchmark
from sophia_eval.reasoning.generation import Generation
from sophia_eval.store import files, runs
from sophia_eval.store.cache import Journal
from sophia_eval.store.runs import Answer, Head, ReplayedStep, Run
from sophia_eval.store.shards import Shard


def run(
    plan: Plan,
    model: str,
    options: LoadOptions,
    out: Path,
    *,
    shard: Shard | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> Run | None:
    """Resume, finish or add to the run in `out`. What is there stays until its replacement is whole.

    Under `torchrun` or `accelerate launch` each process decodes a share, and only the first returns the run.
    """
    options = options.thinking_as(plan.bank.delimiters if plan.bank else None).settled()
    profile = read_profile(model, options)
    work = prepare(plan, profile)
    work = work.part(shard) if shard else work
    generator = cache(lambda: SteeredGenerator(load(model, options), plan.embedder, batch_size))
    journal, started = Journal(out / runs.JOURNAL), time.monotonic()
    with processes.joined() as group, ExitStack() as scope:
        if shard and group.num_processes > 1:
            raise SophiaError("under a launcher, run makes its own shards: leave out --shard, or launch one process")
        with group.main_process_first():
            if group.is_main_process:
                scope.enter_context(files.locked(out))
            stored = _open(work, out, journal, overwrite, claims=group.is_main_process)
        if group.num_processes > 1:
            _decode(work.part(Shard(group.process_index + 1, group.num_processes)), generator, journal, stored)
            group.wait_for_everyone()
        if not group.is_main_process:
            return None
        made, replayed = _decode(work, generator, journal, stored)
        # Verdicts are cheap, so they are always made again: a task's filters may have changed.
        answers = tuple(answer(job, made[job.key], plan.benchmark) for job in work.answers)
        steps = (replayed.get(job.key) or replayed_step(job, made[job.key], profile) for job in work.replays)
        replays = tuple(
            replace(step, condition=job.name) for job, step in zip(work.replays, steps, strict=True) if step
        )
        if not (answers or replays or shard):
            raise SophiaError("the gate fires at none of the prefixes that this bank of format 1 kept: build it again")
        reused = stored and {job.key for job in (*work.answers, *work.replays)} & _keys(stored)
        places, setup = [stored.environment] if stored and reused else [], work.setup
        if journal.keys() or not places:
            places.append(environment(generator().model) | {"seconds": round(time.monotonic() - started)})
            setup = replace(setup, model=generator().model.id)
        elif stored:
            setup = replace(setup, model=stored.setup.model)
        finished = Run(setup, work.arms, work.shard, runs.together(places), answers, replays)
        finished.save(out)
        files.remove(out / runs.JOURNAL)
        return finished


def answer(job: Job, made: Generation, benchmark: Benchmark) -> Answer:
    return replace(Answer.marked(job.name, job.case, made, benchmark, job.sample), key=job.key)


def replayed_step(job: Job, made: Generation, model: Profile) -> ReplayedStep | None:
    recipe = model.traits.policy(job.arm, job.request.bank).recipe
    assert recipe
    step = hit_rate.outcome(recipe, job.case, made, job.name)
    return step and replace(step, key=job.key)


def _decode(
    work: Work, generator: Callable[[], SteeredGenerator], journal: Journal, stored: Run | None
) -> tuple[dict[str, Generation], dict[str, ReplayedStep]]:
    """The responses by key, and the replayed steps that the stored run already has."""
    known = {each.key: each.generation for each in stored.answers} if stored else {}
    replayed = {each.key: each for each in stored.replays} if stored else {}
    made = jobs.decode(work.answers, generator, journal, "answers", known)
    missing = [job for job in work.replays if job.key not in replayed]
    return made | jobs.decode(missing, generator, journal, "hit rate"), replayed


def _keys(stored: Run) -> set[str]:
    return {each.key for each in stored.answers} | {each.key for each in stored.replays}


def _open(work: Work, out: Path, journal: Journal, overwrite: bool, claims: bool) -> Run | None:
    """The finished run in the folder, if any. Refuses to lose a response that the new run would not hold."""
    stored = None
    if (out / runs.RESULTS).exists():
        try:
            stored = Run.load(out)
        except SophiaError:
            if not overwrite:
                raise
    elif not (out / runs.SETTINGS).exists():
        files.require_empty(out)
    wanted = {response_in(job.key) for job in (*work.answers, *work.replays)}
    # Responses in the journal of a finished run are what is left of an attempt to add to it, and claim nothing.
    held = _keys(stored) if stored else set(journal.keys())
    if claims and not overwrite and (lost := set(map(response_in, held)) - wanted):
        unnamed = "an earlier release made it" if "" in lost else f"it has {len(lost)} responses that this run lacks"
        raise files.occupied(out, (stored or Head.load(out)).differences(work) or unnamed)
    if claims and not stored:
        work.save(out)
    return stored
