"""`build`: from cached traces to a bank."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from sophia_eval import storage
from sophia_eval.bank import fit, health, prefixes
from sophia_eval.bank.store import ARRAYS, MANIFEST, Bank, Prefix
from sophia_eval.engine import activations, calibrate
from sophia_eval.engine.load import LoadOptions, load, public_name, read_config
from sophia_eval.engine.request import room_for_a_step
from sophia_eval.engine.runner import Runner
from sophia_eval.errors import SophiaError
from sophia_eval.presets import choose_layers, preset, probe_layer
from sophia_eval.problems import FILE_SPLIT, prompt
from sophia_eval.records import ModelId
from sophia_eval.states import Array, Scale, States
from sophia_eval.steps import repeats
from sophia_eval.traces import ArrayCache, TraceSet
from sophia_eval.transcript import Piece

_FEWEST_QUESTIONS = 10
_DEVELOPMENT_PREFIXES = 32
_UNCALIBRATED = 0.025  # the paper's gentlest alpha, for a bank with no development prefix


@dataclass(frozen=True)
class BuildSettings:
    model: str | None = None  # None: the one that made the traces
    embedder: str | None = None  # None: the preset's
    layers: str | None = None
    states: int = 5
    seed: int = 42
    prefixes: int = 30  # a state
    alpha: float | None = None  # None: the preset's, or else calibrated
    finish_alpha: float | None = None
    threshold: float | None = None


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
    if origin.model and not settings.model and not options.revision:
        options = replace(options, revision=origin.model.revision)
    embedder = settings.embedder or preset(name).embedder
    roles = fit.split_questions((trace.hash for trace in traces), settings.seed)
    if (questions := sum(map(len, roles.values()))) < _FEWEST_QUESTIONS:
        raise SophiaError(
            f"too few traces: {questions} questions, where a bank needs {_FEWEST_QUESTIONS}: collect 250 or more"
        )
    depth = read_config(name, options).num_hidden_layers
    layers = origin.layers if origin.layers and settings.layers is None else choose_layers(name, depth, settings.layers)
    asked = asdict(replace(settings, model=public_name(name), embedder=public_name(embedder))) | {"traces": traces.hash}

    if not (out / MANIFEST).exists():
        storage.require_empty(out, but_for=ARRAYS)
    with storage.locked(out), storage.locked(folder):
        if (out / MANIFEST).exists() and not overwrite:
            bank = Bank.load(out)
            if changed := storage.differences(bank.settings, asked):
                raise storage.occupied(out, changed)
            return bank
        embedder_id, features = _embed(traces, embedder, options)
        target = Runner(load(name, options))
        if origin.model and origin.model.fingerprint != target.model.id.fingerprint:
            raise SophiaError(
                f"these traces come from {origin.model.name}, not {name}: leave out --model, or collect again"
            )
        builder = _Builder(traces, target, settings, layers, roles, features)
        bank = builder.calibrated(builder.draft(embedder_id, asked), batch_size)
        bank.save(out)
        return bank


def _embed(traces: TraceSet, name: str, options: LoadOptions) -> tuple[ModelId, ArrayCache]:
    """The embedder leaves memory on return, before the target loads."""
    embedder = Runner(load(name, replace(options, revision=None)))
    return embedder.model.id, activations.features(traces, embedder)


class _Builder:
    def __init__(
        self,
        traces: TraceSet,
        target: Runner,
        settings: BuildSettings,
        layers: tuple[int, ...],
        roles: dict[str, tuple[str, ...]],
        features: ArrayCache,
    ) -> None:
        self._traces, self._target, self._settings, self._layers, self._roles = traces, target, settings, layers, roles
        self._residuals = activations.residuals(traces, target, layers)
        role_of = {question: role for role, questions in roles.items() for question in questions}
        numbers: dict[str, list[int]] = {role: [] for role in roles}
        for number, trace in enumerate(traces):
            numbers[role_of[trace.hash]].append(number)
        self._states = States.fit(
            [features[number]["features"] for number in numbers["fit"]], settings.states, settings.seed
        )
        self._scale = Scale.fit(
            np.concatenate([self._residuals[number]["means"][:, 0].copy() for number in numbers["fit"]])
        )
        self._fit, self._development, self._held_out = (
            [self._observe(number, features[number]["features"]) for number in numbers[role]] for role in fit.ROLES
        )
        self._windowed = sum(
            int(cache[at]["windows"][0]) > 1 for cache in (features, self._residuals) for at in range(len(traces))
        )
        tokenizer, dataset = target.model.tokenizer, traces.origin.dataset
        head = max(len(tokenizer.chat(prompt(dataset, trace.question))) for trace in traces)
        self._longest = target.model.context - head - room_for_a_step(traces.origin.rules)

    def draft(self, embedder: ModelId, asked: dict[str, Any]) -> Bank:
        """The bank, but for its strengths."""
        settings, origin, model = self._settings, self._traces.origin, self._target.model
        vectors, counts = fit.transition_vectors(self._fit, settings.states)
        supported = [state for state in range(settings.states) if f"exit.{state}" in vectors]
        if not supported:
            raise SophiaError(
                "no state has both a crosser and a stayer, so there is no vector: collect more or longer traces"
            )
        sound, touched = fit.sound_traces(self._development)
        threshold = (
            fit.finish_threshold((each.similarity for each in sound), touched)
            if settings.threshold is None
            else settings.threshold
        )
        finish, concluding, going_on = fit.finish_vector(self._fit)
        if finish is not None:
            vectors["finish"] = finish
        if broken := [name for name, vector in vectors.items() if not np.isfinite(vector).all()]:
            raise SophiaError(f"the vector {broken[0]} is not finite: collect again with --dtype float32 or bfloat16")
        cut_off = [trace for trace in self._development if trace.truncated]
        summary = health.state_summary(self._fit, self._development + self._held_out, vectors, counts) | {
            "windowed": self._windowed,
            "finish": {
                "concluding": concluding,
                "going_on": going_on,
                "sound_touched": [sum(bool(trace.first_firing(threshold)) for trace in sound), len(sound)],
                "cut_off_caught": [sum(bool(trace.first_firing(threshold)) for trace in cut_off), len(cut_off)],
            },
        }
        wrong = [trace for trace in self._held_out if not trace.correct]
        stayers = prefixes.stayers(wrong, supported, settings.prefixes, settings.seed, self._longest)
        repeaters = prefixes.repeaters(wrong, threshold, 2 * settings.prefixes, settings.seed, self._longest)
        return Bank(
            target=model.id,
            embedder=embedder,
            dataset=origin.dataset,
            prompt=model.tokenizer.prompt_hash(origin.dataset),
            max_tokens=origin.max_tokens or 0,
            rules=origin.rules,
            layers=self._layers,
            probe=probe_layer(self._layers),
            seed=settings.seed,
            alpha=_UNCALIBRATED,
            finish_alpha=_UNCALIBRATED,
            threshold=threshold,
            questions=self._roles,
            prefixes=tuple(self._case(firing).prefix for firing in stayers),
            finish_prefixes=tuple(self._case(firing).prefix for firing in repeaters),
            settings=asked,
            summary=summary,
            states=self._states,
            probe_scale=self._scale,
            vectors=vectors,
        )

    def calibrated(self, bank: Bank, batch_size: int | None) -> Bank:
        settings, seed = self._settings, self._settings.seed
        supported = [state for state in range(settings.states) if f"exit.{state}" in bank.vectors]
        stayers = prefixes.stayers(self._development, supported, _DEVELOPMENT_PREFIXES, seed, self._longest)
        repeaters = prefixes.repeaters(
            self._development, bank.threshold, _DEVELOPMENT_PREFIXES, seed, self._longest, True
        )
        inputs = (self._traces.hash, bank.target.fingerprint, bank.layers, seed)

        def strength(
            given: float | None, method: Callable, firings: list[prefixes.Firing], *key: object
        ) -> dict[str, Any]:
            if given is not None or not firings:
                return {"alpha": _UNCALIBRATED if given is None else given, "prefixes": 0}
            path = self._traces.folder / "cache" / f"{method.__name__}-{storage.digest(*inputs, *key)}.json"
            if not path.exists():
                cases = [self._case(firing) for firing in firings[:_DEVELOPMENT_PREFIXES]]
                storage.write_json(path, method(self._target, bank, cases, batch_size))
            return storage.read_json(path, TypeAdapter(dict[str, Any]))

        given = preset(bank.target.name).alpha if settings.alpha is None else settings.alpha
        exits = strength(given, calibrate.exit_alpha, stayers, bank.embedder.fingerprint, settings.states)
        finish = strength(
            settings.finish_alpha, calibrate.finish_alpha, repeaters if "finish" in bank.vectors else [], bank.threshold
        )
        summary = bank.summary | {"calibration": exits, "finish_calibration": finish}
        return replace(bank, alpha=exits["alpha"], finish_alpha=finish["alpha"], summary=summary)

    def _patched_layers(self, number: int, name: str) -> Array:
        return self._residuals[number][name][:, -len(self._layers) :]

    def _observe(self, number: int, features: Array) -> fit.Observed:
        trace, arrays = self._traces[number], self._residuals[number]
        pieces = [
            Piece(step, start, end, known, bool(closes))
            for step, start, end, known, closes in arrays["pieces"].tolist()
        ]
        return fit.Observed(
            number,
            trace.hash,
            trace.correct,
            trace.truncated,
            pieces,
            self._states.assign(features),
            repeats(activations.step_texts(trace, self._traces.origin.rules)),
            fit.similarities(arrays["means"][:, 0], pieces, self._scale),
            partial(self._patched_layers, number, "firsts"),
            partial(self._patched_layers, number, "means"),
        )

    def _case(self, firing: prefixes.Firing) -> calibrate.Case:
        trace = self._traces[firing.trace.number]
        tokens = activations.token_ids(trace, self._target.model.tokenizer)[: firing.piece.known_at]
        question = trace.question if trace.split == FILE_SPLIT else None
        return calibrate.Case(
            trace,
            Prefix(trace.split, trace.index, trace.hash, firing.piece.step + 1, firing.state, tuple(tokens), question),
        )
