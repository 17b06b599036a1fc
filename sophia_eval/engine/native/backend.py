"""The default backend, over the model's own modules."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Sequence as Items
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from sophia_eval.engine.backend import POOLED_TOGETHER, Advance, Backend, Batch, Document, Load, Row
from sophia_eval.engine.model import Model
from sophia_eval.engine.native.drafts import Drafter, Odds
from sophia_eval.engine.native.reader import open_reader
from sophia_eval.engine.native.residual import Residuals
from sophia_eval.engine.native.runner import PassOutput, Runner, Session
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.engine.pooling import SpanPooler
from sophia_eval.engine.sampling import Ask, Chosen, choose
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
        residuals = Residuals(self.model, load.patched, load.read)
        with self.runner.session(residuals, [load.longest] * load.rows, share) as session:
            yield _Batch(session, pools=bool(load.read), drafts=self.runner.on_own_loops)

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
    def __init__(self, session: Session, pools: bool, drafts: bool) -> None:
        self._session, self._pools, self._drafts = session, pools, drafts
        self._odds = Odds()

    def open(self, tokens: list[int], pooled_from: int, steered: bool, expected: Items[int] = ()) -> Row:
        sequence = Sequence(tokens, borrowable=(pooled_from if self._pools else len(tokens)) - 1)
        return _Row(self._session, sequence, SpanPooler(pooled_from, unit=True), Drafter(self._odds, tokens, expected))

    def step(self, asks: Mapping[Any, Ask], advance: Advance) -> Mapping[Row, Chosen]:
        if not any(row.ready for row in asks):
            for row, ask in asks.items() if self._drafts else ():
                row.sequence.draft = row.drafter.draft(len(asks), ask.room)
            rows = {row.sequence: row for row in asks}
            advance(sum(rows[output.sequence].take(output) for output in self._session.step(list(rows), logits=True)))
        ready = [row for row in asks if row.ready]
        return dict(zip(ready, choose([row.logits for row in ready], [asks[row] for row in ready]), strict=True))


class _Row:
    """Its sequence may run ahead of it, by a draft. Nothing of a drafted token is used before `extend` brings it."""

    def __init__(self, session: Session, sequence: Sequence, pooler: SpanPooler, drafter: Drafter) -> None:
        self.sequence, self.drafter = sequence, drafter
        self._session, self._pooler = session, pooler
        self._length = self._given = len(sequence.tokens)
        self._given_read = 0
        self._output: PassOutput | None = None  # of the pass that read its last token

    @property
    def ready(self) -> bool:
        return self._output is not None

    @property
    def logits(self) -> Tensor:
        assert self._output
        return self._output.values[self._length - 1 - len(self.sequence.tokens)]

    def take(self, output: PassOutput) -> int:
        """Returns how many more of the given tokens are now read."""
        self._output = None if self.sequence.unread else output
        self._pool(output, output.start)
        before, self._given_read = self._given_read, max(self._given_read, min(self.sequence.cached, self._given))
        return self._given_read - before

    def fork(self) -> Row:
        twin = copy.copy(self)
        twin.sequence, twin._pooler = self._session.fork(self.sequence), self._pooler.fork()
        twin.drafter = self.drafter.fork()
        return twin

    def extend(self, keep: int, tokens: Items[int], patch: Patch | None) -> None:
        sequence, follows = self.sequence, keep == self._length
        self.drafter.extend(keep, tokens)
        self._length = keep + len(tokens)
        if self._output and follows and sequence.tokens[keep:][:1] == tokens and sequence.patches.get(keep) is patch:
            self._pool(self._output, keep)
            return
        self._output = None
        self._pooler.rewind(keep)
        self._session.truncate(sequence, keep)
        sequence.tokens += tokens[:-1]
        sequence.append(tokens[-1], patch)

    def _pool(self, output: PassOutput, start: int) -> None:
        if output.residuals is not None:
            self._pooler.feed(start, output.residuals[start - output.start : self._length - output.start])

    def cut(self, position: int) -> None:
        self._pooler.cut(position)

    def mean(self, span: int, layer: int) -> Array:
        return self._pooler.means[span][layer].cpu().numpy()

    def pooled(self, layers: int) -> Pooled:
        return self._pooler.pooled(layers)

    def close(self) -> None:
        self._session.release(self.sequence)
