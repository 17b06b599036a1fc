"""Guessing a row's next tokens from text that it is repeating, so that one pass can read many of them.

A guess decides nothing. It only puts logits at hand early, which are used if the rollout takes the same token.
"""

from collections import Counter
from collections.abc import Sequence

LONGEST = 48  # tokens in a draft
_MOST = 256  # drafted tokens in a pass: linear layers get no faster past this, and each token has logits to keep
_OVERHEAD = 10  # what a pass costs besides its tokens, in tokens: reading the weights, and Python
_CUES = (8, 4, 2)  # how many of the last tokens are looked up, the surest first


class Odds:
    """How often a guess has held in this batch, by how long the match behind it was."""

    def __init__(self) -> None:
        self._held: Counter[int] = Counter()
        self._made: Counter[int] = Counter()

    def note(self, matched: int, held: bool) -> None:
        self._made[matched.bit_length()] += 1
        self._held[matched.bit_length()] += held

    def worth_drafting(self, matched: int, rows: int) -> int:
        """A right token saves its row's share of the overhead, and a wrong one costs a token."""
        chance, most = 1.0, min(LONGEST, _MOST // rows)
        for count in range(most):
            kind = (matched + count).bit_length()
            chance *= (self._held[kind] + 1) / (self._made[kind] + 2)
            if chance * _OVERHEAD / rows < 1 - chance:
                return count
        return most


class Drafter:
    """A row's tokens, and a place in them, in a sibling's or in an expected text, where the same ones were seen."""

    def __init__(self, odds: Odds, tokens: Sequence[int], expected: Sequence[int] = ()) -> None:
        self._odds = odds
        self._tokens: list[int] = []
        self._after: dict[int, int] = {}  # from the hash of a cue to the place of the token that last followed it
        self._family = [self, Drafter(odds, expected)] if expected else [self]
        self._source, self._place, self._matched = self, 0, 0
        for token in tokens:
            self._add(token)

    def fork(self) -> "Drafter":
        twin = Drafter(self._odds, ())
        twin._tokens, twin._family = self._tokens[:], self._family
        twin._source, twin._place, twin._matched = self._source, self._place, self._matched
        self._family.append(twin)
        return twin

    def extend(self, keep: int, tokens: Sequence[int]) -> None:
        del self._tokens[keep:]
        for token in tokens:
            guess = self._ahead(1)
            if guess:
                self._odds.note(self._matched, guess == [token])
            self._add(token)
            self._place, self._matched = self._place + 1, self._matched + 1 if guess == [token] else 0
            self._look_up()

    def draft(self, rows: int, room: int) -> list[int]:
        """As many tokens as pay in a pass of so many rows, and no more than `room`."""
        return self._ahead(min(self._odds.worth_drafting(self._matched, rows), room))

    def _ahead(self, count: int) -> list[int]:
        found = self._source._tokens[self._place : self._place + count] if self._matched else []
        return (found * count)[:count] if self._source is self else found  # its own end leads round the loop again

    def _add(self, token: int) -> None:
        for size in _CUES:
            self._after[hash(tuple(self._tokens[-size:]))] = len(self._tokens)
        self._tokens.append(token)

    def _look_up(self) -> None:
        """Move to a longer match, if there is one."""
        for size in _CUES:
            if size <= self._matched:
                return
            cue = hash(tuple(self._tokens[-size:]))
            for text in (self, *self._family):
                if cue in text._after:
                    self._source, self._place, self._matched = text, text._after[cue], size
                    return
