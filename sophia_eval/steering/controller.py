"""Deciding, piece by piece, what one arm does."""

import math
from dataclasses import dataclass

import numpy as np

from sophia_eval.bank.recipes import Action, BaseRecipe, History, Unsupported, find_recipe
from sophia_eval.bank.store import Bank
from sophia_eval.bank.user_code import fitted_by_this_code
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import stable_seed
from sophia_eval.reasoning.states import Array, unit
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.conditions import CUT, NO_WAIT, PATCHED


@dataclass(frozen=True, eq=False)
class Patch:
    """Eq. 9's alpha * v / |v|, as [layer, width]. The engine scales it by each token's own norm."""

    layers: tuple[int, ...]
    offsets: Array
    relative: bool = True  # if not, the offsets are added as they are


class Policy:
    """An arm with its recipe and bank. It holds nothing of any one response."""

    def __init__(self, arm: Arm, bank: Bank) -> None:
        assert arm.recipe
        self.condition = arm.condition
        self.recipe: BaseRecipe = find_recipe(arm.recipe)(bank, arm.target, arm.min_dwell)
        self.alpha = self.recipe.fitted.alpha if arm.alpha is None else arm.alpha
        self.layers = arm.layers or self.recipe.layers
        self.seed = bank.seed if arm.seed is None else arm.seed
        self._patches: dict[int | None, Patch] = {}
        if (source := self.recipe.fitted.source) and not fitted_by_this_code(source, self.recipe.fitted_by()):
            raise SophiaError(
                f"the code of recipe {self.recipe.name} has changed since it fitted this bank: build it again"
            )
        if self.alpha is None:
            if arm.condition in PATCHED:
                raise Unsupported(
                    f"calibration found no safe alpha for recipe {self.recipe.name} in this bank: "
                    "give one with alpha= or --alpha, or build it from more traces"
                )
        elif isinstance(self.alpha, bool) or not isinstance(self.alpha, int | float) or not math.isfinite(self.alpha):
            raise SophiaError(f"alpha is {self.alpha!r}: give a finite number, such as 0.025")
        if not set(self.layers) <= set(bank.layers):
            raise SophiaError(
                f"layers out of range: the bank has vectors for {bank.layers[0]}-{bank.layers[-1]}; "
                "choose among those, or build it again with --layers"
            )

    def patch(self, state: int | None, sample: str, step: int) -> Patch:
        assert self.alpha is not None
        own = self.recipe.global_direction() if self.condition == "global" else self.recipe.direction(state)
        bank, direction = self.recipe.bank, np.asarray(own)
        if direction.shape[:-1] != (len(bank.layers),):
            raise SophiaError(
                f"recipe {self.recipe.name} gave a vector that is not [layer, width]: mend its `direction`"
            )
        direction, alpha = direction[[bank.layers.index(layer) for layer in self.layers]], self.alpha
        if self.condition == "random":
            # One direction for all layers: independent draws would partly cancel, and make a weaker control.
            rng = np.random.default_rng(stable_seed(self.seed, state, bank.dataset, sample, step))
            drawn = np.tile(rng.standard_normal(direction.shape[1]), (len(self.layers), 1))
            lengths = np.linalg.norm(direction, axis=1, keepdims=True)
            return self._scaled(drawn if self.recipe.relative else lengths * unit(drawn), alpha)
        if state not in self._patches:
            self._patches[state] = self._scaled(direction, -alpha if self.condition == "negative" else alpha)
        return self._patches[state]

    def _scaled(self, direction: Array, alpha: float) -> Patch:
        if not np.isfinite(direction).all():
            raise SophiaError(f"recipe {self.recipe.name} gave a non-finite vector: mend its `direction`")
        relative = self.recipe.relative
        return Patch(self.layers, (alpha * (unit(direction) if relative else direction)).astype(np.float32), relative)


class Controller:
    """One arm's gate in one response, and its account of what the gate did."""

    def __init__(self, arm: Arm, policy: Policy | None, sample: str) -> None:
        self.arm = arm
        self.policy = policy
        self.open = False  # the gate fired at the last piece
        self.patch: Patch | None = None
        self.pending: Action | None = None  # fired, and not yet carried out
        self.takes_back = False  # it has just fired, and its push is to choose the marker
        self._state: int | None = None
        self.fired: set[int] = set()  # steps
        self.steered: set[int] = set()
        self.steered_tokens = 0
        self._banned: tuple[str, ...] = ()
        self._only_at = ""
        self._sample = sample

    @property
    def banned(self) -> tuple[str, ...]:
        """Words that may not be written next, while the model reasons."""
        return NO_WAIT if self.arm.condition == "nowait" else self._banned

    def patch_for(self, text: str) -> Patch | None:
        """For the token that has just added this text."""
        return self.patch if self._only_at in text else None

    def consult(self, history: History, step: int) -> None:
        """A piece has ended, and what follows belongs to `step`."""
        action = self.policy.recipe.decide(history, self.open) if self.policy else None
        goes_on = self.patch is not None and history.state == self._state
        self.release()
        if action:
            self.fire(action, history.state, step)
            self.takes_back &= not goes_on  # the same push has chosen the marker already

    def fire(self, action: Action, state: int | None, step: int) -> None:
        assert self.policy
        self.open = True
        self.fired.add(step)
        self._state, self.takes_back = state, action.whole_step and action.patch
        if self.arm.condition != "greedy":
            self.pending = action = CUT if self.arm.condition == "cut" else action
            self.patch = self.policy.patch(state, self._sample, step) if action.patch else None
            self._banned, self._only_at = action.ban, action.only_at

    def release(self) -> None:
        self.open, self.patch, self.pending, self._banned, self.takes_back = False, None, None, (), False

    def count(self, step: int) -> None:
        """The next token is about to be chosen under a patch."""
        self.steered.add(step)
        self.steered_tokens += 1
