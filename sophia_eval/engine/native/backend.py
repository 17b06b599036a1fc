"""The default backend, over the model's own modules."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Sequence as Items
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from sophia_eval.engine.backend import POOLED_TOGETHER, Advance, Backend, Batch, Document, Load, Row
from sophia_eval.engine.model import Model
from sophia_eval.engine.native.drafts import Drafter, Odds
from sophia_eval.engine.native.reader import open_reader
from sophia_eval.engine.native.runner import Runner, Session
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.engine.pooling import DETACH_EVERY, SpanPooler
from sophia_eval.engine.sampling import Ask, Chosen, choose, likeliest
from sophia_eval.reasoning.states import Array
from sophia_eval.steering.policy import Patch
from sophia_eval.steering.request import Pooled

# Past these, linear layers get no faster. Free memory and the rows' real lengths decide how many of them run.
_CPU_ROWS = 128
_GPU_ROWS = 256
_READING_SHARE = 0.25  # of free memory


class NativeBackend(Backend):
    def __init__(self, model: Model, batch_size: int | None = None, compile: bool = False) -> None:
        self.model = model
        self.runner = Runner(model, compile)
        self.batch_size = batch_size or (_CPU_ROWS if model.device.type == "cpu" else _GPU_ROWS)

    @property
    def bytes_a_token(self) -> int:
        return self.runner.bytes_a_token

    @contextmanager
    def batch(self, load: Load, share: float) -> Iterator[Batch]:
        with self.runner.session([load.longest] * load.rows, share, load.patched, load.read) as session:
            yield _Batch(session, bool(load.read), self.runner.drafts, self.runner.runs_ahead)

    def pool(
        self, documents: Iterable[Document], layers: tuple[int, ...], window: int | None, advance: Advance
    ) -> Iterator[Pooled]:
        waiting = iter(documents)
        with open_reader(self.runner, POOLED_TOGETHER, _READING_SHARE, window, layers) as reader:
            while group := list(islice(waiting, POOLED_TOGETHER)):
                with torch.inference_mode():
                    pooled = reader.pool(group, advance)
                yield from pooled


class _Batch:
    def __init__(self, session: Session, pools: bool, drafts: bool, runs_ahead: bool) -> None:
        self.session, self.pools, self._runs_ahead = session, pools, runs_ahead
        self.rows: dict[Sequence, _Row] = {}  # all that are open, the oldest first
        self._odds = Odds() if drafts else None
        self._passes = 0

    def open(self, tokens: list[int], pooled_from: int, steered: bool, expected: Items[int] = ()) -> Row:
        sequence = Sequence(tokens, borrowable=(pooled_from if self.pools else len(tokens)) - 1)
        drafter = Drafter(self._odds, tokens, expected) if self._odds else None
        return self.rows.setdefault(sequence, _Row(self, sequence, SpanPooler(pooled_from, unit=True), drafter))

    def step(self, asks: Mapping[Any, Ask], advance: Advance) -> Mapping[Row, Chosen]:
        if not any(row.ready for row in asks):
            for row, ask in asks.items() if self._odds else ():
                row.sequence.draft = row.drafter.draft(len(asks), ask.room)
            advance(self._read([row.sequence for row in asks]))
        chosen, special = dict[Row, Chosen](), list[_Row]()
        for row, ask in asks.items():
            if row.ready and ask.is_plain:
                chosen[row] = Chosen([row.logits.likeliest[row.place]] * len(ask.draws))
            elif row.ready:
                special.append(row)
        made = choose([row.logits.rows[row.place] for row in special], [asks[row] for row in special])
        chosen.update(zip(special, made, strict=True))
        if chosen and self._runs_ahead:
            self._run_ahead({row: found.tokens[0] for row, found in chosen.items() if asks[row].room}, advance)
        return chosen

    def _run_ahead(self, tokens: Mapping[Any, int], advance: Advance) -> None:
        """Start the next pass now, so that the device works while the host looks at these tokens.

        Each is read as a draft. A row whose gate then changes its patch or its text is read again in the pass after.
        """
        for row, token in tokens.items():
            row.sequence.append(token, row.sequence.newest_patch)
            row.ready = False
        if unread := [sequence for sequence in self.rows if sequence.unread]:
            advance(self._read(unread))

    def _read(self, sequences: list[Sequence]) -> int:
        """One pass. Returns how many more of the given tokens are now read."""
        passed, self._passes = self.session.step(sequences, logits=True), self._passes + 1
        for row in self.rows.values() if self.pools and not self._passes % DETACH_EVERY else ():
            row.pooler.detach()
        # A row that runs ahead may keep its logits past the next pass, which writes to the same static buffer.
        logits, end, given = _Logits(passed.values.clone() if self._runs_ahead else passed.values), 0, 0
        residuals = [None] * len(passed.counts) if passed.residuals is None else passed.residuals.split(passed.counts)
        for sequence, size, rows in zip(passed.sequences, passed.sizes, residuals, strict=True):
            end += size
            given += self.rows[sequence].take(logits, end - 1, rows)
        return given


class _Logits:
    """Those of one pass. All rows share the work of finding the likeliest tokens."""

    def __init__(self, values: Tensor) -> None:
        self._values = values

    @cached_property
    def likeliest(self) -> list[int]:
        return likeliest(self._values)

    @cached_property
    def rows(self) -> tuple[Tensor, ...]:
        return self._values.unbind()


class _Row:
    """Its sequence may run ahead of it, by a draft. Nothing of a drafted token is used before `extend` brings it."""

    def __init__(self, batch: _Batch, sequence: Sequence, pooler: SpanPooler, drafter: Drafter | None) -> None:
        self.sequence, self.pooler, self.drafter = sequence, pooler, drafter
        self.ready = False
        self.logits: Any = None  # while it is ready: those of the pass that read its last token,
        self.place = 0  # and that token's place among them
        self._batch = batch
        self._length = self._given = self._given_unread = len(sequence.tokens)
        self._residuals: Tensor | None = None  # of the last tokens that its sequence has read

    def take(self, logits: _Logits, last: int, residuals: Tensor | None) -> int:
        """`last` is the place of the last logits that are its own. Returns how many more given tokens are now read."""
        sequence = self.sequence
        ahead = sequence.cached - self._length
        if sequence.cached == len(sequence.tokens):
            self.ready, self.logits, self.place = True, logits, last - ahead
        if residuals is not None:
            self._residuals = residuals if ahead > 0 else None
            self.pooler.feed(sequence.cached - residuals.shape[0], residuals[:-ahead] if ahead > 0 else residuals)
        if not self._given_unread:
            return 0
        before, self._given_unread = self._given_unread, min(self._given_unread, max(self._given - sequence.cached, 0))
        return before - self._given_unread

    def fork(self) -> Row:
        twin = copy.copy(self)
        twin.sequence, twin.pooler = self._batch.session.fork(self.sequence), self.pooler.fork()
        twin.drafter = self.drafter and self.drafter.fork()
        return self._batch.rows.setdefault(twin.sequence, twin)

    def extend(self, keep: int, tokens: Items[int], patch: Patch | None) -> None:
        sequence, follows = self.sequence, keep == self._length
        self._length = keep + len(tokens)
        if self.drafter:
            self.drafter.extend(keep, tokens)
        if keep < len(sequence.tokens):
            drafted = follows and self.ready and sequence.tokens[keep : keep + 1] == tokens
            if drafted and sequence.patches.get(keep) is patch:
                self.place += 1
                if self._residuals is not None:
                    self.pooler.feed(keep, self._residuals[keep - len(sequence.tokens)][None])
                return
            self.pooler.rewind(keep)
            self._batch.session.truncate(sequence, keep)
        sequence.tokens += tokens
        if patch:
            sequence.patches[self._length - 1] = patch
        self.ready, self.logits, self._residuals = False, None, None

    def cut(self, position: int) -> None:
        self.pooler.cut(position)

    def mean(self, span: int, layer: int) -> Array:
        return self.pooler.means[span][layer].cpu().numpy()

    def pooled(self, layers: int) -> Pooled:
        return self.pooler.pooled(layers)

    def close(self) -> None:
        self._batch.session.release(self.sequence)
        del self._batch.rows[self.sequence]
