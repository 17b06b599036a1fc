"""The CPU's own loops, in numba: attention over scattered pages, a block's small operations, and matrix products.

Each token is worked on alone and in a fixed order, so its bits do not depend on the rest of a pass or on the threads.
"""

from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any

import numba
import numpy as np
import torch
from numba import njit, prange
from numba.core.caching import FunctionCache

from sophia_eval.engine.native.cpu.lanes import (
    LANES,
    PANEL,
    WORDS,
    as_element,
    dot_add,
    empty_panel,
    load,
    load_panel,
    load_words,
    multiply_add,
    prefetch,
    store,
)
from sophia_eval.reasoning.states import Array

ROWS = 4  # that one reading of a table serves
_AHEAD = 1024  # words: the processor does not fetch across the end of a memory page by itself
Rows = tuple[Array, int, int]  # a flat array, the place of the first row in it, and the distance between rows


class _Cache(FunctionCache):
    """Compiled code on disk. It only saves time, so a full disk or a damaged file is no error."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except (OSError, EOFError, UnpicklingError):
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError, EOFError, UnpicklingError):
            super().save_overload(*arguments)


def _kept(parallel: bool = False) -> Callable[[Any], Any]:
    """Compiled on first use, and kept on disk where there is a folder that may be written to."""

    def decorate(function: Any) -> Any:
        loop = njit(function, parallel=parallel, error_model="numpy")
        with suppress(RuntimeError):
            loop._cache = _Cache(function)
        return loop

    return decorate


def use_torch_threads() -> None:
    wanted = torch.get_num_threads()
    numba.set_num_threads(min(wanted, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != wanted:  # the two share OpenMP, which numba resets when it starts
        torch.set_num_threads(wanted)


@njit(inline="always")
def _add_product(out: Rows, weights: Rows, table: Rows, count: int, upcoming: Array, ahead: int) -> None:
    """Add weights [ROWS, count] times table [count, LANES] to out [ROWS, LANES].

    Meanwhile as much of `upcoming` is fetched, from `ahead`: the processor cannot foresee a jump to another page.
    """
    (sums, to, step), (factors, at, gap), (rows, first, stride) = out, weights, table
    a, b, c, d = load(sums, to), load(sums, to + step), load(sums, to + 2 * step), load(sums, to + 3 * step)
    for index in range(count):
        prefetch(upcoming, ahead + index * LANES)
        lanes = load(rows, first + index * stride)
        a = multiply_add(factors[np.uint64(at + index)], lanes, a)
        b = multiply_add(factors[np.uint64(at + index + gap)], lanes, b)
        c = multiply_add(factors[np.uint64(at + index + 2 * gap)], lanes, c)
        d = multiply_add(factors[np.uint64(at + index + 3 * gap)], lanes, d)
    store(sums, to, a)
    store(sums, to + step, b)
    store(sums, to + 2 * step, c)
    store(sums, to + 3 * step, d)


@njit(inline="always")
def _exp(x: np.float32) -> np.float32:
    """For x <= 0, to float32's precision, in arithmetic that can be vectorised. Below -60 it counts for nothing."""
    x = np.float32(-60) if x < -60 else x
    twos = np.floor(x * np.float32(1.4426950408889634) + np.float32(0.5))
    rest = x - twos * np.float32(0.693359375) + twos * np.float32(2.12194440e-4)
    series = np.float32(1 / 720) + rest * np.float32(1 / 5040)
    series = np.float32(1 / 24) + rest * (np.float32(1 / 120) + rest * series)
    series = np.float32(1 / 2) + rest * (np.float32(1 / 6) + rest * series)
    series = np.float32(1) + rest * (np.float32(1) + rest * series)
    return series * np.int32((np.int32(twos) + 127) << 23).view(np.float32)


@njit(fastmath={"contract"})
def _exponentiate(scores: Array) -> np.float32:
    """A softmax in place, but for its division. Gives the divisor."""
    peak = _largest(scores)
    for at in range(len(scores)):
        scores[at] = _exp(scores[at] - peak)
    return _sum(scores)


