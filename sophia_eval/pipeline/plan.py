"""What `run` is asked for, and all that can be looked up and checked before a model loads."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sophia_eval import grading
from sophia_eval.bank import hit_rate
from sophia_eval.bank.presets import layers_text
from sophia_eval.bank.recipes import BaseRecipe, Signal
from sophia_eval.bank.shelf import Shelf, check_delimiters, check_prompt, check_unseen, embedder_source
from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.engine.generator import Steering, recommended_sampling
from sophia_eval.engine.load import LoadOptions, load_tokenizer, read_context, read_fingerprint, read_generation_config
from sophia_eval.engine.model import end_tokens, stopping
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.pipeline import journaled
from sophia_eval.problems.benchmark import Benchmark, find_benchmark
from sophia_eval.problems.questions import Columns, Problem
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.conditions import CONDITIONS, PATCHED
from sophia_eval.steering.controller import Policy
from sophia_eval.steering.request import require_room
from sophia_eval.store.identity import ModelId, public_name
from sophia_eval.store.runs import RunSettings, arm_name, variant_label
from sophia_eval.store.shards import Shard

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What to run.

    Args:
        model: A hub id or a folder.
        dataset: A benchmark's name.
        bank: A bank, or a folder of them by dataset. By default, the one that ships.
        steering: The recipe and its settings.
        variants: Further ones, for a sweep. Each gets the steered `conditions`, and they all share greedy.
        conditions: Among the four, and the baselines.
        limit: Questions. With 0, the hit rate alone.
        prefixes: For each state. With 0, no hit rate.
        max_tokens: By default, the budget of the bank's traces.
        samples: Responses to each question, under each condition.
        sampling: Settings of `Sampling`, over those that the model recommends. With None and one sample, greedy.
        stop: Stop strings, in place of the benchmark's.
        transfer: Allow a bank of another dataset or prompt.
        traces: Those of a bank that holds no text, for its hit rate.

    Example:
        >>> first, *others = (Steering("finish", alpha) for alpha in (0.01, 0.02, 0.03))
        >>> plan = Plan("HuggingFaceTB/SmolLM2-135M-Instruct", "starter", steering=first, variants=others)
    """

    model: str
    dataset: str
    bank: str | None = None
    steering: Steering = field(default_factory=Steering)
    variants: Sequence[Steering] = ()
    conditions: tuple[str, ...] = CONDITIONS
    limit: int | None = None
    prefixes: int | None = None
    max_tokens: int | None = None
    samples: int = 1
    sampling: dict[str, Any] | None = None
    stop: tuple[str, ...] | None = None
    transfer: bool = False
    shard: Shard | None = None
    data_dir: str | None = None
    questions: str | None = None
    columns: Columns | None = None
    traces: str | None = None
    options: LoadOptions = field(default_factory=LoadOptions)
    embedder: str | None = None
    batch_size: int | None = None


@dataclass(frozen=True)
class Replays:
    """The hit rate of one recipe with its settings."""

    recipe: BaseRecipe
    arms: tuple[Arm, ...]
    prefixes: list[Prefix]


@dataclass(frozen=True)
class Work:
    plan: Plan
    bank: Bank
    arms: tuple[Arm, ...]
    problems: list[Problem]
    replays: list[Replays]
    settings: RunSettings

    def part(self, shard: Shard) -> "Work":
        return replace(
            self,
            problems=shard.of(self.problems),
            replays=[replace(each, prefixes=shard.of(each.prefixes)) for each in self.replays],
            settings=replace(self.settings, shard=shard),
        )


