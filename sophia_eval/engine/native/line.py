"""A rollout together with what this engine keeps for it: its cache, its pooled residuals and its embedder's text."""

import copy
from collections import defaultdict
from collections.abc import Hashable
from collections.abc import Sequence as Items
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from sophia_eval.bank.recipes import Signal
from sophia_eval.engine.native.pooling import SpanPooler
from sophia_eval.engine.native.reader import Reader
from sophia_eval.engine.native.runner import PassOutput, Session
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.reasoning.states import Array
from sophia_eval.steering.request import Result
from sophia_eval.steering.rollout import Rollout
from sophia_eval.steering.turn import Decision, Need

Key = TypeVar("Key", bound=Hashable)


class Line:
    def __init__(
        self, rollout: Rollout, session: Session, embedder: Reader | None, layers_read: tuple[int, ...]
    ) -> None:
        request = rollout.request
        self.rollout = rollout
        # The newest token joins the sequence only once its patch is known.
        self.sequence = Sequence(request.prompt + request.prefix[:-1], borrowable=len(request.prompt) - 1)
        self.logits: Tensor | None = None  # set for a turn in which the model has read all of the sequence
        self.text = embedder and embedder.begin(embedder.tokenizer.encode(request.question, special=True))
        self._session, self._embedder, self._layers_read = session, embedder, layers_read
        self._pooler = SpanPooler(len(request.prompt), unit=True) if layers_read else None
        self._needs: list[Need] = []
        self._given_read = 0
        self._note(rollout.needs())

    def take(self, output: PassOutput) -> int:
        """Returns how many more of the given tokens are now read."""
        if self._pooler and output.residuals is not None:
            self._pooler.feed(output.start, output.residuals)
        self.logits = None if self.sequence.unread else output.values
        request, before = self.rollout.request, self._given_read
        self._given_read = max(before, min(self.sequence.cached, len(request.prompt) + len(request.prefix)))
        return self._given_read - before

    def part(self, keys: Items[Key]) -> list[tuple[Key, "Line"]]:
        """Fork the arms whose keys differ. This line keeps the first."""
        groups: dict[Key, list[int]] = defaultdict(list)
        for key, arm in zip(keys, self.rollout.arms, strict=True):
            groups[key].append(arm)
        return list(zip(groups, [self, *map(self._fork, list(groups.values())[1:])], strict=True))

    def push(self, token: int) -> None:
        self._note(self.rollout.push(token))

    def decide(self) -> list[Decision]:
        """Once the embedder has read this line's new steps."""
        needs, self._needs = self._needs, []
        return self.rollout.decide({need: self._signal(need) for need in needs})

    def follow(self, decision: Decision) -> None:
        """Apply a decision, and queue the newest token for the next pass."""
        rollout, self.logits = self.rollout, None
        self._note(rollout.apply(decision))
        if not rollout.ending:
            self._session.truncate(self.sequence, len(rollout.request.prompt) + len(rollout.tokens) - 1)
            self.sequence.append(rollout.tokens[-1], decision.patch)

    @property
    def waits(self) -> bool:
        """A decision ended the response, and its last step has yet to be read."""
        return bool(self._needs)

    def close(self) -> list[Result]:
        """Give up all memory, and report for each arm."""
        self._session.release(self.sequence)
        if self.text and self._embedder:
            self._embedder.session.release(self.text.sequence)
        layers = self.rollout.request.record
        residuals = self._pooler.pooled(len(layers)) if layers and self._pooler else None
        return [replace(result, residuals=residuals) for result in self.rollout.results()]

    def _fork(self, arms: list[int]) -> "Line":
        twin = copy.copy(self)
        twin.rollout, twin.sequence = self.rollout.fork(arms), self._session.fork(self.sequence)
        twin._pooler, twin._needs = self._pooler and self._pooler.fork(), self._needs[:]
        if self.text and self._embedder:
            twin.text = self.text.fork(self._embedder.session)
        return twin

    def _note(self, needs: list[Need]) -> None:
        self._needs += needs
        for need in needs:
            if need.signal is Signal.PROBE and self._pooler:
                self._pooler.cut(len(self.rollout.request.prompt) + need.end)
            elif self.text and self._embedder:
                self.text.add(self._embedder.tokenizer.encode(need.text))

    def _signal(self, need: Need) -> Array:
        if need.signal is Signal.PROBE and self._pooler:
            return self._pooler.means[need.span][self._layers_read.index(self.rollout.request.probe)].cpu().numpy()
        assert self.text
        return self.text.pooler.means[need.span].cpu().numpy()
