"""The paper's section 2 and Appendix B, as numbers, for any traces."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations, groupby
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.manifold import TSNE
from sklearn.metrics import confusion_matrix, normalized_mutual_info_score

from sophia_eval.reasoning.states import Array, States
from sophia_eval.stats import bootstrap_mean
from sophia_eval.store.cache import ArrayCache
from sophia_eval.store.traces import TraceSet

_MAP_POINTS = 3000  # t-SNE gets a seeded sample, which bounds its time and memory
_TYPICAL = 5
_EXCERPT = 300  # characters
_LENGTH_RATIO = 1.25  # traces count as equally long within this


@dataclass(frozen=True)
class _Path:
    """One trace's way through the states."""

    correct: bool | None
    tokens: int
    states: list[int]


_MEASURES: dict[str, Callable[[_Path], float]] = {
    "tokens": lambda path: path.tokens,
    "steps": lambda path: len(path.states),
    "states_visited": lambda path: len(set(path.states)),
    "self_loop_rate": lambda path: float(np.mean(np.diff(path.states) == 0)),
    "longest_run": lambda path: max(len(list(run)) for _, run in groupby(path.states)),
}


def analyse(traces: TraceSet, cache: ArrayCache, count: int, seed: int, others: Mapping[str, States]) -> dict[str, Any]:
    """`others` are the states of banks with the same embedder, to be matched with those found here."""
    features = [cache[number]["features"] for number in range(len(traces))]
    states = States.fit(features, count, seed)
    paths = [
        _Path(trace.correct, int(cache[number]["tokens"].sum()), states.assign(features[number]))
        for number, trace in enumerate(traces)
    ]
    places = np.array([(number, step) for number, path in enumerate(paths) for step in range(len(path.states))])
    labels = np.concatenate([path.states for path in paths])
    partitions = {"these traces": labels} | {
        name: np.concatenate([other.assign(each) for each in features]) for name, other in others.items()
    }
    distances = np.concatenate(
        [
            np.square(states.scale(each) - states.centroids[path.states]).sum(1)
            for each, path in zip(features, paths, strict=True)
        ]
    )
    rng = np.random.default_rng(seed)
    shown = np.sort(rng.permutation(len(labels))[:_MAP_POINTS])
    sample = states.scale(np.stack([features[number][step] for number, step in places[shown]]))
    points = TSNE(perplexity=min(30, (len(sample) - 1) / 3), random_state=seed).fit_transform(sample)
    moving = [path for path in paths if len(path.states) > 1]
    return {
        "traces": len(paths),
        "steps": len(labels),
        "windowed": sum(int(cache[number]["windows"][0]) > 1 for number in range(len(traces))),
        "groups": {
            name: _group([path for path in moving if path.correct is mark])
            for name, mark in (("correct", True), ("incorrect", False), ("ungraded", None))
        },
        "matched": _matched(moving),
        "states": [
            {
                "raw_id": states.raw_ids[state],
                "size": int((labels == state).sum()),
                "mean_step": float(places[labels == state, 1].mean()),
                "typical": _typical(traces, places[labels == state], distances[labels == state]),
            }
            for state in range(count)
        ],
        **_transitions([path.states for path in paths], count),
        "position_control": _position_control(paths, places[:, 1], count, seed),
        "topic": _topic(paths, labels, places),
        "agreement": [
            {"between": [a, b], "share": agreement(partitions[a], partitions[b])}
            for a, b in combinations(partitions, 2)
        ],
        "map": {"points": points.astype(float).round(2).tolist(), "states": labels[shown].tolist()},
    }


def agreement(these: Array, those: Array) -> float:
    """The share of steps in the same state, under the best one-to-one matching of state numbers."""
    together = confusion_matrix(these, those)
    return float(together[linear_sum_assignment(together, maximize=True)].sum() / len(these))


def _group(paths: Sequence[_Path]) -> dict[str, Any]:
    means = {name: asdict(bootstrap_mean([read(path) for path in paths])) for name, read in _MEASURES.items() if paths}
    return {"traces": len(paths), **means}


def _matched(paths: Sequence[_Path]) -> dict[str, Any]:
    """Incorrect minus correct, over pairs with about as many steps: length alone makes a trace visit more states."""
    free = [path for path in paths if path.correct]
    pairs = []
    for wrong in (path for path in paths if path.correct is False):
        gaps = [abs(np.log(len(right.states) / len(wrong.states))) for right in free]
        if gaps and min(gaps) <= np.log(_LENGTH_RATIO):
            pairs.append((wrong, free.pop(int(np.argmin(gaps)))))
    changes = {
        name: asdict(bootstrap_mean([read(wrong) - read(right) for wrong, right in pairs]))
        for name, read in _MEASURES.items()
        if pairs
    }
    return {"traces": len(pairs), **changes}


def _typical(traces: TraceSet, places: Array, distances: Array) -> list[str]:
    """The steps nearest the centroid, each from another trace."""
    chosen: dict[int, int] = {}
    for number, step in places[np.argsort(distances, kind="stable")].tolist():
        if len(chosen) < _TYPICAL:
            chosen.setdefault(number, step)
    texts = []
    for number, step in chosen.items():
        text = traces.origin.steps(traces[number])[step].strip()
        texts.append(text[:_EXCERPT] + "…" * (len(text) > _EXCERPT))
    return texts


def _position_control(paths: Sequence[_Path], positions: Array, count: int, seed: int) -> dict[str, Any]:
    """States found from each step's number alone: the tidy chain that comes of knowing nothing about the text."""
    count = min(count, positions.max() + 1)
    centres = np.sort(KMeans(count, n_init=10, random_state=seed).fit(positions[:, None]).cluster_centers_[:, 0])
    by_step = np.abs(np.arange(positions.max() + 1)[:, None] - centres).argmin(1).tolist()
    return {"mean_steps": centres.tolist(), **_transitions([by_step[: len(path.states)] for path in paths], count)}


def _transitions(paths: Sequence[list[int]], count: int) -> dict[str, Any]:
    counts = np.zeros((count, count), int)
    for states in paths:
        np.add.at(counts, (states[:-1], states[1:]), 1)
    total = max(counts.sum(), 1)
    mass = {"dwell": np.trace(counts), "forward": np.triu(counts, 1).sum(), "backward": np.tril(counts, -1).sum()}
    return {
        "transitions": counts.tolist(),
        "mass": {name: float(part / total) for name, part in mass.items()},
        "last_state_dwell": float(counts[-1, -1] / max(counts[-1].sum(), 1)),
    }


def _topic(paths: Sequence[_Path], labels: Array, places: Array) -> dict[str, float]:
    """Whether a step's state is told by which problem it is from, or by how far along it is."""
    long = [path for path in paths if len(path.states) >= 3]
    fifths = [5 * step // len(paths[number].states) for number, step in places]
    return {
        "one_state_traces": sum(len(set(path.states)) == 1 for path in long) / max(len(long), 1),
        "position_information": float(normalized_mutual_info_score(labels, fifths)),
    }