def prepare(plan: Plan) -> Work:
    benchmark = find_benchmark(plan.dataset)
    bank = Shelf(plan.bank, plan.model).find(benchmark, plan.transfer)
    plan = replace(plan, options=plan.options.thinking_as(bank.delimiters).settled())
    tokenizer, context = load_tokenizer(plan.model, plan.options), read_context(plan.model, plan.options)
    prompt = tokenizer.prompt_hash(benchmark)
    if not plan.transfer:
        check_prompt(bank, prompt)
    check_delimiters(bank, tokenizer.delimiters)
    at_home = (bank.dataset, bank.prompt) == (benchmark.dataset, prompt)
    problems = _problems(plan, benchmark, bank, tokenizer, context)

    generation_config = read_generation_config(plan.model, plan.options)
    recommended = recommended_sampling(plan.model, generation_config)
    sampling = _sampling(plan, bank, recommended)
    arms = [plan.steering.arm(condition, bank, sampling, recommended) for condition in plan.conditions]
    replays, variants = list[Replays](), dict[str, dict[str, Any]]()
    for steering in (plan.steering, *plan.variants):
        main = steering.arm("sophia", bank)
        recipe = Policy(main, bank).recipe
        if Signal.FEATURE in recipe.reads:
            embedder_source(bank, plan.embedder)
        label = _label(steering, plan.steering) if replays else ""
        prefixes = _prefixes(plan, recipe, tokenizer, needed=not problems) if at_home else []
        own = [
            replace(steering.arm(condition, bank), label=arm_name(condition, label))
            for condition in plan.conditions
            if condition in CONDITIONS
        ]
        arms += [replace(arm, sampling=sampling) for arm in own if replays and arm.condition in PATCHED]
        if "sophia" in plan.conditions and recipe.global_direction() is not None:
            own.insert(-1, replace(steering.arm("global", bank), label=arm_name("global", label)))
        replays.append(Replays(recipe, tuple(own), prefixes))
        if label in variants:
            raise SophiaError("two steps of the sweep are the same: give each recipe, alpha and set of layers once")
        variants[label] = steering_settings(main, recipe, [prefix.id for prefix in prefixes])
    if not problems and not any(each.prefixes for each in replays):
        raise SophiaError("there is no question and no prefix to run: raise --limit or --prefixes")
    if len({arm.name for arm in arms}) < len(arms):
        raise SophiaError("a condition is named twice: give each once")

    checkpoint = read_fingerprint(plan.model, plan.options)
    everything = [*(arm for each in replays for arm in each.arms), *arms]
    settings = RunSettings(
        model=ModelId(public_name(plan.model), checkpoint) if bank.portable else bank.target,
        dtype=str(plan.options.dtype),
        dataset=plan.dataset,
        questions=digest([(problem.question, problem.gold) for problem in problems]),
        prompt=prompt,
        max_tokens=plan.max_tokens or bank.max_tokens * at_home or benchmark.budget_for(bool(tokenizer.delimiters)),
        bank=bank.hash,
        **variants.pop(""),
        conditions=tuple(arm.name for arm in arms),
        quantize=plan.options.precision,
        grader=grading.VERSION,
        recipe_source=digest([journaled.recipe_source(arm) for arm in arms]),
        checkpoint=checkpoint,
        delimiters=tokenizer.delimiters,
        stopping=stopping(context, end_tokens(generation_config, tokenizer)),
        arms={arm.name: asdict(arm) | {"source": journaled.recipe_source(arm)} for arm in everything},
        variants=variants,
        samples=plan.samples,
        sampling=None if sampling == Sampling() else asdict(sampling),
        stop=benchmark.stop if plan.stop is None else plan.stop,
        metric=benchmark.metric,
        marking=benchmark.marking,
        transferred_from=None if at_home or bank.portable else bank.dataset,
    )
    work = Work(plan, bank, tuple(arms), problems, replays, settings)
    return work.part(plan.shard) if plan.shard else work


def steering_settings(arm: Arm, recipe: BaseRecipe, prefixes: Sequence[str]) -> dict[str, Any]:
    """The settings of a run that differ between the steps of a sweep. `prefixes` are the ids of those replayed."""
    own = {name: getattr(arm, name) for name in ("recipe", "alpha", "layers", "seed", "target", "min_dwell")}
    return own | {"states": len(recipe.states), "prefixes": digest(list(prefixes))}


def _label(steering: Steering, first: Steering) -> str:
    def described(each: Steering) -> dict[str, Any]:
        return asdict(each) | {"layers": each.layer_numbers and layers_text(each.layer_numbers)}

    return variant_label(described(steering), described(first))


def _sampling(plan: Plan, bank: Bank, recommended: Sampling) -> Sampling:
    if plan.sampling is None and plan.samples == 1:
        return Sampling()
    seed = bank.seed if plan.steering.seed is None else plan.steering.seed
    sampling = replace(recommended, **plan.sampling or {}, seed=seed)
    if sampling.temperature:
        return sampling
    if plan.samples > 1:
        raise SophiaError("greedy decoding gives every sample the same text: pass a temperature above 0")
    return Sampling(repetition_penalty=sampling.repetition_penalty)


def _problems(plan: Plan, benchmark: Benchmark, bank: Bank, tokenizer: Tokenizer, context: int) -> list[Problem]:
    if plan.limit == 0:
        return []
    problems = benchmark.problems("test", plan.data_dir, plan.questions, plan.columns)[: plan.limit]
    check_unseen(bank, (benchmark.bare(problem.question) for problem in problems))
    for each in problems:
        require_room(len(tokenizer.chat(benchmark.prompt(each.question))), context, f"{each.split}/{each.index}")
    return problems


def _prefixes(plan: Plan, recipe: BaseRecipe, tokenizer: Tokenizer, needed: bool) -> list[Prefix]:
    try:
        return hit_rate.replayable(recipe, plan.prefixes, plan.data_dir, plan.traces, tokenizer.encode)
    except hit_rate.TextWithheld as reason:
        if plan.prefixes or needed:
            raise
        logger.warning("no hit rate: %s", reason)
        return []
