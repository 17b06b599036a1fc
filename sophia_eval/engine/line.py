"""A rollout together with what the engine keeps for it: its row in the target, and its text in the embedder."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from sophia_eval.engine.backend import Batch
from sophia_eval.engine.native.reader import Reader
from sophia_eval.engine.sampling import Ask
from sophia_eval.method import Signal
from sophia_eval.reasoning.states import Array
from sophia_eval.steering.policy import Patch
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
        self.undecided = False  # its gates must be asked before its newest token is read
        self._head = len(request.prompt)
        self._patch: Patch | None = None
        self._ask: Ask | None = None  # kept from one decision to the next
        self._samples, self._used = False, set[int]()
        self.text = embedder.begin(embedder.tokenizer.encode(request.question, special=True)) if embedder else None
        self._embedder, self._layers_read = embedder, layers_read
        self._needs: list[Need] = []
        self._note(rollout.needs())

    def ask(self) -> Ask:
        rollout, ask = self.rollout, self._ask
        if ask is None:
            forced = rollout.tokens[-1] if rollout.replaying else next(iter(rollout.forced), None)
            ask = self._ask = Ask(rollout.draws(), forced, rollout.weighs)
            self._samples = any(draw.sampling.temperature for draw in ask.draws)
            if any(draw.sampling.repetition_penalty != 1 for draw in ask.draws):
                self._used = {*rollout.request.prompt, *rollout.tokens}
                ask.used = np.fromiter(self._used, int)
        elif not ask.is_plain:
            ask.draws = rollout.with_chances(ask.draws) if self._samples else ask.draws
            if ask.used is not None and rollout.tokens and (token := rollout.tokens[-1]) not in self._used:
                self._used.add(token)
                ask.used = np.append(ask.used, token)
        ask.room = rollout.room
        return ask

    def part(self, keys: Sequence[Key]) -> list[tuple[Key, "Line"]]:
        """Fork the arms whose keys differ. This line keeps the first."""
        groups: dict[Key, list[int]] = defaultdict(list)
        for key, arm in zip(keys, self.rollout.arms, strict=True):
            groups[key].append(arm)
        return list(zip(groups, [self, *map(self._fork, list(groups.values())[1:])], strict=True))

    def push(self, token: int, probability: float) -> None:
        """Most tokens need no decision, and go straight on to the next pass."""
        rollout = self.rollout
        needs = rollout.push(token, probability)
        self.undecided = not rollout.steady
        if rollout.steady:
            self.row.extend(self._head + rollout.unchanged, [token], self._patch)
        else:
            self._note(needs)

    def decide(self) -> list[Decision]:
        """Once the embedder has read this line's new steps."""
        needs, self._needs = self._needs, []
        return self.rollout.decide({need: self._signal(need) for need in needs})

    def follow(self, decision: Decision) -> None:
        """Apply a decision, and queue the newest token for the next pass."""
        rollout = self.rollout
        self._note(rollout.apply(decision))
        self.undecided, self._patch, self._ask = False, decision.patch, None
        if not rollout.ending:
            self.row.extend(self._head + rollout.unchanged, rollout.tokens[rollout.unchanged :], decision.patch)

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
        for need in needs:
            if need.signal is Signal.PROBE:
                self.row.cut(self._head + need.end)
            elif self.text and self._embedder:
                tokens = self._embedder.tokenizer.encode(need.text)
                # A prefix's last step is embedded even if its state is known, so that it is read before the arms fork.
                if need.piece < len(self.rollout.request.readings) - 1:
                    self.text.skip(tokens)
                    continue
                self.text.add(tokens)
            self._needs.append(need)

    def _signal(self, need: Need) -> Array:
        if need.signal is Signal.PROBE:
            return self.row.mean(need.span, self._layers_read.index(self.rollout.request.probe))
        assert self.text
        return self.text.pooler.means[need.span - self.text.skipped].cpu().numpy()
