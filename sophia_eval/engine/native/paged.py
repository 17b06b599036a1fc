"""The fast path: many sequences in one pass, over the paged cache."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from sophia_eval.engine.model import Model
from sophia_eval.engine.native import attention
from sophia_eval.engine.native.pages import PAGE, LayerShape, Pool, Span, pages_for, pages_that_fit
from sophia_eval.engine.native.residual import Residuals
from sophia_eval.engine.native.sequence import Passed, Sequence
from sophia_eval.errors import SophiaError

_PREFILL_TOKENS = 768  # a pass takes no more than this of prompts, which bounds its activations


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


class Paged:
    """Decides who gets memory, oldest first, and runs their next tokens together."""

    def __init__(
        self, model: Model, layers: list[LayerShape], residuals: Residuals, lengths: list[int], share: float
    ) -> None:
        size = min(sum(pages_for(length) + 1 for length in lengths), pages_that_fit(layers, share))
        self.pool = Pool(layers, size)
        self.network: Any = model.network
        self._model = model
        self._layers = layers
        self._residuals = residuals
        self._holders: dict[Sequence, None] = {}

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
        work = self._schedule(sequences)
        drafted = {each: self._take_draft(each) if count == each.unread else 0 for each, count in work}
        work = sorted(((each, count + drafted[each]) for each, count in work), key=lambda job: job[1])
        spans = [Span(each.memory, each.cached, each.cached + count) for each, count in work]
        places = [(each, at) for each, count in work for at in range(each.cached, each.cached + count)]
        device = self._model.device
        inputs = {
            "input_ids": torch.tensor([[each.tokens[at] for each, at in places]], device=device),
            "position_ids": torch.tensor([[at for _, at in places]], device=device),
            "sophia_pass": attention.Pass(spans, self._layers, self.pool),
            "use_cache": False,
        }
        self._residuals.begin([each.patches.get(at) for each, at in places])
        if logits:
            # A list, and no tensor: the last layer may be on another device than the inputs. 0 keeps all.
            sizes, ends = [drafted[each] + 1 for each, _ in work], accumulate(count for _, count in work)
            kept = [at for size, end in zip(sizes, ends, strict=True) for at in range(end - size, end)]
            last = 0 if len(kept) == len(places) else kept
            output = (self._model.network if last else self.network)(**inputs, logits_to_keep=last).logits[0]
        else:
            sizes, output = [count for _, count in work], self._model.decoder(**inputs)[0][0]
        return work, output.split(sizes), self._residuals.end()

    def _take_draft(self, sequence: Sequence) -> int:
        """Under the last token's patch, and only into pages that nobody else needs in this pass."""
        draft, patch = sequence.draft, sequence.patches.get(len(sequence.tokens) - 1)
        if self._missing(sequence, len(draft)) > self.pool.free:
            return 0
        for token in draft:
            sequence.append(token, patch)
        self._reserve(sequence)
        return len(draft)

    def _schedule(self, sequences: list[Sequence]) -> list[tuple[Sequence, int]]:
        work: list[tuple[Sequence, int]] = []
        room = _PREFILL_TOKENS
        # Idle sequences give their pages up first, then the youngest. They are read again when their turn comes.
        spare = [each for each in dict.fromkeys([*sequences, *self._holders]) if each in self._holders]
        for sequence in sequences:
            running = sequence.memory is not None
            if not running or sequence.unread > 1:
                if room <= 0:
                    continue
                if not running and work and self.pool.free < pages_for(len(sequence.tokens)) + len(work):
                    room = 0  # it would only be evicted again, and those behind it must not jump the queue
                    continue
            if running:
                spare.remove(sequence)
            while self._missing(sequence) > self.pool.free and spare:
                self.release(spare.pop())
            if self._missing(sequence) > self.pool.free:
                if not work:
                    raise SophiaError(
                        f"one sequence of {len(sequence.tokens)} tokens does not fit in free memory: "
                        "lower the token budget, or free some"
                    )
                break
            self._reserve(sequence)
            count = min(sequence.unread, max(room, 1))
            room -= count if count > 1 else 0
            work.append((sequence, count))
        return work

    def _missing(self, sequence: Sequence, more: int = 0) -> int:
        return pages_for(len(sequence.tokens) + more) - len(sequence.memory or ())

    def _reserve(self, sequence: Sequence) -> None:
        if sequence.memory is None:
            lender = max(self._holders, key=sequence.common_start, default=sequence)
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
