"""Measures of whether a bank's states and vectors mean anything."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sophia_eval.bank.fit import Observed
from sophia_eval.states import Array, unit


def state_summary(
    fit: Sequence[Observed], unseen: Sequence[Observed], vectors: dict[str, Array], counts: Array
) -> dict[str, Any]:
    count = len(counts)
    states = np.concatenate([trace.states for trace in fit])
    positions = np.concatenate([np.arange(len(trace.states)) for trace in fit])
    exits = {state: unit(vectors[name]) for state in range(count) if (name := f"exit.{state}") in vectors}
    stays = [
        before == after and after in exits
        for trace in fit
        for before, after in zip(trace.states, trace.states[1:], strict=False)
    ]
    long = [trace.states for trace in fit if len(trace.states) >= 3]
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
        "gate_rate": _round(np.mean(stays)) if stays else 0.0,
        "one_state_traces": _round(np.mean([len(set(trace)) == 1 for trace in long])) if long else None,
        "cosines": [
            [_round((exits[a] * exits[b]).sum(-1).mean()) if a in exits and b in exits else None for b in range(count)]
            for a in range(count)
        ],
    }


def _round(value: Any) -> float:
    return round(float(value), 4)


def _separation(unseen: Sequence[Observed], exits: dict[int, Array], count: int) -> list[float | None]:
    """For each state, the AUC with which its vector tells unseen crossers from stayers."""
    from sklearn.metrics import roc_auc_score

    scored: list[list[tuple[bool, float]]] = [[] for _ in range(count)]
    for trace in unseen:
        for state, successor, residual in trace.transitions():
            if state in exits:
                scored[state].append((state != successor, float((unit(residual) * exits[state]).sum())))
    both = [len({crosses for crosses, _ in steps}) == 2 for steps in scored]
    return [
        _round(roc_auc_score(*zip(*steps, strict=True))) if ok else None for steps, ok in zip(scored, both, strict=True)
    ]
