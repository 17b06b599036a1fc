"""A run of tokens on its way through a model. Plain data: the KV cache keeps the tensors."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from sophia_eval.steering.policy import Patch


@dataclass(eq=False, slots=True)
class Sequence:
    """Holds all that is needed to rebuild its cache, so that it can give its memory up and wait."""

    tokens: list[int]
    borrowable: int = 0  # leading positions whose outputs nobody reads: their cache may come from another sequence
    patches: dict[int, Patch] = field(default_factory=dict)  # by position
    cached: int = 0  # positions that the model has read
    draft: list[int] = field(default_factory=list)  # joins `tokens` in the next pass, if the cache can take it
    memory: Any = None  # the cache's handle on their keys and values

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def newest_patch(self) -> Patch | None:
        return self.patches.get(len(self.tokens) - 1)

    def append(self, token: int, patch: Patch | None) -> None:
        if patch:
            self.patches[len(self.tokens)] = patch
        self.tokens.append(token)

    def twin(self) -> "Sequence":
        """The same tokens and patches, with nothing cached."""
        return Sequence(self.tokens[:], self.borrowable, dict(self.patches))

    def follows(self, other: "Sequence", end: int) -> bool:
        """Whether it could borrow this many positions, once the other has read them."""
        return end <= min(self.borrowable, next(iter(other.patches), end)) and self.tokens[:end] == other.tokens[:end]

    def common_start(self, other: "Sequence") -> int:
        """How many leading positions of the other's cache this sequence could use."""
        limit = min(self.borrowable, other.cached, next(iter(other.patches), other.cached))
        return next((at for at in range(limit) if self.tokens[at] != other.tokens[at]), limit)


class Passed(NamedTuple):
    """What one forward pass gave. Each sequence's `cached` has already moved past the tokens that it read."""

    sequences: list[Sequence]
    counts: list[int]  # of the tokens that each read
    values: Tensor  # the logits of each one's last token and of any draft after it, or every token's final hidden state
    sizes: list[int]  # how many rows of `values` each has
    residuals: Tensor | None  # [token, layer read, width]
