"""The fast path: many sequences in one pass, over the paged cache."""

from bisect import bisect_right
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sophia_eval.engine.model import Model
from sophia_eval.engine.native import attention
from sophia_eval.engine.native.pages import PAGE, LayerShape, Pool, Span, pages_for, pages_that_fit
from sophia_eval.engine.native.sequence import Passed, Sequence
from sophia_eval.engine.patching import Taps
from sophia_eval.errors import SophiaError
from sophia_eval.reasoning.states import Array
from sophia_eval.steering.policy import Patch

PREFILL_TOKENS = 768  # a pass takes no more than this of prompts, which bounds its activations
MOST_ROWS = 1280  # in a pass
MOST_TOKENS = 2048  # those two together. Only passes of few rows have drafts


@contextmanager
def paged_attention(model: Model) -> Iterator[None]:
    config = model.decoder.config
    before = config._attn_implementation
    config._attn_implementation_internal = attention.NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def survey(model: Model) -> list[LayerShape]:
    """The model's attention layers. Raises if its memory of the past is anything but plain keys and values."""
    config = model.config
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(model.blocks)
    if set(kinds) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"layers of the kinds {sorted(set(kinds))}")
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        raise NotImplementedError("rotary positions that depend on the longest row")
    found = attention.Survey()
    with paged_attention(model):
        model.network(torch.tensor([[0, 1]], device=model.device), use_cache=False, sophia_pass=found)
    if len(found.layers) != len(model.blocks):
        raise NotImplementedError("attention outside transformers' AttentionInterface")
    if getattr(config, "sliding_window", None) and not any(layer.window for layer in found.layers):
        raise NotImplementedError("a sliding window that its attention does not declare")
    return [replace(layer, quantized=bool(model.quantize)) for layer in found.layers]


def pool_size(layers: list[LayerShape], lengths: list[int], share: float) -> int:
    """Pages for sequences of these lengths, as far as a share of free memory holds them."""
    return min(sum(pages_for(length) + 1 for length in lengths), pages_that_fit(layers, share))


