"""What runs a model. `collect`, calibration and `run` all go through this, and hold no steering logic of their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from sophia_eval.engine.model import Model
from sophia_eval.engine.sampling import Ask, Chosen
from sophia_eval.errors import SophiaError
from sophia_eval.reasoning.states import Array
from sophia_eval.steering.policy import Patch
from sophia_eval.steering.request import Pooled

Advance = Callable[[int], object]  # is told how many more tokens are done

# Documents are read in fixed groups, so that a resumed pass does the same arithmetic as an unbroken one.
POOLED_TOGETHER = 8


@dataclass(frozen=True)
class Document:
    """Given text: a head (the question), and the spans after it that are each pooled into one vector."""

    head: list[int]
    spans: list[list[int]]


@dataclass(frozen=True)
class Load:
    """What one call of `generate` will ask of a backend."""

    patched: tuple[int, ...]  # layers
    read: tuple[int, ...]
    rows: int  # at most, at once
    longest: int  # tokens in a row


class Row(Protocol):
    """A run of tokens in the target model, with the patch at each. Positions count from the start of the prompt."""

    @property
    def ready(self) -> bool:
        """Whether its next logits are at hand, because its last token was drafted and has been read already."""

    def fork(self) -> "Row": ...

    def extend(self, keep: int, tokens: Sequence[int], patch: Patch | None) -> None:
        """Drop all past the first `keep` tokens, and add these. The last is to be read under the patch."""

    def cut(self, position: int) -> None:
        """End a span of pooled residuals before this position."""

    def mean(self, span: int, layer: int) -> Array:
        """A span's mean unit residual. `layer` is a place among those read."""

    def pooled(self, layers: int) -> Pooled:
        """All its spans, on the first so many layers read."""

    def close(self) -> None: ...


class Batch(Protocol):
    """The rows that are being decoded."""

    def open(self, tokens: list[int], pooled_from: int, steered: bool, expected: Sequence[int] = ()) -> Row:
        """`steered` says whether the row, or a fork of it, may ever get a patch. `expected` is text to draft from."""

    def step(self, asks: Mapping[Row, Ask], advance: Advance) -> Mapping[Row, Chosen]:
        """One pass, unless the rows are ready. Those that have more to read, or wait for memory, get no token yet."""


class Backend(ABC):
    """`batch_size` is the most lines of text to start at once."""

    model: Model
    batch_size: int

    @abstractmethod
    def batch(self, load: Load, share: float) -> AbstractContextManager[Batch]:
        """`share` is the part of free memory that its cache may take."""

    @abstractmethod
    def pool(
        self, documents: Iterable[Document], layers: tuple[int, ...], window: int | None, advance: Advance
    ) -> Iterator[Pooled]:
        """In the documents' order: the residuals on these layers, or with none the final hidden states (Eq. 4).

        When the next span would pass the window or the model's context, a new window starts with the head again.
        """

    def expect(self, patched: Sequence[int], read: Sequence[int]) -> None:  # noqa: B027
        """Layers that later calls will need, for a backend that would otherwise have to start again."""

    def make_room(self) -> None:  # noqa: B027
        """An embedder is about to join it, for a backend that would otherwise hold all memory."""

    @property
    def bytes_a_token(self) -> int:
        """Of a cache that shares free memory with the embedder's."""
        return 0


def add_to_windows(windows: list[list[int]], head: list[int], tokens: list[int], size: int) -> None:
    """Put a span into the last window, or where it does not fit, after the head in new ones. Nothing is dropped."""
    if len(head) >= size:
        raise SophiaError(f"a question of {len(head)} tokens fills the window of {size}: use a longer context")
    room = size - len(head)
    for start in range(0, len(tokens), room):
        part = tokens[start : start + room]
        if len(windows[-1]) + len(part) > size:
            windows.append(head + part)
        else:
            windows[-1].extend(part)
