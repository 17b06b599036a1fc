"""The scores in lm-eval's output folders. Launches on the same questions are joined into one paired run."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import permutations
from pathlib import Path
from typing import Any

from sophia_eval.errors import SophiaError
from sophia_eval.store import files, records, runs
from sophia_eval.store.formats import RECORD
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import arm_name, variant_label

KEY = "sophia_records"  # in lm-eval's results
_STEERING = ("recipe", "alpha", "layers", "seed", "target", "min_dwell", "bank")
_PAIRED = ("questions", "prompt", "max_tokens", "samples", "sampling", "stop", "metric", "grader")
_GATED = ("random", "negative", "sophia", "cut")  # as in `steering`, which lies above the store
_GATE = ("recipe", "target", "min_dwell", "bank", "prefixes")  # all that greedy's hit rate depends on


def as_json(scores: Scores) -> dict[str, Any]:
    stored = {name: value for name, value in asdict(scores).items() if name in records.STORED}
    return RECORD.head(files.hashed(stored))


def load_all(paths: Iterable[Path], regrade: bool = False) -> list[Scores]:
    """From runs, records, and lm-eval's results files or the folders above them."""
    found, launches = [], []
    for path in paths:
        ours = any((path / name).exists() for name in (records.MANIFEST, runs.SETTINGS, runs.RESULTS))
        if results := [] if ours else [path] if path.is_file() else list(path.glob("**/*_20??-??-??T*.json")):
            launches += results
        else:
            found.append(Scores.load(path, regrade))
    dated = sorted((_read(path) for path in launches), key=lambda launch: launch[0])
    families = defaultdict(list)
    for piece in (piece for _, pieces in dated for piece in pieces):
        settings = piece.settings
        families[settings.model.fingerprint, settings.dtype, settings.quantize, settings.dataset].append(piece)
    if launches and not families:
        raise SophiaError(f"{launches[0]} holds no scores of `--model sophia` on a task that marks right or wrong")
    return [*found, *map(_joined, families.values())]


def load_one(path: Path, dataset: str | None = None, regrade: bool = False) -> Scores:
    """`dataset` chooses among the tasks of a launch."""
    found = load_all([path], regrade)
    chosen = [each for each in found if dataset in (None, each.settings.dataset)]
    if len(chosen) != 1:
        held = ", ".join(f"{each.settings.dataset} by {each.settings.model_label}" for each in found)
        raise SophiaError(f"{path} holds {held}: name the folder of one model, and choose with --dataset")
    return chosen[0]


def _read(path: Path) -> tuple[float, list[Scores]]:
    with files.parsing(path):
        results = json.loads(path.read_bytes())
        stored = [RECORD.unpacked(path, each) for each in results.get(KEY, ())]
        return results.get("date", 0), [
            records.SCORES.validate_python(RECORD.upgrade(files.verified(each), version)) for each, version in stored
        ]


def _joined(pieces: Sequence[Scores]) -> Scores:
    """Of one model and dataset, oldest first. A later launch of an arm takes the place of an earlier one."""
    answered = [piece for piece in pieces if piece.answers]
    for piece in answered:
        if changed := files.differences(*(_pick(each, _PAIRED) for each in (answered[0], piece))):
            raise SophiaError(
                f"launches on {piece.settings.dataset} are not paired ({changed}): name their files apart"
            )
    steered = [piece for piece in pieces if piece.replays or set(piece.settings.conditions) & set(_GATED)]
    first = (steered or pieces)[0]
    answers, replays = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
    variants = defaultdict[str, dict[str, Any]](dict)
    for piece in pieces:
        label = variant_label(*(_pick(each, _STEERING) for each in (piece, first))) if piece in steered else ""
        if piece in steered:
            variants[label] |= _pick(
                piece, (*_STEERING, "states", "transferred_from", *["prefixes"] * bool(piece.replays))
            )
        for condition in piece.settings.conditions:
            for rows, into in ((piece.answers, answers), (piece.replays, replays)):
                name = arm_name(condition, label if into is replays or condition in _GATED else "")
                if own := [replace(row, condition=name) for row in rows if row.condition == condition]:
                    into[name] = own
    _share_greedy(replays, variants)
    names = sorted(answers or replays, key=lambda name: name != "greedy")
    settings = replace(
        first.settings,
        **(_pick(answered[0], _PAIRED) if answered else {}) | variants.pop("", {}),
        conditions=tuple(names),
        variants=dict(variants),
    )
    joined = tuple(row for name in names for row in answers.get(name, ()))
    steps = (row for name in sorted(replays, key=lambda name: not name.startswith("greedy")) for row in replays[name])
    return Scores(settings, first.environment, joined, tuple(steps))


def _share_greedy(replays: dict[str, list[Any]], variants: dict[str, dict[str, Any]]) -> None:
    """Greedy's replays from one launch also serve those with the same gate and another push."""
    for one, other in permutations(variants, 2):
        name, source = arm_name("greedy", one), replays.get(arm_name("greedy", other))
        if source and name not in replays and all(variants[one].get(key) == variants[other].get(key) for key in _GATE):
            replays[name] = [replace(row, condition=name) for row in source]


def _pick(scores: Scores, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(scores.settings, name) for name in names}
