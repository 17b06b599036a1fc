"""`run`: every arm on every question and prefix, in one pass, with shared work done once."""

import logging
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from sophia_eval import grading
from sophia_eval.bank import hit_rate
from sophia_eval.bank.prefixes import fires_at_all_prefixes
from sophia_eval.bank.recipes import BaseRecipe, Signal
from sophia_eval.bank.shelf import Shelf, check_delimiters, check_prompt, check_unseen, embedder_source
from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.engine.generator import SteeredGenerator, Steering, recommended_sampling
from sophia_eval.engine.load import (
    LoadOptions,
    load,
    load_tokenizer,
    read_config,
    read_fingerprint,
    read_generation_config,
)
from sophia_eval.engine.model import context_length, end_tokens, stopping
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.pipeline import journaled
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.questions import Columns, Problem
from sophia_eval.reasoning.generation import Generation
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.conditions import CONDITIONS
from sophia_eval.steering.controller import Policy
from sophia_eval.steering.request import require_room
from sophia_eval.store import files, runs
from sophia_eval.store.runs import Answer, ReplayedStep, Run, RunSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What to run.

    Args:
        model: A hub id or a folder.
        dataset: A benchmark's name.
        bank: A bank, or a folder of them by dataset. By default, the one that ships.
        steering: The recipe and its settings, which all `conditions` share.
        more_arms: Further arms, each with a label of its own, as for a sweep.
        limit: Questions. With 0, the hit rate alone.
        prefixes: For each state. With 0, no hit rate.
        max_tokens: By default, the budget of the bank's traces.
        traces: Those of a bank that holds no text, for its hit rate.

    Example:
        >>> sweep = [Arm("sophia", "finish", alpha, label=f"sophia {alpha}") for alpha in (0.01, 0.02)]
        >>> plan = Plan("HuggingFaceTB/SmolLM2-135M-Instruct", "starter", steering=Steering("finish"), more_arms=sweep)
    """

    model: str
    dataset: str
    bank: str | None = None
    steering: Steering = field(default_factory=Steering)
    conditions: tuple[str, ...] = CONDITIONS
    more_arms: Sequence[Arm] = ()
    limit: int | None = None
    prefixes: int | None = None
    max_tokens: int | None = None
    data_dir: str | None = None
    questions: str | None = None
    columns: Columns | None = None
    traces: str | None = None
    options: LoadOptions = field(default_factory=LoadOptions)
    embedder: str | None = None
    batch_size: int | None = None


@dataclass(frozen=True)
class _Work:
    """A plan, once everything that needs no loaded model has been looked up and checked."""

    plan: Plan
    bank: Bank
    recipe: BaseRecipe
    arms: tuple[Arm, ...]
    problems: list[Problem]
    prefixes: list[Prefix]
    settings: RunSettings


def run(plan: Plan, out: Path, overwrite: bool = False) -> Run:
    """Resume or finish the run in `out`. What is there stays until its replacement is whole."""
    work = _prepare(plan)
    with files.locked(out):
        if (out / runs.RESULTS).exists() and (finished := _reusable(out, work.settings, overwrite)):
            return finished
        if not (out / runs.RESULTS).exists():
            _claim(out, work.settings, overwrite)
        _decode(work, out / runs.JOURNAL).save(out)
        files.remove(out / runs.JOURNAL)
        return Run.load(out)


def _reusable(out: Path, settings: RunSettings, overwrite: bool) -> Run | None:
    """The finished run, if it is the one asked for. Another grader needs no new decoding."""
    try:
        stored = Run.load(out)
    except SophiaError:
        if overwrite:
            return None
        raise
    if changed := files.differences(asdict(replace(stored.settings, grader=settings.grader)), asdict(settings)):
        if overwrite:
            return None
        raise files.occupied(out, changed)
    if stored.settings.grader != settings.grader:
        (stored := stored.regraded()).save(out)
    return stored


def _claim(out: Path, settings: RunSettings, overwrite: bool) -> None:
    if not (out / runs.SETTINGS).exists():
        files.require_empty(out)
    elif not overwrite and (out / runs.JOURNAL).exists():  # a start that failed holds no claim
        started = replace(runs.started_with(out), grader=settings.grader)
        if changed := files.differences(asdict(started), asdict(settings)):
            raise files.occupied(out, changed)
    runs.start(out, settings)


def _prepare(plan: Plan) -> _Work:
    bank, benchmark = Shelf(plan.bank, plan.model)[plan.dataset], find_benchmark(plan.dataset)
    main = plan.steering.arm("sophia", bank)
    recipe, options = Policy(main, bank).recipe, plan.options.thinking_as(bank.delimiters).settled()
    if Signal.FEATURE in recipe.signals:
        embedder_source(bank, plan.embedder)
    problems = (
        [] if plan.limit == 0 else benchmark.problems("test", plan.data_dir, plan.questions, plan.columns)[: plan.limit]
    )
    check_unseen(bank, (problem.question for problem in problems))
    context, tokenizer = context_length(read_config(plan.model, options)), load_tokenizer(plan.model, options)
    check_prompt(bank, tokenizer.prompt_hash(benchmark))
    check_delimiters(bank, tokenizer.delimiters)
    for problem in problems:
        require_room(
            len(tokenizer.chat(benchmark.prompt(problem.question))), context, f"{problem.split}/{problem.index}"
        )
    try:
        prefixes = hit_rate.replayable(recipe, plan.prefixes, plan.data_dir, plan.traces, tokenizer.encode)
    except hit_rate.TextWithheld as reason:
        if plan.prefixes or not problems:
            raise
        logger.warning("no hit rate: %s", reason)
        prefixes = []
    if not problems and not prefixes:
        raise SophiaError("there is no question and no prefix to run: raise --limit or --prefixes")
    generation_config = read_generation_config(plan.model, options)
    recommended = recommended_sampling(plan.model, generation_config)
    arms = (*(plan.steering.arm(condition, bank, None, recommended) for condition in plan.conditions), *plan.more_arms)
    if len({arm.name for arm in arms}) < len(arms):
        raise SophiaError("two arms have the same name: give each its own label")
    assert main.alpha is not None and main.layers and main.seed is not None and options.dtype
    settings = RunSettings(
        model=bank.target,
        dtype=options.dtype,
        dataset=plan.dataset,
        questions=digest([(problem.question, problem.gold) for problem in problems]),
        prompt=bank.prompt,
        max_tokens=plan.max_tokens or bank.max_tokens or benchmark.budget,
        bank=bank.hash,
        states=len(recipe.states),
        recipe=plan.steering.recipe,
        alpha=main.alpha,
        layers=main.layers,
        seed=main.seed,
        target=main.target,
        min_dwell=main.min_dwell,
        conditions=tuple(arm.name for arm in arms),
        prefixes=digest([prefix.id for prefix in prefixes]),
        quantize=options.quantize,
        grader=grading.VERSION,
        recipe_source=digest([journaled.recipe_source(arm) for arm in arms]),
        checkpoint=read_fingerprint(plan.model, options),
        delimiters=tokenizer.delimiters,
        stopping=stopping(context, end_tokens(generation_config, tokenizer)),
        arms={arm.name: asdict(arm) for arm in arms},
    )
    return _Work(replace(plan, options=options), bank, recipe, arms, problems, prefixes, settings)


def _decode(work: _Work, folder: Path) -> Run:
    plan, bank, settings = work.plan, work.bank, work.settings
    generator = SteeredGenerator(load(plan.model, plan.options), plan.embedder, plan.batch_size)
    generator.check(bank)
    controls = tuple(arm for arm in work.arms if arm.condition in CONDITIONS and arm.recipe == plan.steering.recipe)
    asked = [
        generator.request(plan.dataset, each.question, settings.max_tokens, work.arms, bank) for each in work.problems
    ]
    replayed = [
        generator.replay(bank, prefix, controls, fires_at_all_prefixes(work.recipe)) for prefix in work.prefixes
    ]
    answered = journaled.decode(generator, asked, folder, "answers")
    stepped = journaled.decode(generator, replayed, folder, "hit rate")
    answers = [
        _answer(arm, problem, made[at])
        for at, arm in enumerate(work.arms)
        for problem, made in zip(work.problems, answered, strict=True)
    ]
    steps = [
        _replayed_step(arm, work.recipe, prefix, made[at])
        for at, arm in enumerate(controls)
        for prefix, made in zip(work.prefixes, stepped, strict=True)
    ]
    if not answers and not any(steps):
        raise SophiaError("the gate fires at none of the prefixes that this bank of format 1 kept: build it again")
    return Run(settings, _environment(generator.model.device), tuple(answers), tuple(filter(None, steps)))


def _answer(arm: Arm, problem: Problem, made: Generation) -> Answer:
    correct = find_benchmark(problem.dataset).grade(made, problem.gold)
    return Answer(arm.name, problem.hash, problem.split, problem.index, problem.question, problem.gold, correct, made)


def _replayed_step(arm: Arm, recipe: BaseRecipe, prefix: Prefix, made: Generation) -> ReplayedStep | None:
    if (outcome := hit_rate.outcome(recipe, prefix.step, prefix.state, made)) is None:
        return None
    text = "".join(made.text[step.start : step.end] for step in made.steps[prefix.step :][:1])
    return ReplayedStep(arm.name, prefix.question_hash, prefix.step, prefix.state, *outcome, text)


def _environment(device: torch.device) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return {
        "versions": {name: version(name) for name in ("sophia-eval", "transformers", "torch")},
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
    }
