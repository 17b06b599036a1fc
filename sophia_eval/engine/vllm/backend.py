"""`engine=vllm`. vLLM starts when it is first needed, since its hooks must be there before it compiles."""

import gc
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

from sophia_eval.engine.backend import POOLED_TOGETHER, Advance, Backend, Batch, Document, Load, add_to_windows
from sophia_eval.engine.model import Served
from sophia_eval.engine.sampling import Ask
from sophia_eval.engine.vllm.driver import Driver
from sophia_eval.engine.vllm.proof import prove_steering
from sophia_eval.engine.vllm.start import start
from sophia_eval.steering.arms import Sampling
from sophia_eval.steering.request import Pooled
from sophia_eval.steering.turn import Draw

_LINES = 256
_GREEDY = Ask([Draw(Sampling())])


class VllmBackend(Backend):
    model: Served

    def __init__(self, model: Served, batch_size: int | None = None) -> None:
        self.model = model
        self.batch_size = batch_size or model.arguments.get("max_num_seqs") or _LINES
        self.llm: Any = None
        self._shares_device = False
        self._patched: list[int] = []
        self._read: list[int] = []

    @contextmanager
    def batch(self, load: Load, share: float) -> Iterator[Batch]:
        with closing(self._driver(load.patched, load.read)) as driver:
            driver.require_room(load.longest)
            yield driver

    def pool(
        self, documents: Iterable[Document], layers: tuple[int, ...], window: int | None, advance: Advance
    ) -> Iterator[Pooled]:
        assert layers, "an embedder runs on the native backend"
        waiting, size = iter(documents), min(window or self.model.context, self.model.context - 1)
        with closing(self._driver((), layers)) as driver:
            while group := list(islice(waiting, POOLED_TOGETHER)):
                yield from _pool(driver, group, len(layers), size)
                advance(sum(len(span) for document in group for span in document.spans))

    def expect(self, patched: Sequence[int], read: Sequence[int]) -> None:
        layers = sorted({*self._patched, *patched}), sorted({*self._read, *read})
        if layers != (self._patched, self._read):
            self._patched, self._read = layers
            self.stop()

    def make_room(self) -> None:
        if not self._shares_device:
            self._shares_device = True
            self.stop()

    def _driver(self, patched: Sequence[int], read: Sequence[int]) -> Driver:
        self.expect(patched, read)
        if self.llm is None:
            llm = start(self.model, self._patched, self._read, self._shares_device)
            prove_steering(llm, self.model, self._patched, self._read)
            self.llm = llm
        return Driver(self.llm, [self._read.index(layer) for layer in read])

    def stop(self) -> None:
        """Give its devices back."""
        if self.llm is not None:
            self.llm.llm_engine.engine_core.shutdown()
            self.llm = None
            gc.collect()


def _pool(driver: Driver, documents: Sequence[Document], layers: int, size: int) -> list[Pooled]:
    windows = {}
    for document in documents:
        row = driver.open([], len(document.head), steered=False)
        windows[row] = [document.head[:]]
        for span in document.spans:
            add_to_windows(windows[row], document.head, span, size)
        for end in accumulate(map(len, document.spans)):
            row.cut(len(document.head) + end)
    for turn in range(max(map(len, windows.values()))):
        reading = []
        for (row, own), document in zip(windows.items(), documents, strict=True):
            if turn < len(own):
                row.tokens, row.salt, head = own[turn], uuid.uuid4().hex, len(document.head)  # none may be cached
                driver.tell("window", row.number, head, sum(len(each) - head for each in own[:turn]))
                reading.append(row)
        while reading:
            done = driver.step(dict.fromkeys(reading, _GREEDY), lambda tokens: None)
            reading = [row for row in reading if row not in done]
            for row in windows.keys() & done.keys():
                driver.withdraw(row)
    pooled = [replace(row.pooled(layers), windows=len(own)) for row, own in windows.items()]
    for row in windows:
        row.close()
    return pooled
