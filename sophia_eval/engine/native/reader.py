"""Reading given text through a model and pooling it piece by piece: for the embedder, and for cached traces."""

import copy
from collections.abc import Iterator
from collections.abc import Sequence as Items
from contextlib import contextmanager

from sophia_eval.engine.backend import Advance, Document, add_to_windows
from sophia_eval.engine.native.runner import Runner, Session
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.engine.pooling import SpanPooler
from sophia_eval.steering.request import Pooled


class RunningText:
    """A head (the question) and the pieces after it.

    When the next piece would pass the window, a new window starts with the head again. Nothing is dropped.
    """

    def __init__(self, head: list[int], window: int, unit: bool) -> None:
        self.pooler = SpanPooler(0, unit)
        self.windows = 1
        self.head = head
        self.sequence = Sequence(head[:], borrowable=max(len(head) - 1, 0))
        self.offset = -len(head)  # from a position in the sequence to one in the pieces
        self._window = window
        self._queued: list[list[int]] = []  # the tokens of windows not yet begun
        self.length = 0
        self.pieces = 0
        self.skipped = 0

    def skip(self, tokens: list[int]) -> None:
        """Before any `add`: a piece that is only context, so that its cache may be borrowed from another text."""
        windows = [self.sequence.tokens]
        add_to_windows(windows, self.head, tokens, self._window)
        self.sequence, self.offset = Sequence(windows[-1], borrowable=len(windows[-1]) - 1), -len(windows[-1])
        self.skipped += 1

    def add(self, tokens: list[int]) -> None:
        windows = [self.sequence.tokens, *self._queued]
        add_to_windows(windows, self.head, tokens, self._window)
        self.windows += len(windows) - 1 - len(self._queued)
        self._queued = windows[1:]
        self.length += len(tokens)
        self.pieces += 1
        self.pooler.cut(self.length)

    def has_unread(self, session: Session) -> bool:
        """Moves to the next window when this one is read."""
        if not self.sequence.unread and self._queued:
            self.offset += len(self.sequence.tokens) - len(self.head)
            session.release(self.sequence)
            self.sequence = Sequence(self._queued.pop(0), max(len(self.head) - 1, 0))
        return len(self.pooler.means) < self.pieces and self.sequence.unread > 0

    def fork(self, session: Session) -> "RunningText":
        twin = copy.copy(self)
        twin.pooler, twin.sequence = self.pooler.fork(), session.fork(self.sequence)
        twin._queued = copy.deepcopy(self._queued)
        return twin


class Reader:
    """Pools a model's final hidden states (Eq. 4), or with `layers` its residuals there, scaled to unit length."""

    def __init__(self, runner: Runner, session: Session, window: int, layers: tuple[int, ...]) -> None:
        self.session = session
        self.tokenizer = runner.model.tokenizer
        self._window = window
        self._layers = layers

    def begin(self, head: list[int]) -> RunningText:
        return RunningText(head, self._window, unit=bool(self._layers))

    def room_for(self, texts: Items[RunningText]) -> int:
        """How many of these, from the first, its cache can hold at once. At least one."""
        return max(self.session.room_for([text.sequence for text in texts]), 1)

    def read(self, texts: list[RunningText], advance: Advance | None = None) -> None:
        """Pool every piece added so far. Only tokens that are new to a text's running cache go through the model."""
        while waiting := {each.sequence: each for each in texts if each.has_unread(self.session)}:
            passed = self.session.step(list(waiting), logits=False)
            vectors = passed.values if passed.residuals is None else passed.residuals
            for sequence, rows in zip(passed.sequences, vectors.split(passed.counts), strict=True):
                text, start = waiting[sequence], sequence.cached - len(rows)
                skip = max(len(text.head) - start, 0)
                if skip <= len(rows):
                    text.pooler.feed(start + skip + text.offset, rows[skip:].clone())
                    if advance:
                        advance(len(rows) - skip)

    def pool(self, documents: Items[Document], advance: Advance) -> list[Pooled]:
        texts = [self.begin(document.head) for document in documents]
        for text, document in zip(texts, documents, strict=True):
            for span in document.spans:
                text.add(span)
        self.read(texts, advance)
        for text in texts:
            self.session.release(text.sequence)
        return [text.pooler.pooled(windows=text.windows) for text in texts]


@contextmanager
def open_reader(
    runner: Runner, rows: int, share: float, window: int | None = None, layers: tuple[int, ...] = ()
) -> Iterator[Reader]:
    """A Reader with memory for up to `rows` texts at once, within a share of free memory."""
    window = min(window or runner.model.context, runner.model.context)
    with runner.session([window] * rows, share, read=layers) as session:
        yield Reader(runner, session, window, layers)
