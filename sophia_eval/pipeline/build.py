"""`build`: from cached traces to a bank."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sophia_eval import grading
from sophia_eval.bank.presets import choose_layers, preset, recorded_layers
from sophia_eval.bank.recipes import BUILT_BY_DEFAULT, Signal, find_recipe
from sophia_eval.bank.splits import split_questions
from sophia_eval.bank.store import ARRAYS, MANIFEST, Bank
from sophia_eval.bank.user_code import code_version
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions, load, read_config, read_fingerprint
from sophia_eval.errors import SophiaError
from sophia_eval.pipeline import activations
from sophia_eval.pipeline.fitting import fit_bank
from sophia_eval.problems.benchmark import BENCHMARKS, find_benchmark
from sophia_eval.problems.identity import loose_key
from sophia_eval.problems.questions import FILE_SPLIT
from sophia_eval.store import files
from sophia_eval.store.identity import public_name
from sophia_eval.store.traces import Origin, TraceSet

_FEWEST_QUESTIONS = 10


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
    folder: Path,
    out: Path,
    settings: BuildSettings,
    options: LoadOptions,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> Bank:
    traces = TraceSet(folder)
    origin = traces.origin
    name = settings.model or (origin.model.name if origin.model else "")
    if not name or name.startswith("local:"):
        raise SophiaError(f"the traces in {folder} name no hub model: say which one to steer, with --model")
    options = _as_collected(options, origin, own_model=not settings.model)
    recipes = {spec: find_recipe(spec) for spec in map(_fitter, settings.recipes)}
    embeds = any(Signal.FEATURE in recipe.signals_under(asdict(settings)) for recipe in recipes.values())
    embedder = (settings.embedder or preset(name).embedder) if embeds else None
    benchmark = find_benchmark(origin.dataset)
    roles = split_questions((loose_key(benchmark.bare(trace.question)) for trace in traces), settings.seed)
    if (questions := sum(map(len, roles.values()))) < _FEWEST_QUESTIONS:
        raise SophiaError(
            f"too few traces: {questions} questions, where a bank needs {_FEWEST_QUESTIONS}: collect 250 or more"
        )
    depth = read_config(name, options).get_text_config().num_hidden_layers
    layers = origin.layers if origin.layers and settings.layers is None else choose_layers(name, depth, settings.layers)
    alpha = preset(name).alpha if settings.alpha is None else settings.alpha
    asked = asdict(replace(settings, model=public_name(name), embedder=embedder and public_name(embedder), alpha=alpha))
    asked |= {
        "traces": traces.hash,
        "recipes": {spec: code_version(recipe) for spec, recipe in recipes.items()},
        "weights": [
            read_fingerprint(name, options),
            embedder and read_fingerprint(embedder, options.for_another_model()),
        ],
        "precision": [options.dtype, options.precision],
        "thinking": [options.think_start_token, options.think_end_token],
        "grader": grading.VERSION,
    }

    if not (out / MANIFEST).exists():
        files.require_empty(out, but_for=ARRAYS)
    with files.locked(out), files.locked(folder):
        if (out / MANIFEST).exists() and not overwrite:
            bank = Bank.load(out)
            if changed := files.differences(bank.settings, asked):
                raise files.occupied(out, changed)
            return bank
        model = load(name, options)
        if origin.model and not origin.model.same(model.id):
            raise SophiaError(
                f"these traces come from {origin.model.name}, not {name}: leave out --model, or collect again"
            )
        prompt = model.tokenizer.prompt_hash(benchmark)
        if benchmark.name not in BENCHMARKS and origin.prompt not in (None, prompt):
            raise SophiaError("these traces were collected with another prompt: give the task the same flags as then")
        reader = SteeredGenerator(load(embedder, options.for_another_model(), is_target=False)) if embedder else None
        target = SteeredGenerator(model, reader.model if reader else None, batch_size)
        target.backend.expect(layers, recorded_layers(layers))
        draft = Bank(
            target=model.id,
            embedder=reader.model.id if reader else None,
            dataset=origin.dataset,
            prompt=prompt,
            layers=layers,
            recipes={},
            max_tokens=origin.max_tokens or 0,
            delimiters=model.tokenizer.delimiters,
            seed=settings.seed,
            questions=roles,
        )
        features = activations.features(traces, reader) if reader else None
        bank = fit_bank(draft, traces, target, features, activations.residuals(traces, target, layers), asked)
        bank.save(out)
        return bank


def describe(bank: Bank, recipes: tuple[str, ...]) -> str:
    """What `build` prints. It takes the recipes that the user named, since a bank never makes us import code."""
    parts = [f"Bank {bank.hash}: {bank.target.name} on {bank.dataset}, layers {bank.layers[0]}-{bank.layers[-1]}"]
    for recipe in dict.fromkeys(find_recipe(spec).fitted_by() for spec in recipes):
        why = bank.unsupported.get(recipe.name)
        parts.append(
            f"{recipe.name}: not fitted, because {why}." if why else recipe.describe(bank.recipes[recipe.name])
        )
        if not why and (cautions := recipe(bank).cautions()):
            parts.append(f"Some of {recipe.name}'s vectors may be noise: {'; '.join(cautions)}. More traces may help.")
    parts.append(
        f"A step overruns past {bank.rules.thinking_cap} tokens of thinking, or {bank.rules.plain_cap} without."
    )
    if bank.windowed:
        parts.append(f"{bank.windowed} passes over a trace outran a model's context, and were read in windows.")
    if any(each.split == FILE_SPLIT and each.tokens for each in bank.held_out):
        parts.append("The bank holds the text of its held-out questions and responses, as asked.")
    elif any(not each.tokens for each in bank.held_out):
        parts.append("The bank holds no text from your files. For its hit rate, pass --traces to `run`.")
    elif bank.held_out:
        parts.append(f"The bank holds {len(bank.held_out)} responses to the benchmark's questions, as token ids.")
    return "\n\n".join(parts)


def _fitter(spec: str) -> str:
    """The recipe whose part of the bank this one uses."""
    owner = find_recipe(spec).fitted_by()
    return owner.name if owner.__module__.startswith("sophia_eval.") else f"{owner.__module__}:{owner.__qualname__}"


def _as_collected(options: LoadOptions, origin: Origin, own_model: bool) -> LoadOptions:
    """What is not given is as it was for the traces, whose recorded residuals then serve."""
    if origin.model and own_model and not options.revision:
        options = replace(options, revision=origin.model.revision)
    may_quantize = origin.quantize == "int8" and options.device in (None, "cpu") and options.engine == "native"
    if options.dtype is None and options.quantize is None and (may_quantize or not origin.quantize):
        options = replace(options, dtype=origin.dtype, quantize=origin.quantize)
    return (options.thinking_as(origin.delimiters) if origin.model else options).settled()
