"""What runs a model. `collect`, calibration and `run` all go through this, and hold no steering logic of their own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from sophia_eval.steering.request import Pooled, Request, Result

Advance = Callable[[int], object]  # is told how many more tokens are done

# Documents are read in fixed groups, so that a resumed pass does the same arithmetic as an unbroken one.
POOLED_TOGETHER = 8


@dataclass(frozen=True)
class Document:
    """Given text: a head (the question), and the spans after it that are each pooled into one vector."""

    head: list[int]
    spans: list[list[int]]


class Backend(Protocol):
    def generate(self, requests: Sequence[Request], advance: Advance) -> Iterator[Result]:
        """Drive a `Rollout` for each request, and give every arm's result as it ends."""

    def pool(
        self, documents: Iterable[Document], layers: tuple[int, ...], window: int | None, advance: Advance
    ) -> Iterator[Pooled]:
        """In the documents' order: the residuals on these layers, or with none the final hidden states (Eq. 4).

        When the next span would pass the window or the model's context, a new window starts with the head again.
        """
