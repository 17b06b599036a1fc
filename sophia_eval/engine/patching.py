"""Eq. 9, and the patches of a pass's tokens as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sophia_eval.steering.policy import Patch


def push(residual: Tensor, offset: Tensor, relative: Tensor) -> Tensor:
    """Eq. 9: each token's residual gains its own norm times `offset`, which is alpha * v / |v|.

    Where `relative` [token, 1] is false, it is the offset as it stands.
    """
    return torch.where(relative, residual.norm(dim=-1, keepdim=True), 1.0) * offset


@dataclass(frozen=True)
class Staged:
    offsets: Tensor  # [layer, distinct patch, width]; the first is zero
    choice: Tensor  # [token]: which of those
    relative: Tensor  # [token, 1]


class Stage:
    """Moves each patch to the device once. `places` gives each patched layer's place among the offsets."""

    def __init__(self, layers: Sequence[int], device: torch.device) -> None:
        self.places = {layer: place for place, layer in enumerate(layers)}
        self._device = device
        self._on_device: WeakKeyDictionary[Patch, Tensor] = WeakKeyDictionary()

    def __call__(self, patches: Sequence[Patch | None]) -> Staged | None:
        """For each token's patch. None if there is none."""
        distinct = {patch: index for index, patch in enumerate(dict.fromkeys(filter(None, patches)), 1)}
        if not distinct:
            return None
        offsets = [self._offset(patch) for patch in distinct]
        return Staged(
            torch.stack([torch.zeros_like(offsets[0]), *offsets], dim=1),
            torch.tensor([distinct[patch] if patch else 0 for patch in patches], device=self._device),
            torch.tensor([[not patch or patch.relative] for patch in patches], device=self._device),
        )

    def _offset(self, patch: Patch) -> Tensor:
        if patch not in self._on_device:
            offset = torch.zeros(len(self.places), patch.offsets.shape[1], dtype=torch.float32)
            offset[[self.places[layer] for layer in patch.layers]] = torch.from_numpy(patch.offsets)
            self._on_device[patch] = offset.to(self._device)
        return self._on_device[patch]
