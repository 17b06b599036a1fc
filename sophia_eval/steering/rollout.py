"""One line of text as it is decoded: its transcript, stops and gates. It knows no tensor, cache or engine.

An engine drives it in turns. It chooses each arm's token as `draws` says, and forks the arms that disagree.
It gives `push` the token, computes the needs that come back, and hands them to `decide`.
It forks again where the decisions differ, calls `apply`, and feeds the model the tokens past `unchanged`, the last
one under that patch.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sophia_eval.bank.recipes import Action, BaseRecipe, History, Signal
from sophia_eval.hashing import stable_seed
from sophia_eval.reasoning.generation import Ending, Generation, Step
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.thinking import answer_start
from sophia_eval.reasoning.transcript import Piece, Transcript
from sophia_eval.steering import account, exits
from sophia_eval.steering.conditions import CLOSE, CUT, EXITS
from sophia_eval.steering.controller import Controller
from sophia_eval.steering.exits import Move, Trial
from sophia_eval.steering.request import Request, Result
from sophia_eval.steering.stops import Stops
from sophia_eval.steering.turn import Decision, Draw, Need, Setup, signals_of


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
        self.spent = len(request.prefix)  # tokens, those that were dropped included
        self.unchanged = max(self.spent - 1, 0)  # after `apply`: how many of `tokens` the model has read as they stand
        self._setup = setup
        policies = setup.policies(request)
        self._controllers = {
            place: Controller(arm, policy, request.sample)
            for place, (arm, policy) in enumerate(zip(request.arms, policies, strict=True))
        }
        self._histories: dict[type[BaseRecipe], History] = {}
        self._choose_readers()
        vocabulary = setup.vocabulary
        opened = vocabulary.opened_by(request.prompt)
        self._transcript = Transcript(vocabulary.decode, request.rules, bool(opened), opened or vocabulary.delimiters)
        self._transcript.extend(request.prefix)
        self._replayed = len(self._transcript.pieces)
        self._asked = self._observed = 0  # pieces
        self._stops = Stops(request.stop, thinker=bool(vocabulary.delimiters))
        self._budget = request.limit(setup.context)
        self._closed = False  # the reasoning was ended by force
        self._cue: _Cue | None = None
        self._trial: Trial | None = None
        self._tried = 0
        for controller in self._controllers.values():
            if controller.policy and controller.policy.recipe.starts_open and not request.prefix:
                controller.fire(controller.policy.recipe.act(History()), None, 0)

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

    @property
    def pooled_from(self) -> int:
        """The first token of the response whose residual anybody needs."""
        return self.pieces[len(self.request.readings) - 1].end if self.request.readings else 0

    def draws(self) -> list[Draw]:
        return [self._draw(controller) for controller in self._controllers.values()]

    @property
    def room(self) -> int:
        """How many tokens the budget allows after the next."""
        return max(self._budget - self.spent - 1, 0)

    @property
    def weighs(self) -> bool:
        """Whether `push` needs the next token's probability."""
        return bool(self._trial and not self.forced)

    def push(self, token: int, probability: float = 1.0) -> list[Need]:
        """Take the next token, and end the response if it is the last."""
        forced, self.forced = bool(self.forced), self.forced[1:]
        transcript, hidden = self._transcript, self._setup.vocabulary.hidden
        chunk = transcript.push(token)
        self.spent, self.unchanged = self.spent + 1, len(transcript.tokens) - 1
        if self._trial:
            self._trial = self._trial if forced else self._trial.after(chunk, probability)
            if self.spent >= self._budget:
                self._drop_trial()
                self._end("budget")
            return self.needs()
        if not forced:
            self._stops = self._stops.after(chunk, transcript.segmenter)
        elif self._cue:  # the answer, and the search for its end, start after the cue
            self._cue = replace(self._cue, answer_start=transcript.segmenter.position)
        if not forced and (token in self._setup.end_tokens or hidden.get(token) in self.request.stop):
            self._end("end")
        elif self._stops.at is not None:
            self._end("stop")
        elif self.request.one_step and any(each.closes or each.overran for each in transcript.pieces[self._replayed :]):
            self._end("step")
        elif self.spent >= self._budget:
            answered = self._cue and "}" in transcript.text[self._cue.answer_start :]  # closed its box, then went on
            self._end("stop" if answered else "budget")
        return self.needs()

    def needs(self) -> list[Need]:
        """Those of the pieces that have ended since the last call. A new rollout has those of its prefix."""
        transcript, needs = self._transcript, []
        for at, piece in enumerate(transcript.pieces[self._asked :], self._asked):
            if Signal.PROBE in self._signals and at >= len(self.request.readings):
                needs.append(Need(Signal.PROBE, at, at - len(self.request.readings), piece.end, ""))
            if Signal.FEATURE in self._signals and piece.closes and not self._nobody_asks_after(at):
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
        return [self._decision(controller) for controller in self._controllers.values()]

    def apply(self, decision: Decision) -> list[Need]:
        """Carry out what all arms on this line have decided. It may drop tokens, add some, or end the response."""
        if decision.takes_back:
            self._transcript.take_back_marker()
            self._stops = self._stops.back_to(self._transcript.text, self._transcript.segmenter)
            self.unchanged = len(self.tokens) - 1
        if decision.move:
            self._make(decision.move)
        elif decision.action:
            self._do(decision.action)
        for controller in self._controllers.values():
            controller.pending, controller.takes_back = None, False
            if decision.patch and self._transcript.reasoning and not (self.ending or self.forced):
                controller.count(len(self._transcript.spans))
        return self.needs()

    def fork(self, arms: Sequence[int]) -> "Rollout":
        """Move these arms to a line of their own."""
        twin = copy.copy(self)
        twin._controllers = {place: self._controllers.pop(place) for place in arms}
        twin._transcript = self._transcript.fork()
        twin._histories = {owner: history.fork() for owner, history in self._histories.items()}
        for line in (self, twin):
            line._choose_readers()
        return twin

    def results(self) -> list[Result]:
        return [
            Result(self.number, place, self._generation(controller), self.tokens, self.pieces)
            for place, controller in self._controllers.items()
        ]

    def _nobody_asks_after(self, piece: int) -> bool:
        """No gate sees the last step of reasoning, so it is not worth the embedder's time. A hit rate does judge it."""
        return piece == len(self.pieces) - 1 and not (self._transcript.reasoning or self.request.one_step)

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

    def _choose_readers(self) -> None:
        """Recipes that use one part of the bank read alike, and share a history. Nothing is read for arms that left."""
        recipes = [each.policy.recipe for each in self._controllers.values() if each.policy]
        self._readers = {recipe.fitted_by(): recipe for recipe in recipes}
        self._histories = {owner: self._histories.get(owner) or History() for owner in self._readers}
        self._signals = signals_of(self.request, recipes)

    def _decision(self, controller: Controller) -> Decision:
        if controller.arm.condition in EXITS and not self.ending:
            budget = self.request.max_tokens
            return Decision(move=exits.next_move(controller.arm, self._transcript, budget, self._trial, self._tried))
        action, patch = controller.pending, controller.patch_for(self._transcript.newest)
        # In a replay even greedy chooses the marker anew, since another model may have written the prefix.
        moved = self.request.one_step or bool(patch and patch.offsets.any())
        takes_back = controller.takes_back and moved and self._transcript.at_marker
        if not action or (action.close and self.request.one_step):  # the hit rate needs a next step to judge
            return Decision(patch, takes_back=takes_back)
        if action.stop or action.close or action.answer_within is not None:
            return Decision(None, action)
        return Decision(patch, action if action.force else None, takes_back=takes_back)

    def _do(self, action: Action) -> None:
        if action.stop:
            self._end("stop")
        elif action.close or action.answer_within is not None:
            self._leave_reasoning(action)
        else:
            self.forced = tuple(self._setup.vocabulary.encode(action.force))

    def _make(self, move: Move) -> None:
        if move is Move.TRY:
            self._trial, self._tried = Trial(self._transcript.fork(), self.pieces[-1].end), self._tried + 1
            self._transcript.cut_back()
            self._force(self._setup.vocabulary.encode(exits.DEER_CUE))
            return
        if move is Move.CAP:
            self._transcript.end_step_here()
        else:
            self._drop_trial()
        if move is not Move.RESUME:
            self._leave_reasoning(CLOSE)

    def _drop_trial(self) -> None:
        assert self._trial
        self._transcript, self.unchanged, self._trial = self._trial.interrupted.fork(), self._trial.kept, None
        self.forced = ()

    def _leave_reasoning(self, action: Action) -> None:
        transcript, segmenter = self._transcript, self._transcript.segmenter
        if action.answer_within is None and not segmenter.thinking:  # there is nothing to close
            action = CUT
        closer = "\n" * action.close + segmenter.styles[0].end if segmenter.thinking else ""
        cue = self._setup.vocabulary.encode(closer + action.force)
        if self.spent + len(cue) >= self._budget:
            self._end("budget")
            return
        transcript.cut_back()
        self._closed = True
        if action.answer_within is not None:
            self._cue = _Cue(segmenter.position, len(transcript.tokens) + len(cue), segmenter.position)
            self._budget = min(self._budget, self.spent + len(cue) + action.answer_within)
            self._stops = Stops((*self.request.stop, "\n"), seen=" ")
        self._force(cue)

    def _force(self, tokens: Sequence[int]) -> None:
        """The first takes the place of those that were just dropped."""
        unchanged, self.forced = min(self.unchanged, len(self.tokens) - (not tokens)), tuple(tokens)
        if tokens:
            self.push(tokens[0])
        self.unchanged = unchanged

    def _observe(self, signals: Mapping[Need, Array]) -> None:
        transcript = self._transcript
        by_piece: dict[int, dict[Signal, Array]] = {at: {} for at in range(self._observed, len(transcript.pieces))}
        for need, vector in signals.items():
            by_piece[need.piece][need.signal] = vector
        for at, vectors in by_piece.items():
            piece = transcript.pieces[at]
            step = transcript.step_texts[piece.step] if piece.closes else ""
            for owner, history in self._histories.items():
                if at < len(self.request.readings):
                    history.add(piece, self.request.readings[at])
                elif not (Signal.FEATURE in self._readers[owner].reads and self._nobody_asks_after(at)):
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
        states = self._histories[controller.policy.recipe.fitted_by()].states if controller.policy else []
        steps = account.steps(transcript, controller, states, len(text))
        ended = segmenter.end is not None or (self.ending == "end" and not segmenter.thinking)
        if ended and steps and not self._closed:
            steps[-1] = replace(steps[-1], concludes=True)
        if self._cue and not (segmenter.thinking and steps):  # without thinking, the answer is the last step
            steps.append(Step(self._cue.start, len(text), len(self.tokens) - self._cue.end, fired=True))
        assert self.ending
        return Generation(
            text,
            self.spent,
            controller.steered_tokens,
            self.ending,
            segmenter.thinking,
            tuple(steps),
            answer_start(text, segmenter.styles[0] if len(segmenter.styles) == 1 else None, segmenter.thinking),
        )


@dataclass(frozen=True)
class _Cue:
    """Where a gate ended the reasoning and prompted for a short answer."""

    start: int  # in characters
    end: int  # in tokens
    answer_start: int  # in characters
