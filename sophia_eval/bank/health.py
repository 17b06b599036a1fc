"""Measures of whether a bank's states and vectors mean anything."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sophia_eval.bank.moves import Moves, Sides, Steps
from sophia_eval.reasoning.states import Array, unit

FEWEST_STEPS = 30  # in a pool, below which its mean is mostly noise
LEAST_SEPARATION = 0.6  # the AUC on unseen steps, where 0.5 is chance


def support(moves: Moves, sides: Mapping[str, Sides], vectors: Mapping[str, Array], unseen: Steps) -> dict[str, Any]:
    """For each vector: the steps in its two pools, and the AUC with which it tells such steps apart in other traces."""
    from sklearn.metrics import roc_auc_score

    directions = {name: unit(vectors[name]) for name in sides}
    scored: dict[str, list[tuple[bool, float]]] = {name: [] for name in sides}
    for move, residual in unseen:
        for name, (toward, away) in sides.items():
            if move in toward or move in away:
                scored[name].append((move in toward, float((unit(residual) * directions[name]).sum())))

    def separation(steps: list[tuple[bool, float]]) -> float | None:
        return _round(roc_auc_score(*zip(*steps, strict=True))) if len({side for side, _ in steps}) == 2 else None

    return {
        name: {
            "toward": sum(int(moves[move].size) for move in toward),
            "away": sum(int(moves[move].size) for move in away),
            "separation": separation(scored[name]),
        }
        for name, (toward, away) in sides.items()
    }


def caution(support: Mapping[str, Any]) -> str:
    """Why a vector may be noise. Empty if there is no sign of that."""
    reasons = [
        f"has only {support[side]} {step}{'s' * (support[side] != 1)}"
        for side, step in (("toward", "crosser"), ("away", "stayer"))
        if support[side] < FEWEST_STEPS
    ]
    if support["separation"] is None:
        reasons.append("had too few unseen steps to be tested on")
    elif support["separation"] < LEAST_SEPARATION:
        reasons.append(f"does not separate unseen steps (AUC {support['separation']:.2f})")
    return " and ".join(reasons)


def state_summary(paths: Sequence[Sequence[int]], count: int, exits: Mapping[int, Array]) -> dict[str, Any]:
    """`paths` are each trace's states, and `exits` each state's way out."""
    states = np.concatenate(paths)
    positions = np.concatenate([np.arange(len(path)) for path in paths])
    transitions = np.zeros((count, count), int)
    for move in (move for path in paths for move in pairwise(path)):
        transitions[move] += 1
    exits = {state: unit(vector) for state, vector in exits.items()}
    long = [path for path in paths if len(path) >= 3]
    return {
        "states": [
            {
                "size": int((states == state).sum()),
                "mean_step": _round(positions[states == state].mean()) if state in states else None,
            }
            for state in range(count)
        ],
        "transitions": transitions.tolist(),
        "gate_rate": _round(sum(transitions[state, state] for state in exits) / max(transitions.sum(), 1)),
        "one_state_traces": _round(np.mean([len(set(trace)) == 1 for trace in long])) if long else None,
        "cosines": [
            [_round((exits[a] * exits[b]).sum(-1).mean()) if a in exits and b in exits else None for b in range(count)]
            for a in range(count)
        ],
    }


def _round(value: Any) -> float:
    return round(float(value), 4)
