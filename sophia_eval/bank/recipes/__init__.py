"""Recipes, a file for each method, and the names that a user's own recipe needs."""

import inspect
import pkgutil

from sophia_eval.bank.recipes.advance import Advance
from sophia_eval.bank.recipes.base import BaseRecipe, Unsupported
from sophia_eval.bank.recipes.conclude import Conclude
from sophia_eval.bank.recipes.finish import Finish
from sophia_eval.bank.recipes.gguf import ControlVector
from sophia_eval.bank.recipes.paper import Global, Goto, Recipe
from sophia_eval.bank.recipes.seal import Seal
from sophia_eval.bank.recipes.settle import Settle
from sophia_eval.bank.store import Fitted
from sophia_eval.errors import SophiaError, first_line, require_choice
from sophia_eval.method import Action, History, Reading, Signal

__all__ = ["Action", "BaseRecipe", "Fitted", "History", "Reading", "Recipe", "Signal", "Unsupported"]

RECIPES: dict[str, type[BaseRecipe]] = {
    recipe.name: recipe for recipe in (Recipe, Global, Goto, Advance, Settle, Finish, Conclude, Seal, ControlVector)
}
BUILT_BY_DEFAULT = (Recipe.name, Advance.name, Finish.name, Conclude.name)


def find_recipe(name: str) -> type[BaseRecipe]:
    """A built-in recipe by name, or the user's own as `module:Class`."""
    if ":" not in str(name):
        require_choice("recipe", name, RECIPES)
        return RECIPES[name]
    try:
        recipe = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SophiaError(f"cannot import recipe {name} ({first_line(error)}): put it on PYTHONPATH") from error
    if not (isinstance(recipe, type) and issubclass(recipe, BaseRecipe) and recipe.name):
        raise SophiaError(f"{name} is not a recipe: subclass sophia_eval.bank.recipes.Recipe, and give it a name")
    if inspect.isabstract(recipe):
        raise SophiaError(f"the recipe {name} is not whole: define {' and '.join(sorted(recipe.__abstractmethods__))}")
    return recipe
