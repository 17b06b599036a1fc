"""Deciding, piece by piece, whether a row is steered and along what. No tensor and no model is needed here."""

import math
from dataclasses import dataclass

import numpy as np

from sophia_eval.bank.recipes import History, Recipe
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.records import CONDITIONS
from sophia_eval.states import Array, unit
from sophia_eval.storage import stable_seed


@dataclass(frozen=True, eq=False)
class Patch:
    """Eq. 9's alpha * v / |v|, as [layer, width]. The engine scales it by each token's own norm."""

    layers: tuple[int, ...]
    offsets: Array


class Policy:
    """A recipe under one of the four conditions. All four share the recipe's gate."""

    def __init__(
        self,
        recipe: Recipe,
        condition: str = "sophia",
        alpha: float | None = None,
        layers: tuple[int, ...] | None = None,
        seed: int | None = None,
    ) -> None:
        require_choice("condition", condition, CONDITIONS)
        bank = recipe.bank
        self.recipe = recipe
        self.condition = condition
        self.alpha = recipe.alpha if alpha is None else alpha
        self.layers = layers or bank.layers
        self.seed = bank.seed if seed is None else seed
        if isinstance(self.alpha, bool) or not isinstance(self.alpha, int | float) or not math.isfinite(self.alpha):
            raise SophiaError(f"alpha is {self.alpha!r}: give a finite number, such as 0.025")
        if not set(self.layers) <= set(bank.layers):
            raise SophiaError(
                f"layers out of range: the bank has vectors for {bank.layers[0]}-{bank.layers[-1]}; "
                "choose among those, or build it again with --layers"
            )
        self._patches: dict[int | None, Patch] = {}

    def patch(self, state: int | None, sample: str, step: int) -> Patch | None:
        bank = self.recipe.bank
        if self.condition == "greedy":
            return None
        if self.condition == "random":
            # One direction for all layers: independent draws would partly cancel, and make a weaker control.
            rng = np.random.default_rng(stable_seed(self.seed, state, bank.dataset, sample, step))
            return self._scaled(np.tile(rng.standard_normal(bank.width), (len(self.layers), 1)), self.alpha)
        if state not in self._patches:
            direction = np.asarray(self.recipe.direction(state))[[bank.layers.index(layer) for layer in self.layers]]
            self._patches[state] = self._scaled(direction, -self.alpha if self.condition == "negative" else self.alpha)
        return self._patches[state]

    def _scaled(self, direction: Array, alpha: float) -> Patch:
        if not np.isfinite(direction).all():
            raise SophiaError(f"recipe {self.recipe.name} gave a non-finite vector: mend its `direction`")
        return Patch(self.layers, (alpha * unit(direction)).astype(np.float32))


class Controller:
    """One row's gate, and its record of what the gate did."""

    def __init__(self, policy: Policy | None, sample: str) -> None:
        self.policy = policy
        self.patch: Patch | None = None
        self.open = False  # the gate fired at the last piece
        self.fired: set[int] = set()  # steps
        self.steered: set[int] = set()
        self.steered_tokens = 0
        self._sample = sample

    def consult(self, history: History, step: int) -> None:
        """A piece has ended, and what follows belongs to `step`."""
        if self.policy and self.policy.recipe.fires(history, self.open):
            self.fire(history.states[-1] if self.policy.recipe.reads_states else None, step)
        else:
            self.release()

    def fire(self, state: int | None, step: int) -> None:
        if self.policy is None or self.policy.recipe.direction(state) is None:
            self.release()
            return
        self.open, self.patch = True, self.policy.patch(state, self._sample, step)
        self.fired.add(step)

    def release(self) -> None:
        self.open, self.patch = False, None

    def count(self, step: int) -> None:
        """The next token is about to be chosen under the current patch."""
        if self.patch:
            self.steered.add(step)
            self.steered_tokens += 1
