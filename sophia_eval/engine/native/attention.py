"""Attention over the paged cache, for a pass that packs many sequences into one row of tokens with no padding.

transformers calls `attend` from the model's own attention modules, through its AttentionInterface.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from sophia_eval.engine.native.pages import PAGE, LayerShape, Places, Pool, Span, pages_for

NAME = "sophia_paged"
_SHORT_SPAN = 64  # tokens. Past this, it pays to gather a copy of the cache
_GATHERED_TOKENS = 2**17


class _Decoding:
    """Attention for spans of one token on any device, by torch's own kernels over gathered copies of their pages."""

    def __init__(self, spans: list[Span], layer: LayerShape) -> None:
        firsts = [span.first_page(layer.window) for span in spans]
        lists = [span.pages[first : pages_for(span.end)] for span, first in zip(spans, firsts, strict=True)]
        most = max(map(len, lists))
        self.pages = torch.tensor([pages + pages[-1:] * (most - len(pages)) for pages in lists], device=layer.device)
        newest = [span.start - first * PAGE for span, first in zip(spans, firsts, strict=True)]
        age = torch.tensor(newest, device=layer.device)[:, None] - torch.arange(most * PAGE, device=layer.device)
        self.mask = _mask(age, layer)[:, None, None]
        self.size = layer.value_size

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        key, value = _gathered(keys, values[..., : self.size], self.pages)
        folded = query.unflatten(1, (key.shape[1], -1))  # grouped query heads fold into the query length
        return scaled_dot_product_attention(folded, key, value, self.mask, scale=scale).flatten(1, 2)


def _mask(age: Tensor, layer: LayerShape) -> Tensor:
    """From how far each key lies behind its query."""
    return torch.where((age >= 0) & (age < (layer.window or 2**62)), 0.0, -torch.inf).to(layer.dtype)


def _gathered(keys: Tensor, values: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
    """For pages [row, page], the keys and the values as [row, head, token, size]."""
    key = keys[pages].permute(0, 2, 1, 4, 3).flatten(2, 3).contiguous()
    return key, values[pages].transpose(1, 2).flatten(2, 3)


class _Prefilling:
    """Attention for one longer span, over a gathered copy of its sequence's pages."""

    def __init__(self, span: Span, layer: LayerShape) -> None:
        first = span.first_page(layer.window)
        self.length = span.end - first * PAGE
        self.value_size = layer.value_size
        self.pages = torch.tensor([span.pages[first : pages_for(span.end)]], device=layer.device)
        positions = torch.arange(first * PAGE, span.end, device=layer.device)
        self.mask: Tensor | None = None  # plain causal attention skips half of the work
        if span.start or span.end > (layer.window or span.end):
            age = positions[span.start - span.end :, None] - positions
            self.mask = _mask(age, layer).repeat(layer.query_heads // layer.heads, 1)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        size, heads, width = query.shape
        key, value = _gathered(keys, values[..., : self.value_size], self.pages)
        key, value = key[:, :, : self.length], value[:, :, : self.length]
        query = query.transpose(0, 1)[None]
        if self.mask is None:
            mixed = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        else:  # grouped query heads fold into the query length
            folded = query.reshape(1, key.shape[1], -1, width)
            mixed = scaled_dot_product_attention(folded, key, value, self.mask, scale=scale)
        return mixed.reshape(heads, size, -1).transpose(0, 1)


class _Plan:
    """The indices of one pass, shared by all layers of one shape."""

    def __init__(self, spans: list[Span], places: Places, layer: LayerShape) -> None:
        self.page, self.slot = (torch.from_numpy(each).to(layer.device) for each in (places.page, places.slot))
        in_place = layer.float32_on_cpu
        # Under int8 a token must get the same bits whether it is decoded, or read with any others.
        longest = (math.inf if layer.quantized else _SHORT_SPAN) if in_place else 1
        short = int(np.logical_and.accumulate(places.counts <= longest).sum())
        self.parts: list[Callable[[Tensor, Tensor, Tensor, float], Tensor]]
        if in_place and short:
            from sophia_eval.engine.native.cpu.attention import InPlace

            self.sizes = [int(places.counts[:short].sum())]
            self.parts = [InPlace(places, self.sizes[0], layer)]
        else:
            groups = _gathered_together(spans[:short])
            self.parts, self.sizes = [_Decoding(some, layer) for some in groups], list(map(len, groups))
        self.parts += [_Prefilling(span, layer) for span in spans[short:]]
        self.sizes += places.counts[short:].tolist()

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """From and to [token, head, size]."""
        if len(self.parts) == 1:
            return self.parts[0](query, keys, values, scale)
        queries = query.split(self.sizes)
        return torch.cat([part(rows, keys, values, scale) for part, rows in zip(self.parts, queries, strict=True)])


def _gathered_together(spans: list[Span]) -> list[list[Span]]:
    """Rows are padded to the longest of their group, so a group's copy of the cache is kept small."""
    rows = max(_GATHERED_TOKENS // max((span.end for span in spans), default=1), 1)
    return [spans[start : start + rows] for start in range(0, len(spans), rows)]


class Pass:
    """One forward pass. Short spans come first. Every index is made here, so the layers only do arithmetic."""

    def __init__(self, spans: list[Span], layers: list[LayerShape], pool: Pool) -> None:
        self.places = Places(spans)
        plans = {layer: _Plan(spans, self.places, layer) for layer in set(layers)}
        self._layers = [(plans[layer], layer.source is None, *pool.layers[at]) for at, layer in enumerate(layers)]
        self._calls = 0

    def next_layer(self) -> tuple[_Plan, bool, Tensor, Tensor]:
        """Its plan, whether it stores keys and values of its own, and the pool's keys and values for it."""
        self._calls += 1
        return self._layers[self._calls - 1]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **_: Any) -> Tensor:
        plan, stores, keys, values = self.next_layer()
        if stores:
            keys[plan.page, :, :, plan.slot] = key[0].transpose(0, 1).to(keys.dtype)
            values[plan.page, :, plan.slot, : value.shape[3]] = value[0].transpose(0, 1).to(values.dtype)
        return plan.attend(query[0].transpose(0, 1), keys, values, scale)[None]


class Survey:
    """Stands in for a Pass once, to learn the shape of every attention call that a model makes."""

    def __init__(self) -> None:
        self.layers: list[LayerShape] = []
        self._keys: list[Tensor] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **options: Any) -> Tensor:
        if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
            raise NotImplementedError("capped scores, attention sinks or a position bias")
        source = next((index for index, seen in enumerate(self._keys) if seen is key), None)
        self._keys.append(key)
        sizes = query.shape[1], key.shape[1], key.shape[3], value.shape[3]
        self.layers.append(LayerShape(*sizes, options.get("sliding_window"), key.dtype, key.device, source))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    sophia_pass: Pass | Survey,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("an attention mask of its own")
    return sophia_pass.attend(query, key, value, scaling or query.shape[-1] ** -0.5, **options), None


AttentionInterface.register(NAME, _attend)
