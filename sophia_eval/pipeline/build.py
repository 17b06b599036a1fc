"""`build`: from cached traces to a bank."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sophia_eval import grading
from sophia_eval.bank.presets import choose_layers, preset, recorded_layers
from sophia_eval.bank.recipes import BUILT_BY_DEFAULT, Recipe, Signal, find_recipe, seal
from sophia_eval.bank.shelf import check_weights
from sophia_eval.bank.splits import split_questions
from sophia_eval.bank.store import ARRAYS, MANIFEST, Bank
from sophia_eval.bank.user_code import code_version
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions, load, read_config, read_id
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.pipeline import activations
from sophia_eval.pipeline.activations import Corpus
from sophia_eval.pipeline.fitting import fit_bank
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.identity import loose_key
from sophia_eval.problems.questions import FILE_SPLIT
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.steering.arms import Arm
from sophia_eval.store import files
from sophia_eval.store.traces import Origin, TraceSet

_FEWEST_QUESTIONS = 10
_SHARED = ("states", "seed", "prefixes", "threshold", "states_from", "prefixes_from", "include_text")


@dataclass(frozen=True)
class BuildSettings:
    """The flags of `build`. Recipes get them all, as `Splits.options`."""

    model: str | None = None  # None: the one that made the traces
    embedder: str | None = None  # None: the preset's
    recipes: tuple[str, ...] = BUILT_BY_DEFAULT
    layers: str | None = None
    states: int = 5
    seed: int = 42
    prefixes: int = 30  # a state
    alpha: float | None = None  # None: the preset's, or else calibrated
    finish_alpha: float | None = None
    conclude_alpha: float | None = None
    seal_alpha: float | None = None
    threshold: float | None = None
    states_from: str = "embedder"  # or `target`
    prefixes_from: str = "wrong"  # or `all`: which held-out responses give the hit rate its prefixes
    include_text: bool = False


def build(
    traces: TraceSet,
    out: Path,
    settings: BuildSettings,
    options: LoadOptions,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> Bank:
    """Make a bank, or add recipes to the one in `out`. It keeps those that are not named, and their results hold."""
    origin, benchmark = traces.origin, traces.benchmark or find_benchmark(traces.origin.dataset)
    name = settings.model or (origin.model.name if origin.model else "")
    if not name or name.startswith("local:"):
        raise SophiaError(f"the traces in {traces.folder} name no hub model: say which one to steer, with --model")
    options = _as_collected(options, origin, own_model=not settings.model)
    roles = split_questions((loose_key(benchmark.bare(each.problem(benchmark.name))) for each in traces), settings.seed)
    if (questions := sum(map(len, roles.values()))) < _FEWEST_QUESTIONS:
        raise SophiaError(
            f"too few traces: {questions} questions, where a bank needs {_FEWEST_QUESTIONS}: collect 250 or more"
        )
    config = read_config(name, options).get_text_config()
    layers = origin.layers if origin.layers and settings.layers is None else choose_layers(config, settings.layers)
    arms = {arm.method: arm for arm in (_fitter(each, settings, name) for each in settings.recipes)}
    if (
        list(arms) == ["seal"]
        and settings.layers is None
        and (own := seal.layer(config.num_hidden_layers)) not in layers
    ):
        layers = (own,)
    flags = asdict(settings)
    embedding = {spec for spec in arms if Signal.FEATURE in find_recipe(spec).signals_under(flags)}
    embedder = (settings.embedder or preset(name).embedder) if embedding else None
    embedder_id = embedder and read_id(embedder, options.for_another_model()).fingerprint
    asked: dict[str, Any] = {key: flags[key] for key in _SHARED} | {
        "traces": traces.hash,
        "layers": layers,
        "markers": digest(asdict(StepRules())),
        "weights": read_id(name, options).fingerprint,
        "precision": [options.dtype, options.precision],
        "thinking": [options.think_start_token, options.think_end_token],
        "grader": grading.VERSION,
        "verdicts": digest([trace.correct for trace in traces]),
        "recipes": {
            spec: {
                "version": code_version(arm.kind),
                **arm.settings,
                "embedder": embedder_id if spec in embedding else None,
            }
            for spec, arm in arms.items()
        },
    }

    if not (out / MANIFEST).exists():
        files.require_empty(out, but_for=ARRAYS)
    with files.locked(out), files.locked(traces.folder):
        stored = Bank.load(out) if (out / MANIFEST).exists() and not overwrite else None
        if stored:
            had = stored.settings.get("recipes", {})
            asked["recipes"] = had | asked["recipes"]
            arms = {spec: arm for spec, arm in arms.items() if spec not in had}
            if changed := files.differences(
                stored.settings, asked | {"recipes": {spec: asked["recipes"][spec] for spec in had}}
            ):
                raise files.occupied(out, changed)
            if not arms:
                return stored
        model = load(name, options)
        if origin.model and not origin.model.same(model.id):
            raise SophiaError(
                f"these traces come from {origin.model.name}, not {name}: leave out --model, or collect again"
            )
        corpus, reader = Corpus(traces, benchmark, model.tokenizer), None
        if embedder and embedding & arms.keys():
            reader = SteeredGenerator(load(embedder, options.for_another_model(), is_target=False))
            if stored and stored.embedder:
                check_weights("embedder", stored.embedder, reader.model.id)
        target = SteeredGenerator(model, reader.model if reader else None, batch_size)
        if reader:
            target.backend.make_room()
        target.backend.expect(layers, recorded_layers(layers))
        draft = Bank(
            target=model.id,
            embedder=reader.model.id if reader else stored.embedder if stored else None,
            dataset=origin.dataset,
            prompt=model.tokenizer.prompt_hash(benchmark),
            layers=layers,
            recipes={},
            max_tokens=origin.max_tokens or 0,
            delimiters=model.tokenizer.delimiters,
            seed=settings.seed,
            questions=roles,
            settings=asked,
        )
        draft = replace(stored, embedder=draft.embedder, settings=asked) if stored else draft
        features = activations.features(traces, reader) if reader else None
        bank = fit_bank(
            draft, list(arms.values()), corpus, target, features, activations.residuals(corpus, target, layers)
        )
        bank.save(out)
        return bank


def describe(bank: Bank, recipes: tuple[str, ...]) -> str:
    """What `build` prints. It takes the recipes that the user named, since a bank never makes us import code."""
    parts = [f"Bank {bank.hash}: {bank.target.name} on {bank.dataset}, layers {bank.layers[0]}-{bank.layers[-1]}"]
    for recipe, spec in {find_recipe(Arm.parse(spec).method).fitted_by(): spec for spec in recipes}.items():
        why = bank.unsupported.get(recipe.name)
        parts.append(
            f"{recipe.name}: not fitted, because {why}." if why else recipe.describe(bank.recipes[recipe.name])
        )
        if not why and (cautions := recipe(bank, **Arm.parse(spec).settings).cautions()):
            parts.append(f"Some of {recipe.name}'s vectors may be noise: {'; '.join(cautions)}. More traces may help.")
    parts.append(
        f"Going by these traces, a step overruns past {bank.rules.thinking_cap} tokens of thinking, "
        f"or {bank.rules.plain_cap} without."
    )
    if bank.windowed:
        parts.append(f"{bank.windowed} passes over a trace outran a model's context, and were read in windows.")
    if any(each.split == FILE_SPLIT and each.tokens for each in bank.held_out):
        parts.append("The bank holds the text of its held-out questions and responses, as asked.")
    elif any(not each.tokens for each in bank.held_out):
        parts.append("The bank holds no text, since its data may be private. For its hit rate, pass --traces to `run`.")
    elif bank.held_out:
        parts.append(f"The bank holds {len(bank.held_out)} responses to the benchmark's questions, as token ids.")
    return "\n\n".join(parts)


def _fitter(text: str, settings: BuildSettings, model: str) -> Arm:
    """The recipe whose part of the bank this one uses, with the settings that were given for it."""
    arm = Arm.parse(text)
    owner = find_recipe(arm.method).fitted_by()
    ours = owner.__module__.startswith("sophia_eval.")
    # `--alpha` is for the paper's method and for a user's own. Our other recipes each have a flag.
    common = preset(model).alpha if settings.alpha is None and issubclass(owner, Recipe) else settings.alpha
    alpha = getattr(settings, f"{owner.name}_alpha", common) if ours else common
    spec = owner.name if ours else f"{owner.__module__}:{owner.__qualname__}"
    return Arm(spec, settings=arm.settings).given(alpha=alpha)


def _as_collected(options: LoadOptions, origin: Origin, own_model: bool) -> LoadOptions:
    """What is not given is as it was for the traces, whose recorded residuals then serve."""
    if origin.model and own_model and not options.revision:
        options = replace(options, revision=origin.model.revision)
    may_quantize = origin.quantize == "int8" and options.device in (None, "cpu") and options.engine == "native"
    if options.dtype is None and options.quantize is None and (may_quantize or not origin.quantize):
        options = replace(options, dtype=origin.dtype, quantize=origin.quantize)
    return (options.thinking_as(origin.delimiters) if origin.model else options).settled()
