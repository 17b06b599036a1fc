"""Reading and patching the residual stream at the output of a block. Both engines use these hooks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sophia_eval.steering.policy import Patch

_SLOTS = 2049  # distinct patches in one pass, and none


def push(residual: Tensor, offset: Tensor, relative: Tensor) -> Tensor:
    """Eq. 9: each token's residual gains its own norm times `offset`, which is alpha * v / |v|.

    Where `relative` [token, 1] is false, it is the offset as it stands.
    """
    return torch.where(relative, residual.norm(dim=-1, keepdim=True), 1.0) * offset


class Tap(nn.Module):
    """One block's static buffers. It never branches on data, so it can be compiled, and captured in a CUDA graph."""

    seen: Tensor | None  # [token, width]: the stream before this layer's own patch
    offsets: Tensor | None  # [slot, width]: a patch in each slot, and zeros in the first
    relative: Tensor  # [slot, 1]
    slots: Tensor  # [token]: which patch each takes

    def __init__(self, **buffers: Tensor | None) -> None:
        super().__init__()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @staticmethod
    def stream(output: Any) -> Tensor:
        """[token, width]. A block gives the stream, or under vLLM two parts whose sum it is."""
        hidden, *rest = output if isinstance(output, tuple) else (output,)
        is_part = bool(rest) and isinstance(rest[0], Tensor) and rest[0].shape == hidden.shape
        return (hidden.float() + rest[0].float() if is_part else hidden.float()).reshape(-1, hidden.shape[-1])

    def forward(self, output: Any, steers: bool = True) -> Any:
        stream = self.stream(output)
        if self.seen is not None:
            self.seen[: stream.shape[0]].copy_(stream)
        if self.offsets is None or not steers:
            return output
        hidden, slots = output[0] if isinstance(output, tuple) else output, self.slots[: stream.shape[0]]
        offset, relative = (each.index_select(0, slots).to(hidden.device) for each in (self.offsets, self.relative))
        steered = (hidden + push(stream, offset, relative).view(hidden.shape)).to(hidden.dtype)
        return (steered, *output[1:]) if isinstance(output, tuple) else steered


class Taps:
    """The taps of one model, for passes of up to `tokens` tokens. Each patch moves to the device once."""

    def __init__(
        self, patched: Sequence[int], read: Sequence[int], tokens: int, width: int, dtype: torch.dtype, device: Any
    ) -> None:
        self.patched, self.read, self.tokens = tuple(patched), tuple(read), tokens
        self._active = self._adds = False
        self._offsets = torch.empty(len(patched), _SLOTS, width, dtype=torch.float32, device=device)
        self._offsets[:, 0] = 0
        self._relative = torch.zeros(_SLOTS, 1, dtype=torch.bool, device=device)
        self._slots = torch.zeros(tokens, dtype=torch.long, device=device)
        self._slot_of: dict[Patch | None, int] = {None: 0}
        self._staged: list[int] = []
        self.by_layer = {
            layer: Tap(
                # A tensor of its own, since a compiler treats a write to one view of a tensor as a write to all of it.
                seen=torch.empty(tokens, width, dtype=dtype, device=device) if layer in read else None,
                offsets=self._offsets[self.patched.index(layer)] if layer in patched else None,
                relative=self._relative,
                slots=self._slots,
            )
            for layer in {*patched, *read}
        }

    def stage(self, patches: Sequence[Patch | None]) -> None:
        """Set the patch of each token of the next pass. Those past the end of the list get none."""
        distinct = dict.fromkeys(patches)
        if len(self._slot_of.keys() | distinct) > _SLOTS:
            self._slot_of = {None: 0}
        for patch in distinct:
            if patch and patch not in self._slot_of:
                self._upload(patch)
        slots = list(map(self._slot_of.__getitem__, patches)) if any(distinct) else []
        if slots != self._staged:
            padded = slots + [0] * (len(self._staged) - len(slots))
            self._slots[: len(padded)], self._staged = torch.tensor(padded), slots

    def residuals(self, tokens: int, places: Sequence[int] | None = None) -> Tensor:
        """A copy of the last pass's, as [token, layer, width]. `places` chooses among the layers that are read."""
        layers = self.read if places is None else [self.read[place] for place in places]
        return torch.stack([self.by_layer[layer].get_buffer("seen")[:tokens] for layer in layers], dim=1)

    @contextmanager
    def hooked(self, blocks: nn.ModuleList) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, tap in self.by_layer.items():
                hooks.enter_context(blocks[layer].register_forward_hook(partial(self._visit, tap)))
            yield

    @contextmanager
    def active(self, static: bool = False) -> Iterator[None]:
        """For one pass, since the same network may also serve as the embedder. A `static` one always adds a patch."""
        self._active, self._adds = True, static or bool(self._staged)
        try:
            yield
        finally:
            self._active = False

    def _visit(self, tap: Tap, block: nn.Module, inputs: Any, output: Any) -> Any:
        return tap(output, self._adds) if self._active and (self._adds or tap.seen is not None) else None

    def _upload(self, patch: Patch) -> None:
        slot = self._slot_of[patch] = len(self._slot_of)
        offsets = torch.zeros(self._offsets[:, slot].shape, dtype=torch.float32)
        offsets[[self.patched.index(layer) for layer in patch.layers]] = torch.from_numpy(patch.offsets)
        self._offsets[:, slot], self._relative[slot] = offsets, patch.relative
