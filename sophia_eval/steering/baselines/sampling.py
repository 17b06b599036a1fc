"""`sampling`: the model as its makers advise."""

from collections.abc import Mapping
from typing import Any

from sophia_eval.method import Method


class Sampled(Method):
    name = "sampling"
    about = "Sampling at the temperature and cut-offs that the model's makers recommend."
    version = 2

    class Settings(Method.Settings):
        seed: int | None = None  # by default, the run's

    def sampling(self, recommended: Mapping[str, float]) -> Mapping[str, Any]:
        return recommended if self.settings.seed is None else {**recommended, "seed": self.settings.seed}