@njit(inline="always")
def _ordered(bits: np.int32) -> np.int32:
    """Between a float's bits and an integer that sorts as the float does."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@njit
def _largest(values: Array) -> np.float32:
    """By way of integers, since numba does not vectorise the maximum of floats."""
    bits = values.view(np.int32)
    peak = _ordered(bits[0])
    for at in range(len(bits)):
        peak = max(peak, _ordered(bits[at]))
    return np.int32(_ordered(peak)).view(np.float32)


@njit(fastmath={"reassoc"})
def _sum(values: Array) -> np.float32:
    total = np.float32(0)
    for at in range(len(values)):
        total += values[at]
    return total


@_kept(parallel=True)
def attend(query: Array, keys: Array, values: Array, pages: Array, places: Array, scale: float, out: Array) -> None:
    """Attention for each token, over its own sequence's pages, of LANES tokens each.

    query and out are [token, query head, size], and keys and values are a `Pool`'s. `places` is [token, 3]: where the
    token's sequence starts in `pages`, the first position that it sees, and its own.
    """
    tokens, query_heads, key_size = query.shape
    heads, value_size = keys.shape[1], values.shape[3]
    group = query_heads // heads
    flat_keys, flat_values = keys.reshape(-1), values.reshape(-1)
    for job in prange(heads * tokens):
        head, token = np.int64(job) // tokens, np.int64(job) % tokens
        listed, oldest, newest = places[token, 0], places[token, 1], places[token, 2]
        first, skipped = listed + oldest // LANES, oldest % LANES
        seen = skipped + newest - oldest + 1
        count = (seen + LANES - 1) // LANES
        length = count * LANES
        for start in range(head * group, (head + 1) * group, ROWS):
            rows = min(ROWS, (head + 1) * group - start)
            work = np.zeros(ROWS * (key_size + length + value_size + 1), np.float32)
            scores, mixed, totals = ROWS * key_size, ROWS * (key_size + length), len(work) - ROWS
            for row in range(rows):
                for at in range(key_size):
                    work[row * key_size + at] = query[token, start + row, at] * np.float32(scale)
            blocks = pages[first : first + count] * heads + head
            for page, block in enumerate(blocks):
                table = flat_keys, block * key_size * LANES, LANES
                upcoming, size = (flat_keys, key_size) if page + 1 < count else (flat_values, value_size)
                ahead = blocks[(page + 1) % count] * size * LANES
                _add_product(
                    (work, scores + page * LANES, length), (work, 0, key_size), table, key_size, upcoming, ahead
                )
            for row in range(rows):
                work[totals + row] = _exponentiate(work[scores + row * length + skipped : scores + row * length + seen])
            for page, block in enumerate(blocks):
                low, high = max(skipped - page * LANES, 0), min(seen - page * LANES, LANES)
                weights = work, scores + page * LANES + low, length
                for part in range(0, value_size, LANES):
                    table = flat_values, (block * LANES + low) * value_size + part, value_size
                    ahead = (blocks[min(page + 1, count - 1)] * value_size + part) * LANES
                    _add_product((work, mixed + part, value_size), weights, table, high - low, flat_values, ahead)
            for row in range(rows):
                for at in range(out.shape[2]):
                    out[token, start + row, at] = work[mixed + row * value_size + at] / work[totals + row]


@_kept(parallel=True)
def remember(heads: Array, keys: Array, values: Array, pages: Array, slots: Array) -> None:
    """Put each token's keys and values into a `Pool`. They are the last of its `heads` [token, head, size]."""
    count, size = keys.shape[1], heads.shape[2]
    for token in prange(len(heads)):
        page, slot = pages[token], slots[token]
        for head in range(count):
            key, value = heads[token, head - 2 * count], heads[token, head - count]
            for at in range(size):
                keys[page, head, at, slot] = as_element(keys, key[at])
                values[page, head, slot, at] = as_element(values, value[at])


@_kept()
def normalise(heads: Array, first: int, last: int, weight: Array, epsilon: float, out: Array) -> None:
    """RMSNorm of the heads [token, head, size] from `first` up to `last`. `out` may be the same array."""
    squares = np.empty_like(weight)
    for token in range(len(heads)):
        for head in range(first, last):
            given, made = heads[token, head], out[token, head]
            for at in range(len(given)):
                squares[at] = given[at] * given[at]
            scale = np.float32(1) / np.sqrt(_sum(squares) / np.float32(len(given)) + np.float32(epsilon))
            for at in range(len(given)):
                squares[at] = weight[at] * (given[at] * scale)
            for at in range(len(given)):
                made[at] = squares[at]


@_kept()
def add_positions(heads: Array, count: int, cos: Array, sin: Array) -> None:
    """Rotary positions, in place, on the first `count` of the heads [token, head, size]."""
    half = heads.shape[2] // 2
    for token in range(len(heads)):
        across, up = cos[token], sin[token]
        for head in range(count):
            low, high = heads[token, head, :half], heads[token, head, half:]
            for at in range(half):
                low[at], high[at] = low[at] * across[at] - high[at] * up[at], high[at] * across[at] + low[at] * up[at]


@_kept(parallel=True)
def gate(joined: Array, out: Array) -> None:
    """SiLU of the first half of each row, times its second half."""
    width = out.shape[1]
    for token in prange(len(out)):
        gates, ups, made = joined[token, :width], joined[token, width:], out[token]
        for at in range(width):
            x = gates[at]
            small = _exp(-abs(x))
            made[at] = x * (small if x < 0 else np.float32(1)) / (np.float32(1) + small) * ups[at]


