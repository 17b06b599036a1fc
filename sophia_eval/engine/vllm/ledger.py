"""What a vLLM worker knows of each row: its patches by position, its pooled residuals, and how to choose its token."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sophia_eval.engine.pooling import DETACH_EVERY, SpanPooler
from sophia_eval.engine.sampling import Ask, Chosen, choose
from sophia_eval.reasoning.states import Array
from sophia_eval.steering.policy import Patch
from sophia_eval.steering.request import Pooled

Layout = Sequence[tuple[str, int, int]]  # a pass, in its order: each request's id, first position and token count


@dataclass
class _Entry:
    pooler: SpanPooler | None
    layers: list[int]  # the places of those that it pools, among those that the worker reads
    edges: list[int] = field(default_factory=lambda: [0])  # positions at which the patch changes
    patches: list[Patch | None] = field(default_factory=lambda: [None])
    head: int = 0  # in a later window of a document: the positions that are not pooled,
    shift: int = 0  # and how far the others lie behind their place in the document

    def patch_at(self, position: int) -> Patch | None:
        return self.patches[bisect_right(self.edges, position) - 1]


class Ledger:
    """The driver calls the first group of methods, by name. Rows are numbers, and outlive their requests."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._rows: dict[str, int] = {}  # by request
        self._passes = 0
        self._asks: dict[int, Ask] = {}
        self._chosen: dict[int, Chosen] = {}

    def open(self, row: int, pooled_from: int, layers: list[int]) -> None:
        self._entries[row] = _Entry(SpanPooler(pooled_from, unit=True) if layers else None, layers)

    def fork(self, row: int, twin: int) -> None:
        old = self._entries[row]
        pooler = old.pooler and old.pooler.fork()
        self._entries[twin] = replace(old, pooler=pooler, edges=old.edges[:], patches=old.patches[:])

    def bind(self, request: str, row: int) -> None:
        self._rows[request] = row

    def unbind(self, request: str) -> None:
        del self._rows[request]

    def switch(self, row: int, position: int, patch: Patch | None) -> None:
        """From this position on, whatever was set for later ones."""
        entry = self._entries[row]
        at = bisect_left(entry.edges, position)
        entry.edges[at:], entry.patches[at:] = [position], [patch]

    def rewind(self, row: int, position: int) -> None:
        """The tokens from this position on were dropped."""
        self.switch(row, position, None)
        if pooler := self._entries[row].pooler:
            pooler.rewind(position)

    def window(self, row: int, head: int, shift: int) -> None:
        self._entries[row].head, self._entries[row].shift = head, shift

    def cut(self, row: int, position: int) -> None:
        self._pooler(row).cut(position)

    def mean(self, row: int, span: int, layer: int) -> Array:
        return self._pooler(row).means[span][layer].cpu().numpy()

    def pooled(self, row: int, layers: int) -> Pooled:
        return self._pooler(row).pooled(layers)

    def close(self, row: int) -> None:
        del self._entries[row]

    def ask(self, asks: dict[int, Ask]) -> None:
        """For the next pass, of the rows that need more than vLLM's own greedy choice."""
        self._asks = asks

    def chosen(self) -> dict[int, Chosen]:
        chosen, self._asks, self._chosen = self._chosen, {}, {}
        return chosen

    # The worker calls these around each pass. Requests that are not bound are vLLM's own warm-up.

    def patches(self, layout: Layout) -> list[Patch | None]:
        """Of each token."""
        return [
            entry.patch_at(at) if entry else None
            for request, start, count in layout
            for entry in [self._entry(request)]
            for at in range(start, start + count)
        ]

    def pool(self, layout: Layout, residuals: Callable[[int, Sequence[int]], Tensor]) -> None:
        """`residuals` gives [token, layer, width] for so many tokens and some layers. No position counts twice."""
        selected: dict[tuple[int, ...], tuple[Tensor, ...]] = {}
        counts, self._passes = [count for *_, count in layout], self._passes + 1
        for at, (request, start, count) in enumerate(layout):
            entry = self._entry(request)
            if entry and entry.pooler and (skip := max(entry.head - start, 0)) <= count:
                if (layers := tuple(entry.layers)) not in selected:
                    selected[layers] = residuals(sum(counts), layers).split(counts)
                rows = selected[layers][at]
                entry.pooler.feed(start + skip + entry.shift, rows[skip:] if skip else rows)
        for each in () if self._passes % DETACH_EVERY else self._entries.values():
            if each.pooler:
                each.pooler.detach()

    def steer_sampler(self, layout: Layout, logits: Tensor) -> None:
        """Choose for every arm of the rows that asked, and leave vLLM's greedy sampler only the first arm's token."""
        asking = {at: row for at, (request, *_) in enumerate(layout) if (row := self._rows.get(request)) in self._asks}
        if asking:
            chosen = choose([logits[at] for at in asking], [self._asks[row] for row in asking.values()])
            self._chosen.update(zip(asking.values(), chosen, strict=True))
            logits[list(asking)] = -torch.inf
            logits[list(asking), [each.tokens[0] for each in chosen]] = 0

    def _entry(self, request: str) -> _Entry | None:
        return self._entries[self._rows[request]] if request in self._rows else None

    def _pooler(self, row: int) -> SpanPooler:
        pooler = self._entries[row].pooler
        assert pooler
        return pooler
