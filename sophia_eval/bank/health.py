"""Measures of whether a bank's states and vectors mean anything."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sophia_eval.reasoning.states import Array, unit

_Steps = Iterable[tuple[int, bool, Array]]  # a step's state, whether it is a crosser, and the residual at its marker


def state_summary(
    paths: Sequence[Sequence[int]], counts: Array, vectors: Mapping[int, Array], unseen: _Steps
) -> dict[str, Any]:
    """`paths` are each trace's states, `counts` the transitions [from, to], and `vectors` each state's way out."""
    count = len(counts)
    states = np.concatenate(paths)
    positions = np.concatenate([np.arange(len(path)) for path in paths])
    exits = {state: unit(vector) for state, vector in vectors.items()}
    long = [path for path in paths if len(path) >= 3]
    return {
        "states": [
            {
                "size": int((states == state).sum()),
                "mean_step": _round(positions[states == state].mean()) if state in states else None,
                "crossers": int(counts[state].sum() - counts[state, state]),
                "stayers": int(counts[state, state]),
                "separation": separation,
            }
            for state, separation in enumerate(_separation(unseen, exits, count))
        ],
        "transitions": counts.tolist(),
        "one_state_traces": _round(np.mean([len(set(trace)) == 1 for trace in long])) if long else None,
        "cosines": [
            [_round((exits[a] * exits[b]).sum(-1).mean()) if a in exits and b in exits else None for b in range(count)]
            for a in range(count)
        ],
    }


def _round(value: Any) -> float:
    return round(float(value), 4)


def _separation(unseen: _Steps, exits: dict[int, Array], count: int) -> list[float | None]:
    """For each state, the AUC with which its vector tells unseen crossers from stayers."""
    from sklearn.metrics import roc_auc_score

    scored: list[list[tuple[bool, float]]] = [[] for _ in range(count)]
    for state, crosser, residual in unseen:
        if state in exits:
            scored[state].append((crosser, float((unit(residual) * exits[state]).sum())))
    both = [len({crosses for crosses, _ in steps}) == 2 for steps in scored]
    return [
        _round(roc_auc_score(*zip(*steps, strict=True))) if ok else None for steps, ok in zip(scored, both, strict=True)
    ]
