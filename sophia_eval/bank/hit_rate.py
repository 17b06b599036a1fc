"""The hit rate: a bank's prefixes with their questions looked up, and whether the step after one is a hit."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from sophia_eval.bank import prefixes
from sophia_eval.bank.recipes import BaseRecipe
from sophia_eval.bank.store import Bank, HeldOut, Prefix
from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import Benchmark, find_benchmark
from sophia_eval.problems.questions import QuestionIndex
from sophia_eval.reasoning.generation import Generation
from sophia_eval.reasoning.steps import opens_with_doubt
from sophia_eval.store.runs import ReplayedStep
from sophia_eval.store.traces import TraceSet

logger = logging.getLogger(__name__)

Encode = Callable[[str], list[int]]


class TextWithheld(SophiaError):
    """A bank from a user's own files holds none of their text."""


def replayable(
    recipe: BaseRecipe,
    most: int | None = None,
    data_dir: str | None = None,
    traces: str | Path | None = None,
    encode: Encode | None = None,
    task: Benchmark | None = None,
) -> list[Prefix]:
    """At most `most` for each state. `traces` supply the text that a bank withholds, and `encode` its tokens."""
    if most == 0:
        return []
    bank = recipe.bank

    @cache
    def index(split: str) -> QuestionIndex:
        public = split in ("train", "validation", "test")
        benchmark = task if task and task.dataset == bank.dataset else find_benchmark(bank.dataset)
        problems = benchmark.problems(split, data_dir) if public else ()
        return QuestionIndex(problems, lambda problem: bank.key(benchmark.bare(problem)))

    def with_question(prefix: Prefix) -> Prefix:
        if not (found := index(prefix.split).find(prefix.question_hash, prefix.index)):
            raise SophiaError(
                f"the bank's question {prefix.split}/{prefix.index} is not in this copy of {bank.dataset}: "
                "use the data that it was built from"
            )
        return replace(prefix, question=found.question, index=found.index)

    if not prefixes.fires_at_all_prefixes(recipe):
        logger.warning(
            "this bank has format 1: the hit rate covers only those of its prefixes at which your gate fires"
        )
    chosen = prefixes.choose(recipe, _with_text(bank, traces, encode), most)
    return [prefix if prefix.question is not None else with_question(prefix) for prefix in chosen]


def outcome(recipe: BaseRecipe, prefix: Prefix, made: Generation, arm: str = "") -> ReplayedStep | None:
    """What became of the step after a prefix. None if the gate did not fire."""
    step = made.steps[min(prefix.step, len(made.steps) - 1)]
    if not (step.fired or prefix.step >= len(made.steps)):
        return None
    text = made.text[step.start : step.end] if prefix.step < len(made.steps) else ""
    overran = step.overran or made.truncated
    if not text.strip():  # the model ended its reasoning, where it could have opened a step
        step = replace(step, state=None, tokens=0)
    hit = not overran and recipe.hit(prefix.state, step)
    who = arm, prefix.question_hash, prefix.step, prefix.state
    return ReplayedStep(*who, hit, overran, text, None if overran else step.state, opens_with_doubt(text), step.tokens)


def _with_text(bank: Bank, folder: str | Path | None, encode: Encode | None) -> list[HeldOut]:
    if all(each.tokens for each in bank.held_out):
        return list(bank.held_out)
    if folder is None:
        raise TextWithheld(
            "the bank holds no text from its owner's data, so its hit rate needs the traces that it was built from: "
            "pass traces= or --traces"
        )
    traces = TraceSet(folder)

    def restored(each: HeldOut) -> HeldOut:
        if each.number >= len(traces) or traces[each.number].hash != each.trace:
            raise SophiaError(f"the bank was not built from the traces in {folder}: name those that it was")
        trace = traces[each.number]
        tokens = trace.tokens or (encode(trace.response) if encode else [])
        return replace(each, tokens=tuple(tokens), question=trace.question)

    return list(map(restored, bank.held_out))
