"""Pooling per-token vectors into pieces whose ends are known only a few tokens late."""

import copy
from collections import deque

import torch
from torch import Tensor

from sophia_eval.steering.request import Pooled

_LAG = 32  # tokens kept apart: more than any marker or delimiter can span
DETACH_EVERY = 2 * _LAG  # passes


def mean_pool(total: Tensor | float, tokens: int) -> Tensor | float:
    """Eq. 4: a step's feature is the mean of its tokens' hidden states, here from their running sum."""
    return total / max(tokens, 1)


class SpanPooler:
    """Keeps a running sum and the last few rows, so its memory does not grow with a piece's length."""

    def __init__(self, start: int, unit: bool) -> None:
        self.firsts: list[Tensor] = []  # each finished piece's first row
        self.lasts: list[Tensor] = []  # its last
        self.means: list[Tensor] = []  # and the mean of its rows, each scaled to unit length if `unit`
        self._unit = unit
        self._cuts: deque[int] = deque()
        self._loose: list[Tensor] = []  # rows from `_summed` to `_seen`
        self._start = self._summed = self._seen = start
        self._ends: tuple[Tensor, Tensor] | None = None  # the first and the last of the rows in the sum
        self._sum: Tensor | float = 0.0

    def fork(self) -> "SpanPooler":
        twin = copy.copy(self)
        vars(twin).update({name: value.copy() for name, value in vars(self).items() if isinstance(value, list | deque)})
        return twin

    def feed(self, position: int, rows: Tensor) -> None:
        """Take rows from a position onward, which must not change. Those seen before or too early are skipped."""
        if (end := position + rows.shape[0]) >= self._seen:
            self._loose.append(rows if position == self._seen else rows[self._seen - position :])
            self._seen = end
            if self._cuts or end - self._summed >= 2 * _LAG:
                self._settle()

    def detach(self) -> None:
        """Copy its rows, so that a row that waits does not keep the whole of many passes in memory."""
        self._loose = [torch.cat(self._loose)] if self._loose else []

    def rewind(self, position: int) -> None:
        """Forget the rows from a position onward, as far as they belong to no finished piece."""
        position = max(position, self._summed)
        if position < self._seen:
            self._loose, self._seen = [torch.cat(self._loose)[: position - self._summed]], position

    def cut(self, position: int) -> None:
        """End a piece before this position, now or when its rows arrive."""
        self._cuts.append(position)
        self._settle()

    def pooled(self, layers: int | None = None, windows: int = 1) -> Pooled:
        """The finished pieces, on the host. `layers` keeps only that many."""
        kinds = (self.firsts, self.lasts, self.means)
        firsts, lasts, means = (torch.stack(rows)[:, :layers].cpu().numpy() for rows in kinds)
        return Pooled(firsts, lasts, means, windows)

    def _settle(self) -> None:
        while self._cuts and self._loose and self._cuts[0] <= self._seen:
            end = self._cuts.popleft()
            self._add(end)
            empty = self._loose[0].new_zeros(self._loose[0].shape[1:], dtype=torch.float32)
            first, last = self._ends or (empty, empty)
            self.firsts.append(first)
            self.lasts.append(last)
            self.means.append((empty + mean_pool(self._sum, end - self._start)).float())
            self._start, self._ends, self._sum = end, None, 0.0
        if self._seen - self._summed >= 2 * _LAG:
            self._add(self._seen - _LAG)

    def _add(self, end: int) -> None:
        rows, rest = torch.cat(self._loose).tensor_split([end - self._summed])
        self._loose, self._summed = [rest], end
        if len(rows):
            rows = rows.float()
            self._ends = (self._ends[0] if self._ends else rows[0].clone()), rows[-1].clone()
            rows = torch.nn.functional.normalize(rows, dim=-1) if self._unit else rows
            self._sum = self._sum + rows.sum(0, dtype=torch.float32 if rows.is_mps else torch.float64)
