"""The default backend, over the model's own modules."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Sequence as Items
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch

from sophia_eval.engine.backend import POOLED_TOGETHER, Advance, Backend, Batch, Document, Load, Row
from sophia_eval.engine.model import Model
from sophia_eval.engine.native.reader import open_reader
from sophia_eval.engine.native.residual import Residuals
from sophia_eval.engine.native.runner import PassOutput, Runner, Session
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.engine.pooling import SpanPooler
from sophia_eval.engine.sampling import Ask, Chosen, choose
from sophia_eval.reasoning.states import Array
from sophia_eval.steering.controller import Patch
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
            yield _Batch(session, pools=bool(load.read))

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
    def __init__(self, session: Session, pools: bool) -> None:
        self._session, self._pools = session, pools

    def open(self, tokens: list[int], pooled_from: int, steered: bool) -> Row:
        sequence = Sequence(tokens, borrowable=(pooled_from if self._pools else len(tokens)) - 1)
        return _Row(self._session, sequence, SpanPooler(pooled_from, unit=True))

    def step(self, asks: Mapping[Any, Ask], advance: Advance) -> Mapping[Row, Chosen]:
        rows = {row.sequence: row for row in asks}
        outputs = self._session.step(list(rows), logits=True)
        advance(sum(rows[output.sequence].take(output) for output in outputs))
        logits = {rows[output.sequence]: output.values for output in outputs if not output.sequence.unread}
        return dict(zip(logits, choose(list(logits.values()), [asks[row] for row in logits]), strict=True))


class _Row:
    def __init__(self, session: Session, sequence: Sequence, pooler: SpanPooler) -> None:
        self.sequence = sequence
        self._session, self._pooler = session, pooler
        self._given, self._given_read = len(sequence.tokens), 0

    def take(self, output: PassOutput) -> int:
        """Returns how many more of the given tokens are now read."""
        if output.residuals is not None:
            self._pooler.feed(output.start, output.residuals)
        before, self._given_read = self._given_read, max(self._given_read, min(self.sequence.cached, self._given))
        return self._given_read - before

    def fork(self) -> Row:
        twin = copy.copy(self)
        twin.sequence, twin._pooler = self._session.fork(self.sequence), self._pooler.fork()
        return twin

    def extend(self, keep: int, tokens: Items[int], patch: Patch | None) -> None:
        self._session.truncate(self.sequence, keep)
        self.sequence.tokens += tokens[:-1]
        self.sequence.append(tokens[-1], patch)

    def cut(self, position: int) -> None:
        self._pooler.cut(position)

    def mean(self, span: int, layer: int) -> Array:
        return self._pooler.means[span][layer].cpu().numpy()

    def pooled(self, layers: int) -> Pooled:
        return self._pooler.pooled(layers)

    def close(self) -> None:
        self._session.release(self.sequence)
