"""A rollout together with what the engine keeps for it: its row in the target, and its text in the embedder."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

from sophia_eval.engine.backend import Batch
from sophia_eval.engine.native.reader import Reader
from sophia_eval.engine.sampling import Ask
from sophia_eval.method import Signal
from sophia_eval.reasoning.states import Array
from sophia_eval.steering.request import Result
from sophia_eval.steering.rollout import Rollout
from sophia_eval.steering.turn import Decision, Need

Key = TypeVar("Key", bound=Hashable)


class Line:
    def __init__(self, rollout: Rollout, batch: Batch, embedder: Reader | None, layers_read: tuple[int, ...]) -> None:
        request = rollout.request
        self.rollout = rollout
        steered = any(arm.patches for arm in request.arms)
        # The newest token joins the row only once its patch is known.
        pooled_from = len(request.prompt) + rollout.pooled_from
        self.row = batch.open(request.prompt + request.prefix[:-1], pooled_from, steered, request.expected)
        self.has_turn = False  # the model has read all of the row
        self.text = embedder and embedder.begin(embedder.tokenizer.encode(request.question, special=True))
        self._embedder, self._layers_read = embedder, layers_read
        self._needs: list[Need] = []
        self._note(rollout.needs())

    def ask(self) -> Ask:
        rollout, draws = self.rollout, self.rollout.draws()
        forced = rollout.tokens[-1] if rollout.replaying else next(iter(rollout.forced), None)
        penalised = any(draw.sampling.repetition_penalty != 1 for draw in draws)
        context = rollout.request.prompt + rollout.tokens if penalised else []
        return Ask(draws, forced, rollout.weighs, context, rollout.room)

    def part(self, keys: Sequence[Key]) -> list[tuple[Key, "Line"]]:
        """Fork the arms whose keys differ. This line keeps the first."""
        groups: dict[Key, list[int]] = defaultdict(list)
        for key, arm in zip(keys, self.rollout.arms, strict=True):
            groups[key].append(arm)
        return list(zip(groups, [self, *map(self._fork, list(groups.values())[1:])], strict=True))

    def push(self, token: int, probability: float) -> None:
        self._note(self.rollout.push(token, probability))

    def decide(self) -> list[Decision]:
        """Once the embedder has read this line's new steps."""
        needs, self._needs = self._needs, []
        return self.rollout.decide({need: self._signal(need) for need in needs})

    def follow(self, decision: Decision) -> None:
        """Apply a decision, and queue the newest token for the next pass."""
        rollout = self.rollout
        self._note(rollout.apply(decision))
        if not rollout.ending:
            keep = len(rollout.request.prompt) + rollout.unchanged
            self.row.extend(keep, rollout.tokens[rollout.unchanged :], decision.patch)

    @property
    def waits(self) -> bool:
        """A decision ended the response, and its last step has yet to be read."""
        return bool(self._needs)

    def close(self) -> list[Result]:
        """Give up all memory, and report for each arm."""
        layers = self.rollout.request.record
        residuals = self.row.pooled(len(layers)) if layers else None
        self.row.close()
        self.release_text()
        embedded = len(self.text.head) + self.text.length if self.text and self.text.length else 0
        return [replace(result, residuals=residuals) for result in self.rollout.results(embedded)]

    def release_text(self) -> None:
        if self.text and self._embedder:
            self._embedder.session.release(self.text.sequence)

    def _fork(self, arms: list[int]) -> "Line":
        twin = copy.copy(self)
        twin.rollout, twin.row, twin._needs = self.rollout.fork(arms), self.row.fork(), self._needs[:]
        if self.text and self._embedder:
            twin.text = self.text.fork(self._embedder.session)
        return twin

    def _note(self, needs: list[Need]) -> None:
        self._needs += needs
        for need in needs:
            if need.signal is Signal.PROBE:
                self.row.cut(len(self.rollout.request.prompt) + need.end)
            elif self.text and self._embedder:
                self.text.add(self._embedder.tokenizer.encode(need.text))

    def _signal(self, need: Need) -> Array:
        if need.signal is Signal.PROBE:
            return self.row.mean(need.span, self._layers_read.index(self.rollout.request.probe))
        assert self.text
        return self.text.pooler.means[need.span].cpu().numpy()
