"""Attention on a CPU in float32, which reads the pages of the KV cache where they lie."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sophia_eval.engine.native.cpu import fused
from sophia_eval.engine.native.cpu.lanes import as_array
from sophia_eval.engine.native.pages import LayerShape, Places


class InPlace:
    """For the first so many tokens of a pass, one by one."""

    def __init__(self, places: Places, tokens: int, layer: LayerShape) -> None:
        oldest = np.maximum(places.positions + 1 - (layer.window or 2**62), 0)
        self.pages = torch.from_numpy(places.pages)
        self.places = torch.from_numpy(np.stack([places.tables, oldest, places.positions], 1)[:tokens])
        self.size = layer.value_size
        fused.use_torch_threads()

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return torch.ops.sophia.attend(query, keys, values, self.pages, self.places, scale, self.size)


# As an operator of torch's, the loop can stand inside a compiled graph.
torch.library.define(
    "sophia::attend",
    "(Tensor query, Tensor keys, Tensor values, Tensor pages, Tensor places, float scale, SymInt size) -> Tensor",
)


@torch.library.register_fake("sophia::attend")
def _room_for_output(query: Tensor, *others: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], others[-1])


def _attend_in_place(
    query: Tensor, keys: Tensor, values: Tensor, pages: Tensor, places: Tensor, scale: float, size: int
) -> Tensor:
    out = _room_for_output(query, size)
    fused.attend(*map(as_array, (query.contiguous(), keys, values)), pages.numpy(), places.numpy(), scale, out.numpy())
    return out


torch.library.impl("sophia::attend", "cpu", _attend_in_place)