class Paged:
    """Decides who gets memory, oldest first, and runs their next tokens together."""

    def __init__(self, model: Model, layers: list[LayerShape], taps: Taps, pool: Pool) -> None:
        self.pool, self.taps = pool, taps
        self.network: Any = model.network
        self._model = model
        self._layers = layers
        self._holders: dict[Sequence, None] = {}

    def release_all(self) -> None:
        for sequence in list(self._holders):
            self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.memory or [])
        self._holders.pop(sequence, None)
        sequence.memory, sequence.cached = None, 0

    def shorten(self, sequence: Sequence, length: int) -> None:
        """A part-filled page that is shared is given up too, and read again."""
        if sequence.memory is not None:
            length = min(length, sequence.cached)
            if length % PAGE and self.pool.shared(sequence.memory[length // PAGE]):
                length -= length % PAGE
            self.pool.release(sequence.memory[pages_for(length) :])
            sequence.memory, sequence.cached = sequence.memory[: pages_for(length)], length

    def room_for(self, sequences: list[Sequence]) -> int:
        """How many of these, from the first, fit at once with a page to grow."""
        return bisect_right(list(accumulate(pages_for(len(each.tokens)) + 1 for each in sequences)), self.pool.size)

    def fork(self, sequence: Sequence) -> Sequence:
        twin = sequence.twin()
        if sequence.memory and self.pool.free:
            self._borrow(twin, sequence, sequence.cached)
        return twin

    def step(self, sequences: list[Sequence], logits: bool) -> Passed:
        work = self._schedule(sequences[:MOST_ROWS])
        drafted = {each: self._take_draft(each, count) for each, count in work.items() if each.draft}
        work |= {each: work[each] + more for each, more in drafted.items()}
        order = sorted(work, key=work.__getitem__)
        tokens, patches, spans = list[int](), list[Patch | None](), list[Span]()
        for each in order:
            start, each.cached = each.cached, each.cached + work[each]
            spans.append(Span(each.memory, start, each.cached))
            tokens += each.tokens[start : each.cached]
            if self.taps.patched:
                patches += map(each.patches.get, range(start, each.cached))
        self.taps.stage(patches)
        counts = [work[each] for each in order]
        sizes = [drafted.get(each, 0) + 1 for each in order] if logits else counts
        kept = np.arange(sum(sizes)) + np.repeat(np.cumsum(counts) - np.cumsum(sizes), sizes) if logits else None
        values = self._forward(tokens, spans, kept)
        return Passed(order, counts, values, sizes, self.taps.residuals(len(tokens)) if self.taps.read else None)

    def _forward(self, tokens: list[int], spans: list[Span], kept: Array | None) -> Tensor:
        """The logits of the `kept` tokens, or with None the final hidden states of all."""
        plan, device = attention.Pass(spans, self._layers, self.pool), self._model.device
        inputs = {
            "input_ids": torch.from_numpy(np.array([tokens])).to(device),
            "position_ids": torch.from_numpy(plan.places.positions[None]).to(device),
            "sophia_pass": plan,
            "use_cache": False,
        }
        with self.taps.active():
            if kept is None:
                return self._model.decoder(**inputs)[0][0]
            # A list, and no tensor: the last layer may be on another device than the inputs. 0 keeps all.
            last = 0 if len(kept) == len(tokens) else kept.tolist()
            return (self._model.network if last else self.network)(**inputs, logits_to_keep=last).logits[0]

    def _take_draft(self, sequence: Sequence, count: int) -> int:
        """Under the last token's patch, and only into pages that nobody else needs in this pass."""
        draft, patch, sequence.draft = sequence.draft, sequence.newest_patch, []
        if count < sequence.unread or self._missing(sequence, len(draft)) > self.pool.free:
            return 0
        for token in draft:
            sequence.append(token, patch)
        self._reserve(sequence)
        return len(draft)

    def _schedule(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        """How many tokens of each to read."""
        work: dict[Sequence, int] = {}
        room, lenders = PREFILL_TOKENS, list[Sequence]()
        for sequence in sequences:
            running = sequence.memory is not None
            if running and sequence.cached + 1 == len(sequence.tokens) <= len(sequence.memory) * PAGE:
                work[sequence] = 1
                continue
            if not running or sequence.unread > 1:
                if room <= 0 or (not running and any(sequence.follows(each, each.cached + PAGE) for each in lenders)):
                    continue  # by the next pass it can borrow what another is about to read
                if not running and work and self.pool.free < pages_for(len(sequence.tokens)) + len(work):
                    room = 0  # it would only be evicted again, and those behind it must not jump the queue
                    continue
            if self._missing(sequence) > self.pool.free and not self._evict_for(sequence, sequences, work):
                break
            self._reserve(sequence)
            count = work[sequence] = min(sequence.unread, max(room, 1))
            room -= count if count > 1 else 0
            lenders += [sequence] * (count >= PAGE)
        return work

    def _evict_for(self, sequence: Sequence, sequences: list[Sequence], work: Container[Sequence]) -> bool:
        """Idle sequences give their pages up first, then the youngest. They are read again when their turn comes."""
        for each in reversed(dict.fromkeys([*sequences, *self._holders])):
            if each in self._holders and each is not sequence and each not in work:
                self.release(each)
                if self._missing(sequence) <= self.pool.free:
                    return True
        if not work:
            raise SophiaError(
                f"one sequence of {len(sequence.tokens)} tokens does not fit in free memory: "
                "lower the token budget, or free some"
            )
        return False

    def _missing(self, sequence: Sequence, more: int = 0) -> int:
        return pages_for(len(sequence.tokens) + more) - len(sequence.memory or ())

    def _reserve(self, sequence: Sequence) -> None:
        if sequence.memory is None:
            alike = (each for each in self._holders if each.tokens[0] == sequence.tokens[0])
            lender = max(alike, key=sequence.common_start, default=sequence)
            self._borrow(sequence, lender, sequence.common_start(lender))
        sequence.memory += self.pool.take(self._missing(sequence))

    def _borrow(self, sequence: Sequence, lender: Sequence, count: int) -> None:
        """Share the lender's full pages, and copy the one that both will write to."""
        full, rest = divmod(count, PAGE)
        sequence.memory = self.pool.share(lender.memory[:full]) if full else []
        if rest:
            sequence.memory += self.pool.take(1, like=lender.memory[full])
        sequence.cached = count
        self._holders[sequence] = None
