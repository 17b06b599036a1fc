"""Paged attention in Triton, for prefill and decode alike. A token gets the same bits in any batch.

For that, keys are read in fixed chunks of `CHUNK` pages, and the chunks' results are joined in their order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sophia_eval.engine.native.pages import PAGE, LayerShape

CHUNK = 16  # pages that one program reads
ROWS = 64  # of a tile: its tokens, times the query heads that share a key head
_STORED = 16  # tokens that one program stores


class Indices(NamedTuple):
    """Of one pass. Padding tokens have slot -1, and padding tiles no token."""

    positions: Tensor  # [token]
    slots: Tensor  # [token]: its page, times PAGE, plus its place there
    tiles: Tensor  # [tile, 4]: its first token, their count, where their block table starts, and their first position
    tables: Tensor  # all block tables, one after another


def require_fit(layer: LayerShape) -> None:
    size = layer.key_size
    if size != layer.value_size or size < 16 or size & (size - 1) or layer.query_heads > ROWS * layer.heads:
        raise NotImplementedError(f"heads of size {size} and {layer.value_size}")


def store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, indices: Indices) -> None:
    """Put [token, head, size] into a `Pool`."""
    tokens, heads, size = key.shape
    launch(
        _store,
        (tokens // _STORED, heads),
        *(key, value, keys, values, indices.slots, *key.stride()[:2], *value.stride()[:2]),
        **{"HEADS": heads, "SIZE": size, "ROOM": values.shape[3], "PAGE": PAGE, "TOKENS": _STORED},
    )


def attend(
    query: Tensor, keys: Tensor, values: Tensor, indices: Indices, scale: float, window: int | None, chunks: int
) -> Tensor:
    """From and to [token, query head, size]. No sequence is longer than `chunks`. Padding tokens get zeros."""
    (tokens, query_heads, size), heads = query.shape, keys.shape[1]
    parts = query.new_empty(tokens, query_heads, chunks, size, dtype=torch.float32)
    sums, out = parts.new_empty(tokens, query_heads, chunks), query.new_empty(tokens, query_heads, size)
    launch(
        _attend,
        (tokens, heads, chunks),
        *(query, keys, values, parts, sums, indices.tables, indices.tiles, scale, window or 2**30, chunks),
        *query.stride()[:2],
        **{"HEADS": heads, "GROUP": query_heads // heads, "SIZE": size, "ROOM": values.shape[3]},
        **{"ROWS": ROWS, "PAGE": PAGE, "CHUNK": CHUNK, "num_stages": _stages(query)},
    )
    launch(
        _join,
        (tokens,),
        *(parts, sums, out, indices.positions, indices.slots, chunks),
        **{"HEADS": query_heads, "PADDED": triton.next_power_of_2(query_heads), "SIZE": size, "SPAN": CHUNK * PAGE},
    )
    return out


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants)


def _stages(query: Tensor) -> int:
    """How many pages of keys and values are fetched ahead: as many as shared memory holds beside the queries."""
    if not query.is_cuda:
        return 1
    device: Any = torch.cuda.get_device_properties(query.device)
    room = device.shared_memory_per_block_optin
    return int(min(max((room // (PAGE * query.shape[2] * query.element_size()) - 2) // 2, 1), 3))


# fmt: off
@triton.jit
def _store(key, value, keys, values, slots, key_token, key_head, value_token, value_head,
           HEADS: tl.constexpr, SIZE: tl.constexpr, ROOM: tl.constexpr, PAGE: tl.constexpr, TOKENS: tl.constexpr):
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    head, channel = tl.program_id(1), tl.arange(0, SIZE)[None, :]
    slot = tl.load(slots + token).to(tl.int64)
    block, place, real = slot // PAGE * HEADS + head, slot % PAGE, slot >= 0
    new_keys = tl.load(key + token * key_token + head * key_head + channel)
    new_values = tl.load(value + token * value_token + head * value_head + channel)
    tl.store(keys + (block * SIZE + channel) * PAGE + place, new_keys, mask=real)
    tl.store(values + (block * PAGE + place) * ROOM + channel, new_values, mask=real)


@triton.jit(do_not_specialize=["chunks"])
def _attend(query, keys, values, parts, sums, tables, tiles, scale, window, chunks, query_token, query_head,
            HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, ROOM: tl.constexpr,
            ROWS: tl.constexpr, PAGE: tl.constexpr, CHUNK: tl.constexpr):
    """One tile of one sequence, against one chunk of its keys. Gives the chunk's mean value and its log-sum-exp."""
    tile, head, chunk = tiles + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count, position = tl.load(tile + 1), tl.load(tile + 3)
    if (count > 0) & (chunk * CHUNK * PAGE < position + count):
        row, channel, table = tl.arange(0, ROWS), tl.arange(0, SIZE), tables + tl.load(tile + 2)
        token, own_head, real = tl.load(tile) + row // GROUP, head * GROUP + row % GROUP, row // GROUP < count
        at = token[:, None] * query_token + own_head[:, None] * query_head + channel[None, :]
        queries = tl.load(query + at, mask=real[:, None], other=0.0)
        own, newest = (position + row // GROUP)[:, None], position + count - 1
        first = tl.maximum(tl.maximum(position - window + 1, 0) // PAGE, chunk * CHUNK)
        peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, SIZE], tl.float32)
        for page in range(first, tl.minimum((chunk + 1) * CHUNK, newest // PAGE + 1)):
            block, place = tl.load(table + page).to(tl.int64) * HEADS + head, tl.arange(0, PAGE)
            theirs = page * PAGE + place
            page_keys = tl.load(keys + (block * SIZE + channel[:, None]) * PAGE + place[None, :])
            seen = (theirs[None, :] <= own) & (theirs[None, :] > own - window) & (theirs[None, :] <= newest)
            scores = tl.where(seen, tl.dot(queries, page_keys, input_precision="ieee") * scale, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            # Masked, so that a fresh page needs no zeroing.
            where = values + (block * PAGE + place[:, None]) * ROOM + channel[None, :]
            page_values = tl.load(where, mask=theirs[:, None] <= newest, other=0.0)
            mixed = mixed * fade[:, None] + tl.dot(weights.to(page_values.dtype), page_values, input_precision="ieee")
            peak, total = higher, total * fade + tl.sum(weights, 1)
        part, total = ((token * HEADS * GROUP + own_head) * chunks + chunk).to(tl.int64), tl.maximum(total, 1e-30)
        tl.store(parts + part[:, None] * SIZE + channel[None, :], mixed / total[:, None], mask=real[:, None])
        tl.store(sums + part, peak + tl.log(total), mask=real)


@triton.jit(do_not_specialize=["chunks"])
def _join(parts, sums, out, positions, slots, chunks,
          HEADS: tl.constexpr, PADDED: tl.constexpr, SIZE: tl.constexpr, SPAN: tl.constexpr):
    """One chunk after another, so that the order of the sum depends on nothing but the token's position."""
    token, head, channel = tl.program_id(0), tl.arange(0, PADDED)[:, None], tl.arange(0, SIZE)[None, :]
    own, real = (token * HEADS + head).to(tl.int64), head < HEADS
    peak, total = tl.full([PADDED, 1], -1e30, tl.float32), tl.zeros([PADDED, 1], tl.float32)
    mixed = tl.zeros([PADDED, SIZE], tl.float32)
    for chunk in range(0, tl.where(tl.load(slots + token) < 0, 0, tl.load(positions + token) // SPAN + 1)):
        logged = tl.load(sums + own * chunks + chunk, mask=real, other=0.0)
        higher = tl.maximum(peak, logged)
        weight, fade = tl.exp(logged - higher), tl.exp(peak - higher)
        mixed = mixed * fade + weight * tl.load(parts + (own * chunks + chunk) * SIZE + channel, mask=real, other=0.0)
        peak, total = higher, total * fade + weight
    tl.store(out + own * SIZE + channel, mixed / tl.maximum(total, 1e-30), mask=real)
# fmt: on
