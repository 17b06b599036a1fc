"""Attention over the paged cache, for a pass that packs many sequences into one row of tokens with no padding.

transformers calls `attend` from the model's own attention modules, through its AttentionInterface.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from transformers import AttentionInterface

from sophia_eval.engine.native.pages import PAGE, LayerShape, Pool, pages_for

NAME = "sophia_paged"


@dataclass(frozen=True)
class Span:
    """Positions [start, end) of a sequence whose cache lies in `pages`."""

    pages: list[int]
    start: int
    end: int

    def first_page(self, window: int | None) -> int:
        return 0 if window is None else max(self.start - window + 1, 0) // PAGE


def _sum_rows(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Weighted sums of chosen rows of a table: a matrix product that reads scattered pages where they lie."""
    return embedding_bag(rows, table, starts, mode="sum", per_sample_weights=weights)


class _Decoding:
    """Attention for spans of one token. Each (sequence, page) pair is scored alone, then summed by sequence."""

    def __init__(self, spans: list[Span], layer: LayerShape) -> None:
        pairs = [
            (row, span.pages[index], span.start - index * PAGE)
            for row, span in enumerate(spans)
            for index in range(span.first_page(layer.window), pages_for(span.end))
        ]

        def count(size: int) -> Tensor:
            return torch.arange(size, device=layer.device)

        self.row, page, newest = torch.tensor(pairs, device=layer.device).T.contiguous()
        self.pairs = count(len(pairs))
        self.row_starts = torch.searchsorted(self.row, count(len(spans)))
        age = newest[:, None, None] - count(PAGE)  # [pair, 1, token]
        self.mask = torch.where((age >= 0) & (age < (layer.window or 2**62)), 0.0, -torch.inf)
        # Grouped query heads point at the same rows of the cache, so no key is repeated.
        head = (page[:, None] * layer.heads + count(layer.query_heads) // (layer.query_heads // layer.heads)).flatten()
        self.key_rows = (head[:, None] * layer.key_size + count(layer.key_size)).flatten().int()
        self.key_starts = (count(len(head)) * layer.key_size).int()
        self.value_rows = (head[:, None] * PAGE + count(PAGE)).flatten().int()
        self.value_starts = (count(len(head)) * PAGE).int()

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        rows, heads, _ = query.shape
        asked = (query * scale).index_select(0, self.row).flatten()
        scores = _sum_rows(keys.view(-1, PAGE), self.key_rows, self.key_starts, asked)
        scores = scores.view(-1, heads, PAGE).float().add_(self.mask)  # [pair, head, token]
        peak = scores.new_full((rows, heads), -torch.inf)
        peak.scatter_reduce_(0, self.row[:, None].expand(-1, heads), scores.amax(-1), "amax")
        # The floor keeps exp off its slow path for -inf and denormals; exp(-60) is far below float32's precision.
        weights = scores.sub_(peak[self.row, :, None]).clamp_(min=-60).exp_()
        mixed = _sum_rows(values.flatten(0, 2), self.value_rows, self.value_starts, weights.flatten().to(values.dtype))
        total = _sum_rows(mixed.view(weights.shape[0], -1).float(), self.pairs, self.row_starts).view(rows, heads, -1)
        return (total / _sum_rows(weights.sum(-1), self.pairs, self.row_starts)[..., None]).to(query.dtype)


class _Prefilling:
    """Attention for one longer span, over a gathered copy of its sequence's pages."""

    def __init__(self, span: Span, layer: LayerShape) -> None:
        first = span.first_page(layer.window)
        self.size = span.end - span.start
        self.length = span.end - first * PAGE
        self.pages = torch.tensor(span.pages[first : pages_for(span.end)], device=layer.device)
        positions = torch.arange(first * PAGE, span.end, device=layer.device)
        age = positions[-self.size :, None] - positions
        self.mask: Tensor | None = None  # plain causal attention skips half of the work
        if span.start or span.end > (layer.window or span.end):
            mask = torch.where((age >= 0) & (age < (layer.window or span.end)), 0.0, -torch.inf).to(layer.dtype)
            self.mask = mask.repeat(layer.query_heads // layer.heads, 1)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        size, heads, width = query.shape
        key = keys.index_select(0, self.pages).permute(1, 0, 3, 2).flatten(1, 2)[None, :, : self.length].contiguous()
        value = values.index_select(0, self.pages).transpose(0, 1).flatten(1, 2)[None, :, : self.length]
        query = query.transpose(0, 1)[None]
        if self.mask is None:
            mixed = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        else:  # grouped query heads fold into the query length
            folded = query.reshape(1, key.shape[1], -1, width)
            mixed = scaled_dot_product_attention(folded, key, value, self.mask, scale=scale)
        return mixed.reshape(heads, size, -1).transpose(0, 1)


class _Plan:
    """The indices of one pass, shared by all layers of one shape."""

    def __init__(self, spans: list[Span], layer: LayerShape) -> None:
        slots = [(span.pages[at // PAGE], at % PAGE) for span in spans for at in range(span.start, span.end)]
        self.page, self.slot = torch.tensor(slots, device=layer.device).T.contiguous()
        single = [span for span in spans if span.end - span.start == 1]
        self.parts: list[_Decoding | _Prefilling] = [_Prefilling(span, layer) for span in spans[len(single) :]]
        self.sizes = [span.end - span.start for span in spans[len(single) :]]
        if single:
            self.parts.insert(0, _Decoding(single, layer))
            self.sizes.insert(0, len(single))


class Pass:
    """One forward pass. Spans of one token come first. Every index is made here, so the layers only do arithmetic."""

    def __init__(self, spans: list[Span], layers: list[LayerShape], pool: Pool) -> None:
        plans = {layer: _Plan(spans, layer) for layer in set(layers)}
        self._layers = [(plans[layer], layer.source is None, *pool.layers[at]) for at, layer in enumerate(layers)]
        self._calls = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, **_: Any) -> Tensor:
        plan, stores, keys, values = self._layers[self._calls]
        self._calls += 1
        if stores:
            keys[plan.page, :, :, plan.slot] = key[0].transpose(0, 1)
            values[plan.page, :, plan.slot] = value[0].transpose(0, 1)
        queries = query[0].transpose(0, 1).split(plan.sizes)  # each [token, head, size]
        return torch.cat([part(rows, keys, values, scale) for part, rows in zip(plan.parts, queries, strict=True)])[
            None
        ]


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
