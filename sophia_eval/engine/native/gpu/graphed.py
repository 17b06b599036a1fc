"""Forward passes that read nothing but static buffers, so that each size is captured once as a CUDA graph."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sophia_eval.engine.model import Model
from sophia_eval.engine.native.gpu import cuda, kernels
from sophia_eval.engine.native.lending import lent
from sophia_eval.engine.native.paged import MOST_ROWS, MOST_TOKENS, Paged, pool_size
from sophia_eval.engine.native.pages import PAGE, LayerShape, Places, Pool, Span, pages_for
from sophia_eval.engine.patching import Taps
from sophia_eval.reasoning.states import Array

# A pass is padded to one of these. Below 32 rows, a matrix product that is not split along its sum is slow.
SIZES = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, MOST_TOKENS)
_FEWEST_KEPT = 256  # logits in a pass with prompts, so that such passes share few graphs

_running: list["Graphed"] = []  # whose pass it is


@torch.library.custom_op("sophia::paged_attention", mutates_args=())
def _paged_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """From and to [token, head, size]. The compiler cannot see into it, so one compiled block serves every layer."""
    return _running[-1].attend_at_next_layer(query, key, value, scale)


@_paged_attention.register_fake
def _room_for_output(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return query.new_empty(query.shape)


class _Pass:
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **_: Any) -> Tensor:
        return _paged_attention(*(each[0].transpose(0, 1) for each in (query, key, value)), scale)[None]


class Graphs:
    """What a GPU keeps between calls: the compiled blocks, and the last KV cache with the graphs that point into it."""

    def __init__(self, model: Model, layers: list[LayerShape], captures: bool, compiles: bool) -> None:
        for layer in layers:
            kernels.require_fit(layer)
        self.model, self.layers, self.captures = model, layers, captures
        self.compiled = cuda.compiled if compiles else lambda function: function
        self.blocks = {block: self.compiled(block.forward) for block in model.blocks if compiles}
        self._kept: tuple[object, int, Graphed] | None = None

    @contextmanager
    def cache(self, lengths: list[int], share: float, tapped: object, taps: Callable[[], Taps]) -> Iterator["Graphed"]:
        """The last one again, if it taps the same layers and was made for as much."""
        purpose = tapped, share, [address for address, _ in self.model.version]
        pages, longest = sum(pages_for(length) + 1 for length in lengths), max(lengths)
        kept, self._kept = self._kept, None
        if not (kept and kept[0] == purpose and kept[1] >= pages and kept[2].longest >= longest):
            kept = None  # its memory must be free before the next is sized
            pool = Pool(self.layers, pool_size(self.layers, lengths, share), zeroed=False)
            kept = purpose, pages, Graphed(self, taps(), pool, longest)
        yield kept[2]
        kept[2].release_all()
        self._kept = kept

    @contextmanager
    def uncaptured(self) -> Iterator[None]:
        before, self.captures = self.captures, False
        try:
            yield
        finally:
            self.captures = before


class Graphed(Paged):
    """All that a pass reads besides its patches lies in one buffer at a fixed address, which one copy fills."""

    def __init__(self, owner: Graphs, taps: Taps, pool: Pool, longest: int) -> None:
        super().__init__(owner.model, owner.layers, taps, pool)
        self.longest, self._owner, pages = longest, weakref.proxy(owner), min(pages_for(longest) + 1, pool.size)
        self._chunks = -(-pages // kernels.CHUNK)
        self._tile = kernels.ROWS // max(layer.query_heads // layer.heads for layer in owner.layers)  # tokens
        self._static = torch.zeros(8 * MOST_TOKENS + MOST_ROWS * pages, dtype=torch.int32, device=owner.model.device)
        self._ids, positions, slots, self._kept = self._static[: 4 * MOST_TOKENS].view(4, -1)
        tiles, tables = self._static[4 * MOST_TOKENS :].tensor_split([4 * MOST_TOKENS])
        self._indices = kernels.Indices(positions, slots, tiles, tables)
        self._capture, self._replays = cuda.Capture(owner.model.device), dict[tuple[int, int], Callable[[], Tensor]]()
        self._layer = 0
        for tap in taps.by_layer.values():
            vars(tap)["forward"] = owner.compiled(tap.forward)

    def attend_at_next_layer(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        layer, (keys, values) = self._layers[self._layer], self.pool.layers[self._layer]
        self._layer += 1
        query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key, value))
        if layer.source is None:
            kernels.store(key, value, keys, values, self._indices)
        return kernels.attend(query, keys, values, self._indices, scale, layer.window, self._chunks)

    def _forward(self, tokens: list[int], spans: list[Span], kept: Array | None) -> Tensor:
        """Logits hold only until the next pass."""
        self._fill(tokens, Places(spans), kept)
        size = _padded(len(tokens))
        shape = size, 0 if kept is None else min(size, _padded(max(len(kept), _FEWEST_KEPT)))
        if self._owner.captures and shape not in self._replays:
            self._replays[shape] = self._capture(lambda: self._run(*shape))
        values = self._replays[shape]() if self._owner.captures else self._run(*shape)
        return values[: len(tokens if kept is None else kept)]

    def _fill(self, tokens: list[int], places: Places, kept: Array | None) -> None:
        host = np.zeros(8 * MOST_TOKENS + len(places.pages), np.int32)
        ids, positions, slots, keep = host[: 4 * MOST_TOKENS].reshape(4, -1)
        count, firsts = len(tokens), np.flatnonzero(places.within % self._tile == 0)
        ids[:count], positions[:count] = tokens, places.positions
        slots[:count], slots[count:] = places.page * PAGE + places.slot, -1
        if kept is not None:
            keep[: len(kept)] = kept
        tiles = np.stack([firsts, np.diff(firsts, append=count), places.tables[firsts], places.positions[firsts]], 1)
        host[4 * MOST_TOKENS :][: tiles.size], host[8 * MOST_TOKENS :] = tiles.ravel(), places.pages
        self._static[: len(host)].copy_(torch.from_numpy(host))

    def _run(self, size: int, kept: int) -> Tensor:
        """Running it twice does no harm: the same keys go to the same slots."""
        model, self._layer = self._model, 0
        inputs = {
            "input_ids": self._ids[None, :size].long(),
            "position_ids": self._indices.positions[None, :size].long(),
            "sophia_pass": _Pass(),
            "use_cache": False,
        }
        with ExitStack() as scope:
            scope.enter_context(cuda.unsplit_products(model.device) if model.device.type == "cuda" else nullcontext())
            scope.enter_context(lent(self._owner.blocks))
            scope.enter_context(self.taps.active(static=True))
            _running.append(self)
            scope.callback(_running.pop)
            if kept:
                return model.network(**inputs, logits_to_keep=self._kept[:kept].long()).logits[0]
            return model.decoder(**inputs)[0][0]


def _padded(count: int) -> int:
    return next(size for size in SIZES if size >= count)
