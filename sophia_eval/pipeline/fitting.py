"""Handing each recipe the traces, and putting what they fit into one bank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from sophia_eval.bank.prefixes import read_and_remember
from sophia_eval.bank.recipes import BaseRecipe, Unsupported, find_recipe
from sophia_eval.bank.splits import ROLES, Observed, Splits, with_caps
from sophia_eval.bank.store import FOLDS, Bank, Fitted, HeldOut
from sophia_eval.bank.user_code import code_version
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.errors import SophiaError
from sophia_eval.pipeline import activations
from sophia_eval.pipeline.activations import Corpus
from sophia_eval.pipeline.replay import DevelopmentReplay
from sophia_eval.problems.identity import loose_key
from sophia_eval.problems.questions import FILE_SPLIT
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.steering.arms import Arm
from sophia_eval.store.cache import ArrayCache


def fit_bank(
    draft: Bank,
    arms: Sequence[Arm],
    corpus: Corpus,
    target: SteeredGenerator,
    features: ArrayCache | None,
    residuals: ArrayCache,
) -> Bank:
    """Add these recipes to a bank, which may have none yet. Its `settings` are what `build` was asked."""
    asked, traces = draft.settings, corpus.traces
    # In the order of their keys, so that the same questions give the same bank from any copy of a dataset.
    observed = sorted(
        (_observe(corpus, number, features, residuals, len(draft.layers)) for number in range(len(traces))),
        key=lambda each: each.key,
    )
    fit, development, held_out = (
        [each for each in observed if each.key in keys] for keys in (set(draft.questions[role]) for role in ROLES)
    )
    draft = replace(draft, rules=with_caps(StepRules(), fit))
    scored = [each for each in observed if asked["prefixes_from"] == "all" or not each.correct]
    for each in {each.number: each for each in (*development, *held_out, *scored)}.values():
        # Gates are replayed on these, so their pieces must know the caps.
        each.pieces = corpus.transcript(each.number, draft.rules).pieces[: len(each.pieces)]
    paragraphs = partial(_paragraphs, corpus, target, draft.layers)
    splits = Splits(fit, development, held_out, asked, draft.layers, target.model.config.num_hidden_layers, paragraphs)
    chosen = [(each, kept) for each in scored if (kept := _held_out(each, corpus, target.model.context, draft))]
    unseen = set(draft.questions["held_out"])

    recipes, unsupported = dict(draft.recipes), dict(draft.unsupported)
    for arm in arms:
        kind, replay = find_recipe(arm.method), DevelopmentReplay(arm, draft, corpus, splits.development, target)
        try:
            fitted = kind.fit(replace(splits, options={**asked, **arm.settings, "alpha": replay.given}), replay)
        except Unsupported as reason:
            unsupported[kind.name] = str(reason)
            continue
        fitted = fitted if replay.given is None else replace(fitted, alpha=replay.given)
        recipe = replay.recipe(fitted)
        read = [
            list(read_and_remember(recipe, each))[: len(kept.pieces)] if each.key in unseen or _cross_fits(kind) else []
            for each, kept in chosen
        ]
        recipes[kind.name] = replace(
            fitted,
            source=code_version(kind) if ":" in arm.method else None,
            folds=_folds(kind, fitted, splits, draft.questions["fit"]) if _cross_fits(kind) else (),
            readings=tuple(tuple(reading for reading, _ in each) for each in read),
            remembers=any(remembers for each in read for _, remembers in each),
        )
    if not recipes:
        raise SophiaError("; ".join(f"{name}: {why}" for name, why in unsupported.items()))
    windowed = sum(
        int(cache.array(each.number, "windows")[0]) > 1 for cache in (features, residuals) if cache for each in observed
    )
    responses = tuple(kept for _, kept in chosen)
    return replace(
        draft, recipes=recipes, unsupported=unsupported, held_out=responses, windowed=max(windowed, draft.windowed)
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


def _observe(corpus: Corpus, number: int, features: ArrayCache | None, residuals: ArrayCache, layers: int) -> Observed:
    def step_features() -> Array:
        if features is None:
            raise SophiaError(
                "a recipe asked for features that it did not declare: add Signal.FEATURE to its `signals`"
            )
        return features[number]["features"]

    def recorded(kind: str, layers: int | slice) -> Callable[[], Array]:
        return lambda: residuals.array(number, kind)[: len(pieces), layers]

    trace, benchmark = corpus.traces[number], corpus.benchmark
    steps, problem = corpus.traces.origin.steps(trace), trace.problem(benchmark.name)
    # A stop string is among the tokens and not in the text, so a marker within it opens no step.
    pieces = [piece for piece in activations.stored_pieces(residuals[number]) if piece.step < len(steps)]
    patched = slice(-layers, None)
    return Observed(
        number=number,
        key=loose_key(benchmark.bare(problem)),
        correct=trace.correct,
        truncated=trace.truncated,
        thinking=trace.thinking,
        tokens=len(trace.tokens) if trace.tokens else pieces[-1].known_at,
        pieces=pieces,
        steps=steps,
        first_right_step=partial(benchmark.first_right_step, steps, problem),
        features=step_features,
        probes=recorded("means", 0),
        firsts=recorded("firsts", patched),
        lasts=recorded("lasts", patched),
        means=recorded("means", patched),
    )


def _paragraphs(
    corpus: Corpus, target: SteeredGenerator, layers: tuple[int, ...], some: Sequence[Observed]
) -> Iterator[tuple[str, Array]]:
    numbers = [each.number for each in some]
    cache = activations.breaks(corpus, numbers, target, layers)
    for number in numbers:
        for tokens, residual in zip(corpus.paragraphs(number)[1:], cache[number]["firsts"][1:], strict=True):
            yield corpus.tokenizer.decode(tokens).partition("\n")[2].lstrip("\n"), residual


def _held_out(seen: Observed, corpus: Corpus, context: int, draft: Bank) -> HeldOut | None:
    """As far as another step can still be decoded after it. Its text is kept only if it is public, or if asked."""
    trace, head = corpus.traces[seen.number], len(corpus.request(seen.number).prompt)
    limit = min(seen.pieces[-1].known_at - 1, context - head - draft.rules.longest_step)
    if not (pieces := tuple(piece for piece in seen.pieces if piece.known_at <= limit)):
        return None
    kept = HeldOut(seen.number, trace.hash, trace.split, trace.index, seen.key, pieces)
    public = corpus.traces.origin.public or (corpus.benchmark.built_in and trace.split != FILE_SPLIT)
    if not (public or draft.settings["include_text"]):
        return kept
    tokens = tuple(corpus.tokens(seen.number)[: pieces[-1].known_at])
    return replace(kept, tokens=tokens, question=trace.question if trace.split == FILE_SPLIT else None)
