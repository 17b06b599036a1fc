"""An arm made ready to run: its method, with every setting filled in, and the patches that it applies."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sophia_eval.bank.presets import layers_text
from sophia_eval.bank.recipes import BaseRecipe, Unsupported
from sophia_eval.bank.store import Bank
from sophia_eval.bank.user_code import code_version, fitted_by_this_code
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.hashing import stable_seed
from sophia_eval.method import Method, Signal
from sophia_eval.reasoning.states import Array, unit
from sophia_eval.steering.arms import CONTROLS, METHODS, Arm, Sampling
from sophia_eval.steering.baselines.cut import Cut
from sophia_eval.store.arms import StoredArm


@dataclass(frozen=True, eq=False)
class Patch:
    """Eq. 9's alpha * v / |v|, as [layer, width]. The engine scales it by each token's own norm."""

    layers: tuple[int, ...]
    offsets: Array
    relative: bool = True  # if not, the offsets are added as they are


class Policy:
    """It holds nothing of any one response, so that rows with the same direction have the same patch.

    Args:
        arm: What to run.
        bank: For a recipe.
        architecture: The model's type in transformers, on which a method's defaults may depend.
    """

    def __init__(self, arm: Arm, bank: Bank | None = None, architecture: str = "") -> None:
        kind, self.arm = arm.kind, arm
        settings = {**kind.defaults_for(architecture), **arm.settings}
        self.recipe: BaseRecipe | None = None
        self.layers: tuple[int, ...] = ()  # those that it patches
        self._patches: dict[int | None, Patch] = {}
        if not issubclass(kind, BaseRecipe):
            self.method: Method = kind(**settings)
            if {Signal.FEATURE, Signal.PROBE} & set(kind.signals):
                raise SophiaError(f"{arm.method} reads hidden states, which a bank must locate: subclass BaseRecipe")
            return
        require_choice("condition", arm.control, CONTROLS)
        if bank is None:
            raise SophiaError(f"the recipe {arm.method} needs a bank: build one with `sophia-eval build`")
        self.recipe = recipe = kind(bank, **settings)
        self.method = Cut(recipe) if arm.control == "cut" else recipe
        if (source := recipe.fitted.source) and not fitted_by_this_code(source, recipe.fitted_by()):
            raise SophiaError(f"the code of recipe {recipe.name} has changed since it fitted this bank: build it again")
        if arm.patches:
            self._choose_push(recipe)

    def _choose_push(self, recipe: BaseRecipe) -> None:
        bank, given = recipe.bank, recipe.settings
        self.layers = given.layers or tuple(recipe.layers)
        self._seed = bank.seed if given.seed is None else given.seed
        if (alpha := recipe.fitted.alpha if given.alpha is None else given.alpha) is None:
            raise Unsupported(
                f"calibration found no safe alpha for recipe {recipe.name} in this bank: "
                "give one with alpha= or --alpha, or build it from more traces"
            )
        self._alpha: float = alpha
        if not set(self.layers) <= set(bank.layers):
            raise SophiaError(
                f"layers out of range: the bank has vectors for {bank.layers[0]}-{bank.layers[-1]}; "
                "choose among those, or build it again with --layers"
            )
        if self.arm.control == "global" and recipe.global_direction() is None:
            raise Unsupported(f"recipe {recipe.name} has no one vector for all states: choose another condition")

    @property
    def acts(self) -> bool:
        """Under `greedy`, a recipe's gate is only recorded."""
        return not (self.recipe and self.arm.control == "greedy")

    @cached_property
    def stored(self) -> StoredArm:
        """All that decides what it does, and nothing that it ignores."""
        arm, recipe = self.arm, self.recipe
        kind, own = arm.kind, recipe or self.method
        settings: dict[str, Any] = own.settings.model_dump(
            mode="json", exclude={"alpha", "layers", "seed"} if recipe else None
        )
        if self.layers:
            settings |= {"alpha": self._alpha, "layers": layers_text(self.layers)}
            settings |= {"seed": self._seed} if arm.control == "random" else {}
        has_own_name = "name" in vars(kind) and METHODS.get(kind.name, kind) is kind
        main = kind.main_setting
        stored = StoredArm(
            method=arm.method,
            title=kind.name if has_own_name else arm.method,
            version=code_version(kind),
            settings=settings,
            main=main if main and settings[main] != kind.Settings.model_fields[main].default else "",
            about=vars(kind).get("about", ""),
            paper=vars(kind).get("paper", ""),
        )
        if recipe is None:
            return stored
        return replace(
            stored,
            control=arm.control,
            fitted=recipe.bank.part_hash(recipe.fitted_by().name),
            bank=recipe.bank.hash,
            states=len(recipe.states),
            goal=recipe.goal,
            cautions=tuple(recipe.cautions()),
        )

    def sampling(self, given: Sampling, recommended: Sampling) -> Sampling:
        """The run's own, with the method's changes."""
        advice = {
            name: value for name, value in asdict(recommended).items() if name not in ("seed", "repetition_penalty")
        }
        changed = replace(given, **self.method.sampling(advice))
        return changed if changed.temperature else Sampling(repetition_penalty=changed.repetition_penalty)

    def patch(self, state: int | None, sample: str, step: int) -> Patch:
        assert self.recipe
        recipe, control = self.recipe, self.arm.control
        if state in self._patches:
            return self._patches[state]
        bank, direction = (
            recipe.bank,
            np.asarray(recipe.global_direction() if control == "global" else recipe.direction(state)),
        )
        if direction.shape[:-1] != (len(bank.layers),):
            raise SophiaError(f"recipe {recipe.name} gave a vector that is not [layer, width]: mend its `direction`")
        if not np.isfinite(direction).all():
            raise SophiaError(f"recipe {recipe.name} gave a non-finite vector: mend its `direction`")
        direction = direction[[bank.layers.index(layer) for layer in self.layers]]
        if control == "random":
            # One direction for all layers: independent draws would partly cancel, and make a weaker control.
            rng = np.random.default_rng(stable_seed(self._seed, state, bank.dataset, sample, step))
            drawn = np.tile(rng.standard_normal(direction.shape[1]), (len(self.layers), 1))
            direction = drawn if recipe.relative else np.linalg.norm(direction, axis=1, keepdims=True) * unit(drawn)
        alpha = -self._alpha if control == "negative" else self._alpha
        offsets = alpha * (unit(direction) if recipe.relative else direction)
        patch = Patch(self.layers, offsets.astype(np.float32), recipe.relative)
        return patch if control == "random" else self._patches.setdefault(state, patch)
