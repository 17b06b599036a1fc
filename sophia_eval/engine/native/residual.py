"""Reading and patching the residual stream, at one place: the output of a decoder block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sophia_eval.engine.model import Model
from sophia_eval.engine.patching import Stage, Staged, push
from sophia_eval.steering.policy import Patch


class Residuals:
    """Applies Eq. 9 to each token of a pass with that token's own patch, and keeps the layers asked for."""

    def __init__(self, model: Model, patched: Sequence[int] = (), read: Sequence[int] = ()) -> None:
        self._model = model
        self._stage = Stage(patched, model.device)
        self._read = tuple(read)
        self._staged: Staged | None = None
        self._seen: dict[int, Tensor] = {}
        self._active = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in {*self._stage.places, *self._read}:
                hooks.enter_context(self._model.blocks[layer].register_forward_hook(partial(self._visit, layer)))
            yield

    def begin(self, patches: Sequence[Patch | None]) -> None:
        """Set the patch of each token of the next pass. Nothing moves between host and device after this."""
        self._active, self._staged = True, self._stage(patches)

    def end(self) -> Tensor | None:
        """The pass's residuals before any patch of their own layer, as [token, layer read, width]."""
        self._active = False
        layers = [self._seen[layer].to(self._model.device) for layer in self._read]
        self._seen.clear()
        return torch.stack(layers, dim=1) if layers else None

    def _visit(self, layer: int, block: torch.nn.Module, inputs: Any, output: Any) -> Any:
        if not self._active:  # the same network, serving as the embedder
            return None
        hidden = output if isinstance(output, Tensor) else output[0]  # [1, token, width]
        if layer in self._read:
            self._seen[layer] = hidden[0]
        if (staged := self._staged) is None or layer not in self._stage.places:
            return None
        offset = staged.offsets[self._stage.places[layer]].index_select(0, staged.choice).to(hidden.device)
        steered = (hidden + push(hidden.float(), offset, staged.relative.to(hidden.device))).to(hidden.dtype)
        return steered if isinstance(output, Tensor) else (steered, *output[1:])
