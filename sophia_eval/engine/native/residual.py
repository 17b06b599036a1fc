"""Reading and patching the residual stream, at one place: the output of a decoder block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sophia_eval.engine.model import Model
from sophia_eval.steering.controller import Patch


def steer(hidden: Tensor, offset: Tensor) -> Tensor:
    """Eq. 9: add to each token's residual its own norm times `offset`, which is alpha * v / |v|."""
    return hidden + hidden.norm(dim=-1, keepdim=True) * offset


class Residuals:
    """Applies Eq. 9 to each token of a pass with that token's own patch, and keeps the layers asked for."""

    def __init__(self, model: Model, patched: Sequence[int] = (), read: Sequence[int] = ()) -> None:
        self._model = model
        self._patched = {layer: index for index, layer in enumerate(patched)}
        self._read = tuple(read)
        self._on_device: WeakKeyDictionary[Patch, Tensor] = WeakKeyDictionary()
        self._offsets: Tensor | None = None  # [layer, distinct patch, width]
        self._choice = torch.empty(0)  # [token]: which of those
        self._seen: dict[int, Tensor] = {}
        self._active = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in {*self._patched, *self._read}:
                hooks.enter_context(self._model.blocks[layer].register_forward_hook(partial(self._visit, layer)))
            yield

    def begin(self, patches: Sequence[Patch | None]) -> None:
        """Set the patch of each token of the next pass. Nothing moves between host and device after this."""
        distinct = {patch: index for index, patch in enumerate(dict.fromkeys(filter(None, patches)), 1)}
        self._active, self._offsets = True, None
        if distinct:
            offsets = [self._offset(patch) for patch in distinct]
            self._offsets = torch.stack([torch.zeros_like(offsets[0]), *offsets], dim=1)
            choice = [distinct[patch] if patch else 0 for patch in patches]
            self._choice = torch.tensor(choice, device=self._model.device)

    def end(self) -> Tensor | None:
        """The pass's residuals before any patch of their own layer, as [token, layer read, width]."""
        self._active = False
        layers = [self._seen[layer].to(self._model.device) for layer in self._read]
        self._seen.clear()
        return torch.stack(layers, dim=1) if layers else None

    def _offset(self, patch: Patch) -> Tensor:
        if patch not in self._on_device:
            offset = torch.zeros(len(self._patched), patch.offsets.shape[1])
            offset[[self._patched[layer] for layer in patch.layers]] = torch.from_numpy(patch.offsets)
            self._on_device[patch] = offset.to(self._model.device)
        return self._on_device[patch]

    def _visit(self, layer: int, block: torch.nn.Module, inputs: Any, output: Any) -> Any:
        if not self._active:  # the same network, serving as the embedder
            return None
        hidden = output if isinstance(output, Tensor) else output[0]  # [1, token, width]
        if layer in self._read:
            self._seen[layer] = hidden[0]
        if self._offsets is None or layer not in self._patched:
            return None
        offset = self._offsets[self._patched[layer]].index_select(0, self._choice).to(hidden.device)
        steered = steer(hidden.float(), offset).to(hidden.dtype)
        return steered if isinstance(output, Tensor) else (steered, *output[1:])
