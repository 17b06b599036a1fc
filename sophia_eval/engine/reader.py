"""Reading given text through a model and pooling it piece by piece: for the embedder, and for cached traces."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from sophia_eval.engine.residual import Residuals
from sophia_eval.engine.runner import Runner, Session
from sophia_eval.engine.sequence import Sequence
from sophia_eval.engine.tape import Tape
from sophia_eval.errors import SophiaError

_MEMORY_SHARE = 0.25


class Document:
    """A head (the question) and the pieces after it.

    When the next piece would pass the window, a new window starts with the head again. Nothing is dropped.
    """

    def __init__(self, head: list[int], window: int, unit: bool) -> None:
        if len(head) >= window:
            raise SophiaError(f"a question of {len(head)} tokens fills the window of {window}: use a longer context")
        self.tape = Tape(0, unit)
        self.windows = 1
        self.head = head
        self.sequence = Sequence(head[:], borrowable=max(len(head) - 1, 0))
        self.offset = -len(head)  # from a position in the sequence to one on the tape
        self._window = window
        self._queued: list[list[int]] = []  # the tokens of windows not yet begun
        self._length = 0
        self.pieces = 0

    def add(self, tokens: list[int]) -> None:
        room = self._window - len(self.head)
        for start in range(0, len(tokens), room):
            part = tokens[start : start + room]
            current = self._queued[-1] if self._queued else self.sequence.tokens
            if len(current) + len(part) > self._window:
                self._queued.append(self.head + part)
                self.windows += 1
            else:
                current.extend(part)
        self._length += len(tokens)
        self.pieces += 1
        self.tape.cut(self._length)

    def has_unread(self, session: Session) -> bool:
        """Moves to the next window when this one is read."""
        if not self.sequence.unread and self._queued:
            self.offset += len(self.sequence.tokens) - len(self.head)
            session.release(self.sequence)
            self.sequence = Sequence(self._queued.pop(0), self.sequence.borrowable)
        return len(self.tape.means) < self.pieces and self.sequence.unread > 0

    def fork(self, session: Session) -> "Document":
        twin = copy.copy(self)
        twin.tape, twin.sequence = self.tape.fork(), session.fork(self.sequence)
        twin._queued = copy.deepcopy(self._queued)
        return twin


class Reader:
    """Pools a model's final hidden states (Eq. 4), or with `layers` its residuals there, scaled to unit length."""

    def __init__(self, runner: Runner, session: Session, window: int, layers: tuple[int, ...]) -> None:
        self.session = session
        self.tokenizer = runner.model.tokenizer
        self._window = window
        self._layers = layers

    def document(self, head: list[int]) -> Document:
        return Document(head, self._window, unit=bool(self._layers))

    def read(self, documents: list[Document]) -> None:
        """Pool every piece added so far. Only tokens new to a document's running cache go through the model."""
        while waiting := {each.sequence: each for each in documents if each.has_unread(self.session)}:
            for fed in self.session.step(list(waiting), logits=False):
                document = waiting[fed.sequence]
                rows = fed.output if fed.residuals is None else fed.residuals
                skip = max(len(document.head) - fed.start, 0)
                if skip <= len(rows):
                    document.tape.feed(fed.start + skip + document.offset, rows[skip:])


@contextmanager
def reading(runner: Runner, rows: int, window: int | None = None, layers: tuple[int, ...] = ()) -> Iterator[Reader]:
    """A Reader with memory for up to `rows` documents at once."""
    window = min(window or runner.model.context, runner.model.context)
    with runner.session(Residuals(runner.model, read=layers), [window] * rows, _MEMORY_SHARE) as session:
        yield Reader(runner, session, window, layers)
