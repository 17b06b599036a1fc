"""The scores in lm-eval's output folders. Launches on the same questions are joined into one paired run."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

from sophia_eval.errors import SophiaError
from sophia_eval.store import files, records, runs
from sophia_eval.store.formats import RECORD
from sophia_eval.store.joining import joined, unpaired
from sophia_eval.store.records import Scores

KEY = "sophia_records"  # in lm-eval's results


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
    groups = joined((piece for _, pieces in dated for piece in pieces), later_wins=True)
    if launches and not groups:
        raise SophiaError(f"{launches[0]} holds no scores of `--model sophia` on a task that marks right or wrong")
    for one, other in combinations(groups, 2):
        if (
            len(
                {
                    (each.setup.model.fingerprint, each.setup.dtype, each.setup.quantize, each.setup.dataset)
                    for each in (one, other)
                }
            )
            == 1
        ):
            raise SophiaError(
                f"launches on {one.setup.dataset} are not paired ({unpaired(one, other)}): name their files apart"
            )
    return [*found, *groups]


def load_one(path: Path, dataset: str | None = None, regrade: bool = False) -> Scores:
    """`dataset` chooses among the tasks of a launch."""
    found = load_all([path], regrade)
    chosen = [each for each in found if dataset in (None, each.setup.dataset, each.setup.dataset.partition(":")[2])]
    if len(chosen) != 1:
        held = ", ".join(f"{each.setup.dataset} by {each.setup.model_label}" for each in found)
        raise SophiaError(f"{path} holds {held}: name the folder of one model, and choose with --dataset")
    return chosen[0]


def _read(path: Path) -> tuple[float, list[Scores]]:
    if path.suffix != ".json":
        raise SophiaError(f"{path} is not lm-eval's results file: name that, or `import --method` these responses")
    with files.parsing(path):
        results = json.loads(path.read_bytes())
        stored = [RECORD.unpacked(path, each) for each in results.get(KEY, ())]
        return results.get("date", 0), [
            records.SCORES.validate_python(RECORD.upgrade(files.verified(each), version)) for each, version in stored
        ]
