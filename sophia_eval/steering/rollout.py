"""One line of text as it is decoded: its transcript, stops and gates. It knows no tensor, cache or engine.

An engine drives it in turns. It chooses each arm's token as `draws` says, and forks the arms that disagree.
It gives `push` the token, computes the needs that come back, and hands them to `decide`.
It forks again where the decisions differ, calls `apply`, and feeds the model the newest token under that patch.
"""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sophia_eval.bank.recipes import Action, BaseRecipe, History, Signal
from sophia_eval.hashing import stable_seed
from sophia_eval.reasoning.generation import Ending, Generation, Step
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.steps import repeats
from sophia_eval.reasoning.thinking import answer_start
from sophia_eval.reasoning.transcript import Piece, Transcript
from sophia_eval.steering.controller import Controller
from sophia_eval.steering.request import Request, Result
from sophia_eval.steering.stops import Stops
from sophia_eval.steering.turn import Decision, Draw, Need, Setup


class Rollout:
    """The response to one request, for those of its arms that have not yet parted. `tests/wordy.py` drives one.

    Args:
        number: The request's place, which its results carry.
        request: The prompt, the arms and the bank.
        setup: What all rollouts of one model share.
    """

    def __init__(self, number: int, request: Request, setup: Setup) -> None:
        self.number = number
        self.request = request
        self.ending: Ending | None = None
        self.replaying = bool(request.prefix)  # the prefix's last token awaits its decision
        self.forced: tuple[int, ...] = ()  # the tokens that must come next
        self._setup = setup
        self._signals = setup.signals(request)
        policies = setup.policies(request)
        self._controllers = {
            place: Controller(arm, policy, request.sample)
            for place, (arm, policy) in enumerate(zip(request.arms, policies, strict=True))
        }
        # Recipes that use one part of the bank read alike, and share a history.
        self._readers = {policy.recipe.fitted_by(): policy.recipe for policy in policies if policy}
        self._histories = {owner: History() for owner in self._readers}
        vocabulary = setup.vocabulary
        opened = vocabulary.opened_by(request.prompt)
        self._transcript = Transcript(vocabulary.decode, request.rules, bool(opened), opened or vocabulary.delimiters)
        self._transcript.extend(request.prefix)
        self._replayed = len(self._transcript.pieces)
        self._asked = self._observed = 0  # pieces
        self._stops = Stops(request.stop, thinker=bool(vocabulary.delimiters))
        self._budget = min(request.max_tokens, setup.context - len(request.prompt))
        self._exit: _Exit | None = None

    @property
    def arms(self) -> list[int]:
        """The places, in the request, of the arms on this line."""
        return list(self._controllers)

    @property
    def tokens(self) -> list[int]:
        return self._transcript.tokens

    @property
    def pieces(self) -> list[Piece]:
        return self._transcript.pieces

    def draws(self) -> list[Draw]:
        return [self._draw(controller) for controller in self._controllers.values()]

    def push(self, token: int) -> list[Need]:
        """Take the next token, and end the response if it is the last."""
        forced, self.forced = bool(self.forced), self.forced[1:]
        transcript, hidden = self._transcript, self._setup.vocabulary.hidden
        chunk = transcript.push(token)
        if not forced:
            self._stops = self._stops.after(chunk, transcript.segmenter)
        elif self._exit:  # the answer, and the search for its end, start after the cue
            self._exit = replace(self._exit, answer_start=transcript.segmenter.position)
        if not forced and (token in self._setup.end_tokens or hidden.get(token) in self.request.stop):
            self._end("end")
        elif self._stops.at is not None:
            self._end("stop")
        elif self.request.one_step and any(each.closes or each.overran for each in transcript.pieces[self._replayed :]):
            self._end("step")
        elif len(transcript.tokens) >= self._budget:
            answered = self._exit and "}" in transcript.text[self._exit.answer_start :]  # closed its box, then went on
            self._end("stop" if answered else "budget")
        return self.needs()

    def needs(self) -> list[Need]:
        """Those of the pieces that have ended since the last call. A new rollout has those of its prefix."""
        transcript, needs = self._transcript, []
        for at, piece in enumerate(transcript.pieces[self._asked :], self._asked):
            if Signal.PROBE in self._signals:
                needs.append(Need(Signal.PROBE, at, at, piece.end, ""))
            if Signal.FEATURE in self._signals and piece.closes:
                needs.append(Need(Signal.FEATURE, at, piece.step, piece.end, transcript.step_texts[piece.step]))
        self._asked = len(transcript.pieces)
        return needs

    def decide(self, signals: Mapping[Need, Array]) -> list[Decision]:
        """Show the gates each piece that has ended, and say for each arm what comes next."""
        self._observe(signals)
        for controller in self._controllers.values():
            if self.replaying and controller.policy:
                self._open_at_prefix(controller, controller.policy.recipe)
            if self.ending or not self._transcript.reasoning:
                controller.release()
        self.replaying = False
        return [Decision(each.patch, _writes_or_stops(each.pending)) for each in self._controllers.values()]

    def apply(self, decision: Decision) -> list[Need]:
        """Carry out what all arms on this line have decided. It may drop tokens, add one, or end the response."""
        action = decision.action
        if action and action.stop:
            self._end("stop")
        elif action and action.answer_within is not None:
            self._leave_reasoning(action.force, action.answer_within)
        elif action:
            self.forced = tuple(self._setup.vocabulary.encode(action.force))
        for controller in self._controllers.values():
            controller.pending = None
            if not (self.ending or self.forced or self._exit):
                controller.count(len(self._transcript.spans))
        return self.needs()

    def fork(self, arms: Sequence[int]) -> "Rollout":
        """Move these arms to a line of their own."""
        twin = copy.copy(self)
        twin._controllers = {place: self._controllers.pop(place) for place in arms}
        twin._transcript = self._transcript.fork()
        twin._histories = {owner: history.fork() for owner, history in self._histories.items()}
        return twin

    def results(self) -> list[Result]:
        return [
            Result(self.number, place, self._generation(controller), self.tokens, self.pieces)
            for place, controller in self._controllers.items()
        ]

    def _draw(self, controller: Controller) -> Draw:
        sampling, words = controller.arm.sampling, controller.banned if self._transcript.reasoning else ()
        banned = self._setup.vocabulary.spellings(words) if words else ()
        if not sampling.temperature:
            return Draw(sampling, banned)
        rng = np.random.default_rng([stable_seed(sampling.seed, self.request.sample), len(self.tokens)])
        return Draw(sampling, banned, rng.random())

    def _end(self, ending: Ending) -> None:
        self.ending = ending
        transcript = self._transcript
        if self._stops.waiting:
            self._stops = self._stops.after("", transcript.segmenter, last=True)
        # A replayed step ends at the next marker; that marker's own step is no part of the result.
        if not (ending == "step" and transcript.pieces[-1].closes):
            transcript.finish()

    def _leave_reasoning(self, text: str, answer_within: int) -> None:
        transcript, segmenter = self._transcript, self._transcript.segmenter
        cue = self._setup.vocabulary.encode((segmenter.styles[0].end if segmenter.thinking else "") + text)
        spent = len(transcript.tokens)
        room = min(answer_within, self._budget - spent - len(cue))
        if room <= 0:
            self._end("budget")
            return
        transcript.cut_back()
        kept = len(transcript.tokens)
        self._exit = _Exit(spent - kept, segmenter.position, kept + len(cue), segmenter.position)
        self._budget, self.forced = kept + len(cue) + room, tuple(cue)
        self._stops = Stops((*self.request.stop, "\n"), seen=" ")
        if cue:
            self.push(cue[0])

    def _observe(self, signals: Mapping[Need, Array]) -> None:
        transcript = self._transcript
        by_piece: dict[int, dict[Signal, Array]] = {at: {} for at in range(self._observed, len(transcript.pieces))}
        for need, vector in signals.items():
            by_piece[need.piece][need.signal] = vector
        for at, vectors in by_piece.items():
            piece = transcript.pieces[at]
            step = transcript.step_texts[piece.step] if piece.closes else ""
            for owner, history in self._histories.items():
                history.add(piece, self._readers[owner].read(piece, step, vectors, history.memory))
            if transcript.reasoning and not (self.ending or self.replaying or self.forced):
                for controller in self._controllers.values():
                    if controller.policy:
                        controller.consult(
                            self._histories[controller.policy.recipe.fitted_by()], piece.step + piece.closes
                        )
        self._observed = len(transcript.pieces)

    def _open_at_prefix(self, controller: Controller, recipe: BaseRecipe) -> None:
        history, step = self._histories[recipe.fitted_by()], len(self._transcript.spans)
        if self.request.fires:
            controller.fire(recipe.act(history), self.request.state, step)
        elif history.pieces:
            controller.consult(history, step)

    def _generation(self, controller: Controller) -> Generation:
        transcript, segmenter = self._transcript, self._transcript.segmenter
        text = transcript.text[: self._stops.at]
        steps = self._steps(controller, len(text))
        if self._exit and not (segmenter.thinking and steps):  # without thinking, the answer is the last step
            steps.append(Step(self._exit.start, len(text), len(self.tokens) - self._exit.cue_end, fired=True))
        assert self.ending
        return Generation(
            text,
            len(self.tokens) + (self._exit.dropped if self._exit else 0),
            controller.steered_tokens,
            self.ending,
            segmenter.thinking,
            tuple(steps),
            answer_start(text, segmenter.styles[0] if len(segmenter.styles) == 1 else None, segmenter.thinking),
        )

    def _steps(self, controller: Controller, length: int) -> list[Step]:
        transcript = self._transcript
        states = next((history.states for history in self._histories.values() if history.states), [])
        sizes: Counter[int] = Counter()
        for piece in transcript.pieces:
            sizes[piece.step] += piece.end - piece.start
        overran, repeated = {piece.step for piece in transcript.pieces if piece.overran}, repeats(transcript.step_texts)
        return [
            Step(
                start=min(start, length),
                end=min(end, length),
                tokens=sizes[at],
                state=states[at] if at < len(states) else None,
                fired=at in controller.fired,
                steered=at in controller.steered,
                overran=at in overran,
                repeat=repeated[at],
            )
            for at, (start, end) in enumerate(transcript.spans)
        ]


@dataclass(frozen=True)
class _Exit:
    """Where a gate ended the reasoning and prompted for the answer."""

    dropped: int  # tokens
    start: int  # of the cue, in characters
    cue_end: int  # in tokens
    answer_start: int  # in characters


def _writes_or_stops(action: Action | None) -> Action | None:
    return action if action and (action.force or action.stop or action.answer_within is not None) else None
