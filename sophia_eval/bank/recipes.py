"""Recipes: when to steer (a gate) and along what (a direction)."""

import pkgutil
from dataclasses import dataclass, field
from typing import ClassVar

from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.records import Step
from sophia_eval.states import Array


class Unsupported(SophiaError):
    """The bank has no vector for a recipe."""


@dataclass
class History:
    """What a gate may look at. It is asked when a step closes, and again each time a step runs a cap's length."""

    states: list[int] = field(default_factory=list)  # of the closed steps, if the recipe `reads_states`
    similarity: list[float] = field(default_factory=list)  # otherwise, of each piece to the nearest earlier one
    overran: bool = False  # the last piece ended at the cap, not at a marker


class Recipe:
    """The paper's method: after two steps in one state, push the next along that state's exit vector."""

    name: ClassVar[str] = "paper"
    reads_states: ClassVar[bool] = True  # False: no embedder is loaded, and `History.similarity` is filled

    def __init__(self, bank: Bank, target: int | None = None, min_dwell: int = 2) -> None:
        if type(min_dwell) is not int or min_dwell < 1:
            raise SophiaError(f"min_dwell is {min_dwell!r}: give a whole number of steps, 1 or more")
        if (target is None) == isinstance(self, Goto):
            raise SophiaError("recipe goto needs a target state, and no other recipe takes one: give both or neither")
        self.bank = bank
        self.target = target
        self.min_dwell = min_dwell
        states = range(len(bank.states.centroids)) if self.reads_states else [None]
        if all(self.direction(state) is None for state in states):
            aim = "" if target is None else f" with target {target}"
            raise Unsupported(
                f"the bank supports no vector for recipe {self.name}{aim}: choose another, or build from more traces"
            )

    @property
    def alpha(self) -> float:
        return self.bank.alpha

    def fires(self, history: History, open: bool) -> bool:
        """Whether to steer what comes next. `open` is the last answer."""
        recent = history.states[-self.min_dwell :]
        return not history.overran and len(recent) == self.min_dwell and len(set(recent)) == 1

    def direction(self, state: int | None) -> Array | None:
        """[layer, width] over the bank's layers, at any scale. None leaves this state alone."""
        return self.bank.vectors.get(f"exit.{state}")

    @property
    def prefixes(self) -> tuple[Prefix, ...]:
        return self.bank.prefixes if self.reads_states else self.bank.finish_prefixes

    def hit(self, state: int | None, step: Step) -> bool:
        """Whether a step that closed after a prefix in `state` is what the steering was for."""
        return step.state != state if self.reads_states else not step.repeat


class Global(Recipe):
    """The paper's gate with one vector for all states: the state-agnostic ablation."""

    name = "global"

    def direction(self, state: int | None) -> Array | None:
        return self.bank.vectors.get("global")


class Goto(Recipe):
    """The paper's gate, pushing from the current state towards a chosen one."""

    name = "goto"

    def direction(self, state: int | None) -> Array | None:
        return self.bank.vectors.get(f"goto.{state}.{self.target}")

    def hit(self, state: int | None, step: Step) -> bool:
        return step.state == self.target


class Finish(Recipe):
    """Once a piece adds nothing new, push from repeating towards concluding, for as long as steps keep closing."""

    name = "finish"
    reads_states = False

    @property
    def alpha(self) -> float:
        return self.bank.finish_alpha

    def fires(self, history: History, open: bool) -> bool:
        return history.similarity[-1] >= self.bank.threshold or (open and not history.overran)

    def direction(self, state: int | None) -> Array | None:
        return self.bank.vectors.get("finish")


RECIPES = {recipe.name: recipe for recipe in (Recipe, Global, Goto, Finish)}


def find_recipe(name: str) -> type[Recipe]:
    """A built-in recipe by name, or the user's own as `module:Class`."""
    if ":" not in str(name):
        require_choice("recipe", name, RECIPES)
        return RECIPES[name]
    try:
        recipe = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SophiaError(f"cannot import recipe {name} ({first_line(error)}): put it on PYTHONPATH") from error
    if not (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        raise SophiaError(f"{name} is not a recipe: subclass sophia_eval.bank.recipes.Recipe")
    return recipe
