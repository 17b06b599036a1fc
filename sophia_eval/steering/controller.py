"""One arm's gate in one response: what it has read, what it has decided, and an account of what it did."""

import math
from collections import Counter

from sophia_eval.method import Action, History
from sophia_eval.reasoning.generation import Span, Step
from sophia_eval.reasoning.steps import repeats
from sophia_eval.reasoning.transcript import Transcript
from sophia_eval.steering.arms import Sampling
from sophia_eval.steering.policy import Patch, Policy


class Controller:
    def __init__(self, policy: Policy, sampling: Sampling, sample: str, limit: int) -> None:
        self.policy, self.method, self.sampling = policy, policy.method, sampling
        self.history = History(limit=limit)
        self.open = False  # the gate fired when it was last asked
        self.patch: Patch | None = None
        self.bias: tuple[tuple[str, float], ...] = ()  # by word, while the model reasons
        self.pending: Action | None = None  # fired, and not yet carried out
        self.takes_back = False  # it has just fired, and its push is to choose the marker
        self.steered_tokens = 0
        self._fired: set[int] = set()  # steps
        self._pushed: list[int] = []  # the places of the tokens that were chosen under a patch, and kept
        self._state: int | None = None
        self._only_at, self._once = "", False
        self._sample = sample

    @property
    def watches_every_token(self) -> bool:
        return self.method.every_token or bool(self._only_at) or self._once

    def patch_after(self, transcript: Transcript) -> Patch | None:
        """For its newest token."""
        return self.patch if self.patch and transcript.completes(self._only_at) else None

    def consult(self, step: int) -> None:
        """Ask the gate. What follows belongs to `step`."""
        action = self.method.decide(self.history, self.open)
        goes_on = self.patch is not None and self.history.state == self._state
        self.release()
        if action:
            self.fire(action, self.history.state, step)
            self.takes_back &= not goes_on  # the same push has chosen the marker already

    def fire(self, action: Action, state: int | None, step: int) -> None:
        self.open, self._state = True, state
        self._fired.add(step)
        self.takes_back = action.whole_step and action.patch and self.method is self.policy.recipe
        if self.policy.acts:
            self.pending, self._only_at, self._once = action, action.only_at, action.once
            self.patch = self.policy.patch(state, self._sample, step) if action.patch and self.policy.layers else None
            self.bias = (*action.bias.items(), *((word, -math.inf) for word in action.ban))

    def release(self) -> None:
        self.open, self.patch, self.pending, self.bias, self.takes_back = False, None, None, (), False

    def note(self, kept: int, pushes: bool) -> None:
        """The response now has so many tokens, and with `pushes` the next is chosen under a patch."""
        while self._pushed and self._pushed[-1] >= kept:
            self._pushed.pop()
        if pushes:
            self._pushed.append(kept)
            self.steered_tokens += 1
        if self._once:  # it is watched for one more token, so that the engine hears of the patch's end
            self.patch, self._once = None, pushes

    def pushed(self, transcript: Transcript) -> tuple[Span, ...]:
        """Each run of tokens that were chosen under a patch."""
        places = set(self._pushed)
        firsts, lasts = ([at for at in self._pushed if at + side not in places] for side in (-1, 1))
        return tuple(transcript.span(first, last + 1) for first, last in zip(firsts, lasts, strict=True))

    def steps(self, transcript: Transcript, length: int) -> list[Step]:
        """Those of a finished response. `length` is that of its text, which a stop string may have cut short."""
        sizes, pushed, steered = Counter[int](), set(self._pushed), set[int]()
        for piece in transcript.pieces:
            sizes[piece.step] += piece.end - piece.start
            # The marker that a push ran into belongs to the next step, which is steered only if the gate fired there.
            last = piece is transcript.pieces[-1]
            if piece.step in self._fired and not pushed.isdisjoint(range(piece.start, piece.end + last)):
                steered.add(piece.step)
        overran, repeated = {piece.step for piece in transcript.pieces if piece.overran}, repeats(transcript.step_texts)
        states = self.history.states
        return [
            Step(
                start=min(start, length),
                end=min(end, length),
                tokens=sizes[at],
                state=states[at] if at < len(states) else None,
                fired=at in self._fired,
                steered=at in steered,
                overran=at in overran,
                repeat=repeated[at],
            )
            for at, (start, end) in enumerate(transcript.spans)
        ]