@_kept(parallel=True)
def rotate_and_round(rows: Array, turn: Array, largest: int, zero: int, out: Array, scales: Array) -> None:
    """Multiply each block of LANES channels by `turn`, and round each row to whole numbers up to `largest`.

    `out` [row, width] gets these plus `zero`, as bytes, and `scales` [row, 1] what gives them back.
    """
    width = rows.shape[1]
    padded = -(-width // (ROWS * LANES)) * ROWS * LANES
    for row in prange(len(rows)):
        given, turned, rounded = np.zeros(padded, np.float32), np.zeros(padded, np.float32), out[row]
        source = rows[row]
        for at in range(width):
            given[at] = source[at]
        for start in range(0, padded, ROWS * LANES):
            _add_product((turned, start, LANES), (given, start, LANES), (turn, 0, LANES), LANES, turn, 0)
        for at in range(padded):
            given[at] = abs(turned[at])
        scale = max(_largest(given), np.float32(1e-30)) / np.float32(largest)
        scales[row, 0] = scale if np.isfinite(_sum(given)) else np.nan
        inverse = np.float32(1) / scale
        for at in range(width):
            rounded[at] = np.int32(np.rint(turned[at] * inverse)) + np.int32(zero)


@_kept(parallel=True)
def multiply(rows: Array, panels: Array, out: Array) -> None:
    """Rows [token, input] times 16-bit weights [panel, input, PANEL], six rows at a time, in float32.

    The next panel is fetched evenly while this one is used, so that memory and arithmetic work at the same time.
    """
    count, size = rows.shape
    groups, width = (count + 5) // 6, out.shape[1]
    given, weights, made = rows.reshape(-1), panels.reshape(-1), out.reshape(-1)
    pace = (PANEL + groups - 1) // groups
    for job in prange(len(panels) * groups):
        panel, group = np.int64(job) // groups, np.int64(job) % groups
        r0, last = 6 * group, count - 1  # a short group does its last row again
        r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
        r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
        first, ahead = panel * size * PANEL, ((panel + 1) * PANEL + group * pace) * size
        a = b = c = d = e = f = empty_panel()
        for at in range(size):
            prefetch(weights, ahead + at * pace)
            lanes = load_panel(weights, first + at * PANEL)
            a = multiply_add(given[np.uint64(r0 * size + at)], lanes, a)
            b = multiply_add(given[np.uint64(r1 * size + at)], lanes, b)
            c = multiply_add(given[np.uint64(r2 * size + at)], lanes, c)
            d = multiply_add(given[np.uint64(r3 * size + at)], lanes, d)
            e = multiply_add(given[np.uint64(r4 * size + at)], lanes, e)
            f = multiply_add(given[np.uint64(r5 * size + at)], lanes, f)
        store(made, r0 * width + panel * PANEL, a)
        store(made, r1 * width + panel * PANEL, b)
        store(made, r2 * width + panel * PANEL, c)
        store(made, r3 * width + panel * PANEL, d)
        store(made, r4 * width + panel * PANEL, e)
        store(made, r5 * width + panel * PANEL, f)


@_kept(parallel=True)
def multiply_bytes(rows: Array, panels: Array, starts: Array, out: Array) -> None:
    """Unsigned bytes times int8 weights, four rows at a time, added to `starts` [output] in int32.

    Each element holds four bytes: `rows` is [token, input / 4], and `panels` is [panel, input / 4, WORDS].
    """
    count, size = rows.shape
    groups, width = (count + 3) // 4, out.shape[1]
    given, weights, made = rows.reshape(-1), panels.reshape(-1), out.reshape(-1)
    for job in prange(len(panels) * groups):
        panel, r0, last = np.int64(job) // groups, 4 * (np.int64(job) % groups), count - 1
        r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
        first = panel * size * WORDS
        a = b = c = d = load_words(starts, panel * WORDS)
        for at in range(size):
            if at % (LANES // WORDS) == 0:
                prefetch(weights, first + at * WORDS + _AHEAD)
            words = load_words(weights, first + at * WORDS)
            a = dot_add(given[np.uint64(r0 * size + at)], words, a)
            b = dot_add(given[np.uint64(r1 * size + at)], words, b)
            c = dot_add(given[np.uint64(r2 * size + at)], words, c)
            d = dot_add(given[np.uint64(r3 * size + at)], words, d)
        store(made, r0 * width + panel * WORDS, a)
        store(made, r1 * width + panel * WORDS, b)
        store(made, r2 * width + panel * WORDS, c)
        store(made, r3 * width + panel * WORDS, d)
