"""Handing each recipe the traces, and putting what they fit into one bank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sophia_eval.bank.prefixes import read_and_remember
from sophia_eval.bank.recipes import BaseRecipe, Unsupported, find_recipe
from sophia_eval.bank.splits import ROLES, Observed, Splits, with_caps
from sophia_eval.bank.store import FOLDS, Bank, Fitted, HeldOut
from sophia_eval.bank.user_code import code_version
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.errors import SophiaError
from sophia_eval.pipeline import activations
from sophia_eval.pipeline.replay import DevelopmentReplay
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.identity import loose_key
from sophia_eval.problems.questions import FILE_SPLIT
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.steps import PARAGRAPH_BREAK, StepRules
from sophia_eval.store.cache import ArrayCache
from sophia_eval.store.traces import TraceSet


def fit_bank(
    draft: Bank,
    traces: TraceSet,
    target: SteeredGenerator,
    features: ArrayCache | None,
    residuals: ArrayCache,
    asked: dict[str, Any],
) -> Bank:
    """`draft` lacks only its rules, recipes and held-out responses. `asked` is what `build` was asked."""
    # In the order of their keys, so that the same questions give the same bank from any copy of a dataset.
    observed = sorted(
        (_observe(traces, number, features, residuals, len(draft.layers)) for number in range(len(traces))),
        key=lambda each: each.key,
    )
    fit, development, held_out = (
        [each for each in observed if each.key in keys] for keys in (set(draft.questions[role]) for role in ROLES)
    )
    draft = replace(draft, rules=with_caps(StepRules(), fit))
    scored = [each for each in observed if asked["prefixes_from"] == "all" or not each.correct]
    for each in {each.number: each for each in (*development, *held_out, *scored)}.values():
        # Gates are replayed on these, so their pieces must know the caps.
        transcript = activations.transcript(traces[each.number], traces.origin, target.model.tokenizer, draft.rules)
        each.pieces = transcript.pieces[: len(each.pieces)]
    paragraphs = partial(_paragraphs, traces, target, draft.layers)
    splits = Splits(fit, development, held_out, asked, draft.layers, target.model.config.num_hidden_layers, paragraphs)
    kinds = {spec: find_recipe(spec) for spec in asked["recipes"]}
    unseen = set(draft.questions["held_out"])
    scored = [each for each in scored if each.key in unseen or any(map(_cross_fits, kinds.values()))]
    chosen = [(each, kept) for each in scored if (kept := _held_out(each, traces, target, draft, asked))]

    recipes, unsupported = {}, {}
    for spec, kind in kinds.items():
        try:
            fitted = kind.fit(splits, DevelopmentReplay(spec, draft, traces, splits.development, target))
        except Unsupported as reason:
            unsupported[kind.name] = str(reason)
            continue
        recipe = kind(replace(draft, recipes={kind.name: fitted}))
        read = [
            list(read_and_remember(recipe, each))[: len(kept.pieces)] if each.key in unseen or _cross_fits(kind) else []
            for each, kept in chosen
        ]
        recipes[kind.name] = replace(
            fitted,
            source=code_version(kind) if ":" in spec else None,
            folds=_folds(kind, fitted, splits, draft.questions["fit"]) if _cross_fits(kind) else (),
            readings=tuple(tuple(reading for reading, _ in each) for each in read),
            remembers=any(remembers for each in read for _, remembers in each),
        )
    if not recipes:
        raise SophiaError("; ".join(f"{name}: {why}" for name, why in unsupported.items()))
    return replace(
        draft,
        recipes=recipes,
        unsupported=unsupported,
        held_out=tuple(kept for _, kept in chosen),
        settings=asked,
        windowed=sum(
            int(cache[each.number]["windows"][0]) > 1 for cache in (features, residuals) if cache for each in observed
        ),
    )


def _cross_fits(kind: type[BaseRecipe]) -> bool:
    """A subclass that fits in its own way cannot rely on its parent's `refit`."""
    fitter = next(each for each in kind.__mro__ if {"fit", "refit"} & vars(each).keys())
    return "refit" in vars(fitter) and fitter is not BaseRecipe


