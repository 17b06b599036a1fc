"""`penalty`: the oldest remedy for a loop."""

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat

from sophia_eval.method import Method


class Penalty(Method):
    name = "penalty"
    about = "A repetition penalty lowers the logits of every token that has already been used."
    paper = "Keskar et al., 2019, CTRL, arXiv:1909.05858"
    main_setting = "strength"

    class Settings(Method.Settings):
        strength: PositiveFloat = 1.1

    def sampling(self, recommended: Mapping[str, float]) -> Mapping[str, Any]:
        return {"repetition_penalty": self.settings.strength}
