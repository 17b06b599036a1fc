"""From the flags of `run` to its arms and its bank."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from typing import Any

from sophia_eval.bank.shelf import Shelf
from sophia_eval.bank.store import Bank
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.problems.benchmark import Benchmark
from sophia_eval.steering.arms import CONDITIONS, Arm

_USUAL_BASELINES = ("penalty", "sampling", "nowait", "cut")
_SHORTHANDS = ("layers", "alpha", "seed", "target", "min_dwell")  # settings that have a flag of their own


def chosen_arms(arguments: Namespace, benchmark: Benchmark) -> tuple[list[Arm], Bank | None]:
    named = [] if arguments.baselines is None else arguments.baselines or _USUAL_BASELINES
    controls = [name for name in CONDITIONS if name in ("greedy", *arguments.conditions)] + ["cut"] * ("cut" in named)
    recipes = list(map(Arm.parse, arguments.recipe or ["gguf" if str(arguments.bank).endswith(".gguf") else "paper"]))
    baselines = [Arm.parse(name) for name in named if name not in ("cut", *CONDITIONS)]
    if strays := [*(name for name in named if name in CONDITIONS), *(arm.method for arm in baselines if arm.is_recipe)]:
        raise SophiaError(f"{strays[0]} is no baseline: name it to --conditions or --recipe")
    if strays := [arm.method for arm in recipes if not arm.is_recipe]:
        raise SophiaError(f"{strays[0]} is no recipe: name it to --baselines")
    shelf = Shelf(arguments.bank, arguments.model)
    watched = arguments.bank or arguments.recipe or (not baselines and shelf.own(benchmark))
    if controls == ["greedy"] and not watched:
        recipes, baselines, bank = [], [Arm(), *baselines], None
    else:
        bank = shelf.find(benchmark, arguments.transfer)
    values = _values(arguments, [*recipes, *baselines])
    steered = (each.under(control) for arm in recipes for each in _swept(arm, values) for control in controls)
    return [*steered, *(each for arm in baselines for each in _swept(arm, values))], bank


def _values(arguments: Namespace, arms: list[Arm]) -> dict[str, list[Any]]:
    """For each setting that was given, all of its values."""
    given = {name: getattr(arguments, name) for name in _SHORTHANDS if getattr(arguments, name) is not None}
    values = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
    declared = {name for arm in arms for name in arm.kind.Settings.model_fields}
    if "target" in values and "target" not in declared:
        raise SophiaError("only the recipe goto takes a target state: leave out --target, or choose that one")
    for pair in arguments.set:
        name, equals, value = pair.partition("=")
        if not equals:
            raise SophiaError(f"cannot read --set {pair}: write NAME=VALUE")
        require_choice("setting", name, declared or ["none"])
        values.setdefault(name, []).append(value)
    return values


def _swept(arm: Arm, values: dict[str, list[Any]]) -> Iterator[Arm]:
    """With every combination of the values that apply to it."""
    own = {name: some for name, some in values.items() if arm.given(**{name: some[0]}) != arm}
    return (arm.given(**dict(zip(own, chosen, strict=True))) for chosen in product(*own.values()))