def _folds(kind: type[BaseRecipe], fitted: Fitted, splits: Splits, keys: Sequence[str]) -> tuple[dict[str, Array], ...]:
    """The held-out traces take each fold's place, so these vectors rest on as many traces as the bank's own."""
    folds = [set(keys[fold::FOLDS]) for fold in range(FOLDS)]
    return tuple(
        kind.refit(fitted, [*(each for each in splits.fit if each.key not in fold), *splits.held_out]) for fold in folds
    )


def _observe(
    traces: TraceSet, number: int, features: ArrayCache | None, residuals: ArrayCache, layers: int
) -> Observed:
    def step_features() -> Array:
        if features is None:
            raise SophiaError(
                "a recipe asked for features that it did not declare: add Signal.FEATURE to its `signals`"
            )
        return features[number]["features"]

    def first_right_step() -> int:
        right = (at for at, step in enumerate(steps) if benchmark.mark(step, trace.gold or "", trace.question))
        return next(right, len(steps) - 1)

    def recorded(kind: str, layers: int | slice) -> Callable[[], Array]:
        return lambda: residuals.array(number, kind)[: len(pieces), layers]

    trace = traces[number]
    steps, benchmark = traces.origin.steps(trace), find_benchmark(traces.origin.dataset)
    # A stop string is among the tokens and not in the text, so a marker within it opens no step.
    pieces = [piece for piece in activations.stored_pieces(residuals[number]) if piece.step < len(steps)]
    patched = slice(-layers, None)
    return Observed(
        number=number,
        key=loose_key(benchmark.bare(trace.question)),
        correct=trace.correct,
        truncated=trace.truncated,
        thinking=trace.thinking,
        tokens=len(trace.tokens) if trace.tokens else pieces[-1].known_at,
        pieces=pieces,
        steps=steps,
        first_right_step=first_right_step,
        features=step_features,
        probes=recorded("means", 0),
        firsts=recorded("firsts", patched),
        lasts=recorded("lasts", patched),
        means=recorded("means", patched),
    )


def _paragraphs(
    traces: TraceSet, target: SteeredGenerator, layers: tuple[int, ...], some: Sequence[Observed]
) -> Iterator[tuple[str, Array]]:
    tokenizer, numbers = target.model.tokenizer, [each.number for each in some]
    cache = activations.breaks(traces, numbers, target, layers)
    for number in numbers:
        paragraphs = activations.paragraphs(traces[number], traces.origin, tokenizer)
        for tokens, residual in zip(paragraphs[1:], cache[number]["firsts"][1:], strict=True):
            yield tokenizer.decode(tokens).partition(PARAGRAPH_BREAK)[2], residual


def _held_out(
    seen: Observed, traces: TraceSet, target: SteeredGenerator, draft: Bank, asked: dict[str, Any]
) -> HeldOut | None:
    """As far as another step can still be decoded after it."""
    trace, model = traces[seen.number], target.model
    head = len(model.tokenizer.chat(find_benchmark(draft.dataset).prompt(trace.question)))
    limit = min(seen.pieces[-1].known_at - 1, model.context - head - draft.rules.longest_step)
    if not (pieces := tuple(piece for piece in seen.pieces if piece.known_at <= limit)):
        return None
    kept = HeldOut(seen.number, trace.hash, trace.split, trace.index, seen.key, pieces)
    if trace.split == FILE_SPLIT and not asked["include_text"]:
        return kept
    return replace(
        kept,
        tokens=tuple(activations.token_ids(trace, model.tokenizer)[: pieces[-1].known_at]),
        question=trace.question if trace.split == FILE_SPLIT else None,
    )
