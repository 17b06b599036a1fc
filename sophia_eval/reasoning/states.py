"""Latent reasoning states: clusters of step features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sophia_eval.errors import SophiaError

Array = NDArray[Any]


def unit(vectors: Array) -> Array:
    """Scale along the last axis to length one. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def nearest_state(features: Array, centroids: Array) -> Array:
    """Eq. 8: for each z-scored feature [step, width], the number of the nearest centroid."""
    return np.square(features[:, None] - centroids).sum(-1).argmin(-1)


@dataclass(frozen=True)
class Scale:
    """Per-dimension z-scoring."""

    mean: Array
    std: Array

    def __post_init__(self) -> None:
        if self.mean.ndim != 1 or self.mean.shape != self.std.shape or not (self.std > 0).all():
            raise ValueError("a scale needs a mean and a positive spread for each dimension")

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

    def __post_init__(self) -> None:
        if self.centroids.shape[1:] != self.scale.mean.shape:
            raise ValueError("its states do not match their scale")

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
        return nearest_state(self.scale(features), self.centroids).tolist()
