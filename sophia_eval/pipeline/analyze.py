"""`analyze`: the states of some traces by the embedder alone, and a chat model's names for them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sophia_eval.bank.presets import preset
from sophia_eval.bank.recipes import Recipe
from sophia_eval.bank.shelf import check_weights
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions, load
from sophia_eval.engine.model import Model
from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.pipeline.activations import features
from sophia_eval.report.analysis import analyse
from sophia_eval.report.analysis_page import write_analysis
from sophia_eval.steering.request import Request
from sophia_eval.store import files
from sophia_eval.store.formats import ANALYSIS
from sophia_eval.store.identity import public_name
from sophia_eval.store.traces import TraceSet

_SETTINGS = "settings.json"
_ASK = "These steps come from reasoning traces:\n\n{steps}\n\nIn at most six words, name what they all do."


@dataclass(frozen=True)
class AnalysisSettings:
    embedder: str | None = None
    limit: int | None = None
    window: int | None = None
    states: int = 5
    seed: int = 42
    bank: Sequence[str] = ()
    namer: str | None = None


def analyze(
    folder: Path, out: Path, settings: AnalysisSettings, options: LoadOptions, overwrite: bool = False
) -> dict[str, Any]:
    """Write the page, its numbers and its figures, and return the numbers."""
    traces = TraceSet(folder, settings.limit)
    recipes = {f"bank {bank.hash} ({bank.dataset})": Recipe(bank) for bank in map(Bank.load, settings.bank)}
    name = settings.embedder or preset(traces.origin.model.name if traces.origin.model else "").embedder
    with files.locked(out), files.locked(folder):
        embedder = load(name, options, is_target=False)
        for recipe in recipes.values():
            check_weights("embedder", recipe.bank.embedder, embedder.id)
        asked = {key: getattr(settings, key) for key in ("window", "states", "seed")}
        asked |= {"traces": traces.hash, "embedder": asdict(embedder.id)}
        if not (out / _SETTINGS).exists():
            files.require_empty(out)
            files.write_json(out / _SETTINGS, ANALYSIS.head(asked), indent=1)
        changed = files.differences(ANALYSIS.load(out / _SETTINGS), asked)
        if changed and not overwrite and (out / "index.html").exists():
            raise files.occupied(out, changed)
        cache = features(traces, SteeredGenerator(embedder), settings.window)
        others = {key: recipe.clusters for key, recipe in recipes.items()}
        found = analyse(traces, cache, settings.states, settings.seed, others)
        if settings.namer:
            names = name_states(
                load(settings.namer, options.for_another_model()), [each["typical"] for each in found["states"]]
            )
            for state, label in zip(found["states"], names, strict=True):
                state["name"] = label
        about = {
            "dataset": traces.origin.dataset,
            "traces_hash": traces.hash,
            "embedder": asked["embedder"],
            "window": min(settings.window or embedder.context, embedder.context),
            "namer": settings.namer and public_name(settings.namer),
            "banks": {key: recipe.fitted.summary for key, recipe in recipes.items()},
        }
        write_analysis(about | found, out)
        files.write_json(out / _SETTINGS, ANALYSIS.head(asked), indent=1)
    return found


def name_states(model: Model, samples: list[list[str]]) -> list[str]:
    chat = Tokenizer(model.tokenizer.backend, {"enable_thinking": False}).chat
    prompts = [chat(_ASK.format(steps="\n".join(f"- {' '.join(step.split())}" for step in steps))) for steps in samples]
    # A model that thinks regardless needs room to finish.
    requests = [Request(prompt, 4096 if model.tokenizer.opened_by(prompt) else 24, stop=("\n",)) for prompt in prompts]
    results = sorted(SteeredGenerator(model).stream(requests), key=lambda result: result.request)
    return [(result.generation.answer or "").strip()[:80] for result in results]
