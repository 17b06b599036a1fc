"""`engine=vllm`. vLLM starts when it is first needed, since its hooks must be there before it compiles."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

import numpy as np

from sophia_eval.engine.backend import POOLED_TOGETHER, Advance, Backend, Batch, Document, Load, Row, add_to_windows
from sophia_eval.engine.model import Served
from sophia_eval.engine.sampling import Ask, Chosen
from sophia_eval.engine.vllm.driver import Driver
from sophia_eval.engine.vllm.start import start
from sophia_eval.errors import SophiaError
from sophia_eval.steering.arms import Sampling
from sophia_eval.steering.policy import Patch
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
        self._patched: list[int] = []
        self._read: list[int] = []

    @contextmanager
    def batch(self, load: Load, share: float) -> Iterator[Batch]:
        with closing(self._driver(load.patched, load.read)) as driver:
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

    def _driver(self, patched: Sequence[int], read: Sequence[int]) -> Driver:
        self.expect(patched, read)
        if self.llm is None:
            llm = start(self.model, self._patched, self._read)
            _prove_steering(llm, self.model, self._patched, self._read)
            self.llm = llm
        return Driver(self.llm, [self._read.index(layer) for layer in read])

    def stop(self) -> None:
        """Give its devices back."""
        if self.llm is not None:
            self.llm.llm_engine.engine_core.shutdown()
            self.llm = None
            gc.collect()


def _finish(driver: Driver, rows: Sequence[Row], ask: Ask) -> list[Chosen]:
    """Step until each row has been read."""
    chosen: dict[Row, Chosen] = {}
    while waiting := [row for row in rows if row not in chosen]:
        for row, found in driver.step(dict.fromkeys(waiting, ask), lambda tokens: None).items():
            chosen[row] = found
            driver.withdraw(row)  # type: ignore[arg-type]
    return [chosen[row] for row in rows]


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
                row.tokens, head = own[turn], len(document.head)
                driver.tell("window", row.number, head, sum(len(each) - head for each in own[:turn]))
                reading.append(row)
        _finish(driver, reading, _GREEDY)
    pooled = [replace(row.pooled(layers), windows=len(own)) for row, own in windows.items()]
    for row in windows:
        row.close()
    return pooled


def _prove_steering(llm: Any, model: Served, patched: Sequence[int], read: Sequence[int]) -> None:
    """A patch on any one layer must move its own row's output, and residuals must arrive. Else a hook is not run."""
    text, width = model.tokenizer.encode("So we add 2 and 3.")[:6], model.config.hidden_size
    offsets = np.random.default_rng(0).standard_normal((1, width), np.float32) * np.float32(4 / width**0.5)
    with closing(Driver(llm, list(range(len(read))))) as driver:
        rows = [driver.open(text[:], 0, steered=True) for _ in range(len(patched) + 2)]
        for row, layer in zip(rows[1:-1], patched, strict=True):
            row.extend(len(text) - 1, text[-1:], Patch((layer,), offsets))
        try:
            plain, *steered, again = np.log(
                [each.probability + 1e-30 for each in _finish(driver, rows, replace(_GREEDY, weighs=True))]
            )
        except KeyError:
            raise _unsteered(model, "its logits do not pass through our hook") from None
        if any(abs(each - plain) <= 2 * abs(again - plain) for each in steered):
            raise _unsteered(model, "a patch does not move its output")
        if read:
            rows[0].cut(len(text))
            if not np.abs(rows[0].pooled(len(read)).means).sum(-1).all():
                raise _unsteered(model, "its residuals cannot be read")
        for row in rows:
            row.close()


def _unsteered(model: Served, why: str) -> SophiaError:
    return SophiaError(f"cannot steer {model.name} under vLLM, since {why}: use the native engine")
