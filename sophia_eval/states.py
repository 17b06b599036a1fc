"""Latent reasoning states (Eq. 8), and how much a piece of reasoning resembles those before it."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sophia_eval.errors import SophiaError

Array = NDArray[Any]

_SHORTEST_PIECE = 4  # tokens: a lone "Wait." says nothing about what is being repeated


def unit(vectors: Array) -> Array:
    """Scale along the last axis to length one. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


@dataclass(frozen=True)
class Scale:
    """Per-dimension z-scoring."""

    mean: Array
    std: Array

    @classmethod
    def fit(cls, rows: Array) -> "Scale":
        std = rows.std(0, dtype=np.float64)
        return cls(rows.mean(0, dtype=np.float64).astype(np.float32), np.where(std > 0, std, 1).astype(np.float32))

    def __call__(self, rows: Array) -> Array:
        return (rows - self.mean) / self.std


@dataclass(frozen=True)
class States:
    scale: Scale
    centroids: Array  # [state, width] in z-scored coordinates, numbered by mean step position
    raw_ids: tuple[int, ...] = ()  # K-means' own number for each

    @classmethod
    def fit(cls, features: list[Array], count: int, seed: int) -> "States":
        """K-means over the step features of every trace."""
        from sklearn.cluster import KMeans  # a second to import, and decoding does not need it
        from threadpoolctl import threadpool_limits

        rows = np.concatenate(features)
        if len(np.unique(rows, axis=0)) < count:
            raise SophiaError(
                f"{len(rows)} steps are too few for {count} states: collect more traces, or lower --states"
            )
        scale = Scale.fit(rows)
        with threadpool_limits(1):  # threads add in any order, and a bank must come out the same each time
            clusters = KMeans(count, n_init=10, random_state=seed).fit(scale(rows))
        position = np.concatenate([np.arange(len(trace)) for trace in features])
        order = np.argsort([position[clusters.labels_ == state].mean() for state in range(count)], kind="stable")
        return cls(scale, clusters.cluster_centers_[order].astype(np.float32), tuple(order.tolist()))

    def assign(self, features: Array) -> list[int]:
        distances = np.square(self.scale(features)[:, None] - self.centroids).sum(-1)
        return distances.argmin(-1).tolist()

    def assign_one(self, feature: Array) -> int:
        return self.assign(feature[None])[0]


class Novelty:
    """Each piece's highest cosine with an earlier piece of its trace, after z-scoring."""

    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._earlier = np.empty((0, len(scale.mean)), np.float32)

    def fork(self) -> "Novelty":
        return copy.copy(self)

    def add(self, mean: Array, tokens: int) -> float:
        if tokens < _SHORTEST_PIECE:
            return -1.0
        direction = unit(self._scale(mean))
        similarity = float(np.einsum("pw,w->p", self._earlier, direction).max(initial=-1.0))
        self._earlier = np.vstack([self._earlier, direction])
        return similarity
