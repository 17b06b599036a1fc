"""One way to answer a question, as plain data. A run is a list of these."""

import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sophia_eval.bank.recipes import RECIPES, BaseRecipe, find_recipe
from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.method import Method
from sophia_eval.steering.baselines import BASELINES

SEED = 42  # where neither the user nor a bank gives one
CONDITIONS = ("greedy", "random", "negative", "sophia")  # the paper's four, which share a recipe's gate
PATCHED = ("random", "negative", "global", "sophia")
CONTROLS = ("greedy", *PATCHED, "cut")
METHODS = RECIPES | BASELINES


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy. The settings mean what they do in transformers' `generate`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        sound = 0 <= self.temperature < math.inf and 0 < self.repetition_penalty < math.inf
        if not (sound and self.top_k >= 0 and 0 < self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise SophiaError(
                "sampling settings out of range: temperature and top_k are 0 or more, "
                "top_p and min_p at most 1, and repetition_penalty above 0"
            )


@dataclass(frozen=True)
class Arm:
    """One row of a table: a method with its settings. The arms of a request share all work until their texts differ.

    Args:
        method: A recipe or a baseline, by its name or as `module:Class`.
        control: For a recipe, what happens when its gate fires: `sophia` steers, `random`, `negative` and `global`
            steer along another direction, `cut` asks for the answer, and `greedy` only records it.
        settings: Values for the settings that the method declares. A recipe's `alpha` is one of them.

    Example:
        >>> Arm.parse("budget:256"), Arm.parse("paper@min_dwell=3").settings
        (Arm(method='budget', control='sophia', settings={'cap': '256'}), {'min_dwell': '3'})
    """

    method: str = "greedy"
    control: str = "sophia"
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def parse(cls, text: str) -> "Arm":
        """From `METHOD`, `METHOD:MAIN_SETTING` or `METHOD@NAME=VALUE@NAME=VALUE`."""
        method, *pairs = str(text).split("@")
        if not all("=" in pair for pair in pairs):
            raise SophiaError(f"cannot read {text}: write each setting as @NAME=VALUE")
        settings = dict(pair.split("=", 1) for pair in pairs)
        name, colon, value = method.rpartition(":")
        if colon and (":" in name or name in METHODS or name in CONTROLS):
            if name in CONTROLS or not (main := find_method(name).main_setting):
                raise SophiaError(f"cannot read {text}: {name} takes no setting after a colon")
            method, settings = name, {main: value} | settings
        find_method(method)
        return cls(method, settings=settings)

    @property
    def kind(self) -> type[Method]:
        return find_method(self.method)

    @property
    def is_recipe(self) -> bool:
        return issubclass(self.kind, BaseRecipe)

    @property
    def patches(self) -> bool:
        return self.is_recipe and self.control in PATCHED

    def under(self, control: str) -> "Arm":
        return replace(self, control=control)

    def given(self, **settings: Any) -> "Arm":
        """With those of these settings that its method declares, and that it does not have yet."""
        declared = self.kind.Settings.model_fields
        known = {name: value for name, value in settings.items() if name in declared and value is not None}
        return replace(self, settings=known | dict(self.settings))


def find_method(name: str) -> type[Method]:
    """A built-in recipe or baseline by name, or the user's own as `module:Class`."""
    if ":" not in name:
        require_choice("method", name, METHODS)
        return METHODS[name]
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SophiaError(f"cannot import {name} ({first_line(error)}): put it on PYTHONPATH") from error
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise SophiaError(f"{name} is not a method: subclass sophia_eval.method.Method")
    return find_recipe(name) if issubclass(kind, BaseRecipe) else kind
