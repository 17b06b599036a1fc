"""The key-value cache: one preallocated pool of fixed-size pages, which sequences borrow and share."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

PAGE = 64  # tokens
CACHE_LINE = 64  # bytes


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def free_memory(device: torch.device) -> int:
    """The bytes that this process may still take on a device."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")  # a container sees the host's memory, but may use only this
    if limit.exists() and (allowed := limit.read_text().strip()).isdigit():
        free = min(free, int(allowed) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@dataclass(frozen=True)
class LayerShape:
    """What one attention call needs from the cache."""

    query_heads: int
    heads: int
    key_size: int
    value_size: int
    window: int | None
    dtype: torch.dtype
    device: torch.device
    source: int | None = None  # the earlier layer whose keys and values it reads, as in Gemma 4
    quantized: bool = False  # its model runs in int8

    @property
    def stored(self) -> torch.dtype:
        """Beside int8's own rounding, that of float16 is nothing, and half as much is read for each token."""
        return torch.float16 if self.quantized else self.dtype

    @property
    def float32_on_cpu(self) -> bool:
        """Whether our own loops serve it."""
        return self.device.type == "cpu" and self.dtype == torch.float32

    @property
    def value_room(self) -> int:
        """The CPU's attention reads values in whole vectors, which are as long as a page."""
        return pages_for(self.value_size) * PAGE if self.device.type == "cpu" else self.value_size

    @property
    def bytes_a_token(self) -> int:
        return self.heads * (self.key_size + self.value_room) * self.stored.itemsize if self.source is None else 0


class Span(NamedTuple):
    """Positions [start, end) of a sequence whose cache lies in `pages`."""

    pages: list[int]
    start: int
    end: int

    def first_page(self, window: int | None) -> int:
        return 0 if window is None else max(self.start - window + 1, 0) // PAGE


class Places:
    """Where the tokens of some spans lie, as arrays."""

    def __init__(self, spans: list[Span]) -> None:
        tables, starts, ends = zip(*spans, strict=True)
        lengths = np.fromiter(map(len, tables), int)
        self.pages = np.fromiter(chain.from_iterable(tables), int)  # all their block tables, one after another
        self.counts = np.subtract(ends, starts)
        # For each token: its place in its span, its position, and where its block table starts.
        self.within = np.arange(self.counts.sum()) - (self.counts.cumsum() - self.counts).repeat(self.counts)
        self.positions = self.within + np.repeat(starts, self.counts)
        self.tables = (lengths.cumsum() - lengths).repeat(self.counts)
        self.page, self.slot = self.pages[self.tables + self.positions // PAGE], self.positions % PAGE


def pages_that_fit(layers: list[LayerShape], share: float) -> int:
    page_bytes: Counter[torch.device] = Counter()
    for layer in layers:
        page_bytes[layer.device] += PAGE * layer.bytes_a_token
    return min(int(free_memory(device) * share) // size for device, size in page_bytes.items() if size)


def _empty(shape: tuple[int, ...], layer: LayerShape) -> Tensor:
    """On a CPU it comes from NumPy, which asks for huge pages. Small ones cost a fault for every few tokens."""
    if layer.device.type != "cpu":
        return torch.empty(shape, dtype=layer.dtype, device=layer.device)
    size = math.prod(shape) * layer.stored.itemsize
    memory = torch.from_numpy(np.empty(size + CACHE_LINE, np.uint8))
    return memory[-memory.data_ptr() % CACHE_LINE :][:size].view(layer.stored).view(shape)


class Pool:
    """Keys are [page, head, size, token] and values [page, head, token, size], the orders that attention reads."""

    def __init__(self, layers: list[LayerShape], size: int, zeroed: bool = True) -> None:
        """torch's attention multiplies unused slots by zero, and 0 * NaN is NaN. So it needs fresh pages `zeroed`."""
        self.size, self._zeroed = size, zeroed
        self.layers: list[tuple[Tensor, Tensor]] = []
        self._stores: list[Tensor] = []
        for layer in layers:
            if layer.source is None:
                for tail in ((layer.key_size, PAGE), (PAGE, layer.value_room)):
                    self._stores.append(_empty((size, layer.heads, *tail), layer))
                self.layers.append((self._stores[-2], self._stores[-1]))
            else:
                self.layers.append(self.layers[layer.source])
        # A stack: pages are reused before new ones are touched, so a CPU commits only the memory in use.
        self._free = list(reversed(range(size)))
        self._users = [0] * size

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int, like: int | None = None) -> list[int]:
        """Fresh pages, or copies of one."""
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            if like is not None:
                torch._foreach_copy_([store[page] for store in self._stores], [store[like] for store in self._stores])
            elif self._zeroed:
                torch._foreach_zero_([store[page] for store in self._stores])
        return self.share(pages)

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._users[page] += 1
        return pages

    def shared(self, page: int) -> bool:
        return self._users[page] > 1

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)
