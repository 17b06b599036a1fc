"""One line of text as it is decoded: its transcript, stops and gates. It knows no tensor, cache or engine.

An engine drives it in turns. It chooses each arm's token as `draws` says, and forks the arms that disagree.
It gives `push` the token. Unless the rollout is `steady`, it computes the needs that come back for `decide`.
It forks again where the decisions differ, calls `apply`, and feeds the model the tokens past `unchanged`, the last
one under that patch.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sophia_eval.errors import SophiaError
from sophia_eval.hashing import stable_seed
from sophia_eval.method import Action, Signal, Trial
from sophia_eval.reasoning.generation import Ending, Generation, Step
from sophia_eval.reasoning.states import Array
from sophia_eval.reasoning.thinking import answer_start
from sophia_eval.reasoning.transcript import Piece, Transcript
from sophia_eval.steering.controller import Controller
from sophia_eval.steering.request import Request, Result
from sophia_eval.steering.stops import Stops
from sophia_eval.steering.turn import Decision, Draw, Need, Traits

_SHORT_ANSWER = 32  # tokens after the benchmark's cue


@dataclass(frozen=True)
class _Cue:
    """Where a gate ended the reasoning and prompted for a short answer."""

    start: int  # in characters
    end: int  # in tokens


@dataclass(frozen=True)
class _Aside:
    """A trial on its way."""

    action: Action
    interrupted: Transcript
    kept: int  # tokens that it shares with the response
    trial: Trial

    @property
    def over(self) -> bool:
        text, until = self.trial.text, self.action.trial_until
        ended = until in text if until else _braces_close(self.action.trial + text)
        return ended or len(self.trial.probabilities) >= self.action.trial_within


def _braces_close(text: str) -> bool:
    return 0 < text.count("}") >= text.count("{")


class Rollout:
    """The response to one request, for those of its arms that have not yet parted. `tests/wordy.py` drives one.

    Args:
        number: The request's place, which its results carry.
        request: The prompt, the arms and the bank.
        traits: What all rollouts of one model share.
    """

    def __init__(self, number: int, request: Request, traits: Traits) -> None:
        self.number = number
        self.request = request
        self.ending: Ending | None = None
        self.replaying = bool(request.prefix)  # the prefix's last token awaits its decision
        self.forced: tuple[int, ...] = ()  # the tokens that must come next
        self.spent = len(request.prefix)  # tokens, those that were dropped included
        self.unchanged = max(self.spent - 1, 0)  # after `apply`: how many of `tokens` the model has read as they stand
        self.steady = False  # the last decisions hold for the next token too, unless it ends a piece or the response
        self._traits = traits
        self._budget = request.limit(traits.context)
        self._controllers = {
            place: Controller(each, each.sampling(request.sampling, traits.recommended), request.sample, self._budget)
            for place, each in enumerate(traits.policies(request))
        }
        self._note_arms()
        self._random: dict[int, Array] = {}
        vocabulary = traits.vocabulary
        opened = vocabulary.opened_by(request.prompt)
        self._transcript = Transcript(
            vocabulary.decode, request.rules, bool(opened), opened or vocabulary.delimiters, traits.spelled
        )
        self._transcript.extend(request.prefix)
        self._replayed = len(self._transcript.pieces)
        self._asked = self._observed = 0  # pieces
        self._stops = Stops(request.stop, thinker=bool(vocabulary.delimiters))
        self._spent_at_stop = self._spent_reasoning = 0
        self._pushing: list[Controller] = []
        self._closed = False  # the reasoning was ended by force
        self._cue: _Cue | None = None
        self._aside: _Aside | None = None
        self._tried: Trial | None = None  # it has just ended, and the gates have yet to see it
        for controller in self._controllers.values():
            if controller.method.starts_open and not request.prefix:
                controller.fire(controller.method.act(controller.history), None, 0)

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
        """For each arm. Only their `chance` changes while the rollout is steady."""
        spellings = self._traits.vocabulary.spellings
        return self.with_chances(
            [
                Draw(each.sampling, tuple((token, by) for word, by in each.bias for token in spellings(word)))
                for each in self._controllers.values()
            ]
        )

    def with_chances(self, draws: list[Draw]) -> list[Draw]:
        """Each that samples gets the random number of its seed, this sample and this position."""
        return [
            Draw(sampling, bias, self._chances(sampling.seed)[len(self.tokens)] if sampling.temperature else 0.0)
            for sampling, bias, _ in draws
        ]

    @property
    def room(self) -> int:
        """How many tokens the budget allows after the next."""
        return max(self._budget - self.spent - 1, 0)

    @property
    def weighs(self) -> bool:
        """Whether `push` needs the next token's probability."""
        return not self.forced and (bool(self._aside) or self._weighs)

    def push(self, token: int, probability: float = 1.0) -> list[Need]:
        """Take the next token, and end the response if it is the last. If it stays `steady`, nobody need decide."""
        forced, self.forced = bool(self.forced), self.forced[1:]
        transcript, ends = self._transcript, not forced and token in self._traits.end_tokens
        self._spent_reasoning += transcript.reasoning or bool(self._aside)
        chunk = transcript.push(token)
        self.spent, self.unchanged = self.spent + 1, len(transcript.tokens) - 1
        if self._aside:
            self._go_on_aside(self._aside, None if forced else chunk, probability, ends)
            return self.needs()
        if self._stops.strings and not forced:
            if self._stops.at is None:
                self._spent_at_stop = self.spent
            self._stops = self._stops.after(chunk, transcript.segmenter)
            ends |= self._traits.vocabulary.hidden.get(token) in self.request.stop
        for controller in self._controllers.values() if self._weighs and not forced else ():
            controller.history.probabilities.append(probability)
        if ends:
            self._end("end")
        elif self._stops.at is not None and self._stops.fired:
            self._end("stop")
        elif self.request.one_step and any(each.closes or each.overran for each in transcript.pieces[self._replayed :]):
            self._end("step")
        elif self.spent >= self._budget:
            answered = self._cue and _braces_close(transcript.text[self._cue.start :])  # closed its box, then went on
            self._end("stop" if answered else "budget")
        if self.steady and len(transcript.pieces) == self._observed and not self.ending:
            for controller in self._pushing:
                controller.note(self.unchanged + 1, pushes=True)
            return []
        self.steady = False
        return self.needs()

    def needs(self) -> list[Need]:
        """Those of the pieces that have ended since the last call. A new rollout has those of its prefix."""
        transcript, needs, known = self._transcript, [], len(self.request.readings)
        if self._aside:
            return []
        for at, piece in enumerate(transcript.pieces[self._asked :], self._asked):
            if Signal.PROBE in self._signals and at >= known:
                needs.append(Need(Signal.PROBE, at, at - known, piece.end, ""))
            if Signal.FEATURE in self._signals and piece.closes and not self._nobody_asks_after(at):
                needs.append(Need(Signal.FEATURE, at, piece.step, piece.end, transcript.step_texts[piece.step]))
        self._asked = len(transcript.pieces)
        return needs

    def decide(self, signals: Mapping[Need, Array]) -> list[Decision]:
        """Show the gates what is new, and say for each arm what comes next."""
        transcript, tried = self._transcript, self._tried
        concludes = self._has_just_closed_thinking()
        if not self._aside:
            self._observe(signals)
        for controller in self._controllers.values():
            if self.replaying:
                self._open_at_prefix(controller)
            elif tried or controller.method.every_token:
                controller.history.trials += [tried] if tried else []
                self._consult(controller, len(transcript.spans), after_trial=bool(tried))
            if self.ending or not transcript.reasoning:
                controller.release()
            if concludes and not controller.method.writes_up:
                controller.fire(Action(patch=False, answer=True), None, len(transcript.spans))
        self.replaying, self._tried = False, None
        return [self._decision(controller) for controller in self._controllers.values()]

    def apply(self, decision: Decision) -> list[Need]:
        """Carry out what all arms on this line have decided. It may drop tokens, add some, or end the response."""
        if decision.takes_back:
            self._transcript.take_back_marker()
            self._stops = self._stops.back_to(self._transcript.text, self._transcript.segmenter)
            self.unchanged = len(self.tokens) - 1
        if decision.action:
            self._do(decision.action, decision.keeps_all)
        pushes = bool(decision.patch) and self._transcript.reasoning and not (self.ending or self.forced)
        for controller in self._controllers.values():
            controller.pending, controller.takes_back = None, False
            if not self._aside:
                controller.note(len(self.tokens), pushes)
        controllers = list(self._controllers.values())
        watchful = self._transcript.reasoning and any(each.watches_every_token for each in controllers)
        self.steady = not (watchful or decision.action or self.forced or self._aside or self.ending)
        self._pushing = controllers * pushes
        return self.needs()

    def fork(self, arms: Sequence[int]) -> "Rollout":
        """Move these arms to a line of their own."""
        twin = copy.copy(self)
        twin._controllers = {place: self._controllers.pop(place) for place in arms}
        twin._transcript = self._transcript.fork()
        for line in (self, twin):
            line._note_arms()
        return twin

    def results(self, embedded: int = 0) -> list[Result]:
        """`embedded` is how many tokens of this line the embedder has read."""
        return [
            Result(self.number, place, self._generation(controller, embedded), self.tokens, self.pieces)
            for place, controller in self._controllers.items()
        ]

    def _note_arms(self) -> None:
        """Nothing is computed for arms that have left."""
        self._signals = self._traits.signals(self.request, [each.policy for each in self._controllers.values()])
        self._weighs, self.steady = Signal.PROBABILITY in self._signals, False

    def _has_just_closed_thinking(self) -> bool:
        """The model itself, and with the newest token."""
        transcript = self._transcript
        left = transcript.segmenter.thinking and not (transcript.reasoning or self._closed or self._aside)
        return left and not self.ending and self._observed < len(transcript.pieces)

    def _nobody_asks_after(self, piece: int) -> bool:
        """No gate sees the last step of reasoning, so it is not worth the embedder's time. A hit rate does judge it."""
        return piece == len(self.pieces) - 1 and not (self._transcript.reasoning or self.request.one_step)

    def _chances(self, seed: int) -> Array:
        if seed not in self._random:
            most = self.request.limit(self._traits.context) + 1
            self._random[seed] = np.random.default_rng(stable_seed(seed, self.request.sample)).random(most)
        return self._random[seed]

    def _end(self, ending: Ending) -> None:
        transcript = self._transcript
        if self._stops.waiting:
            self._stops = self._stops.after("", transcript.segmenter, last=True)
        self.ending = ending
        if self._stops.closer and self._stops.at is not None:  # the model was not thinking on, so that stop holds
            self.ending, self.spent = "stop", self._spent_at_stop
        # A replayed step ends at the next marker; that marker's own step is no part of the result.
        if not (ending == "step" and transcript.pieces[-1].closes):
            transcript.finish()

    def _observe(self, signals: Mapping[Need, Array]) -> None:
        transcript, known = self._transcript, self.request.readings
        for at in range(self._observed, len(transcript.pieces)):
            piece = transcript.pieces[at]
            step = transcript.step_texts[piece.step] if piece.closes else ""
            vectors = {need.signal: vector for need, vector in signals.items() if need.piece == at}
            for controller in self._controllers.values():
                method, history = controller.method, controller.history
                if at < len(known):
                    history.add(piece, known[at])
                elif not (Signal.FEATURE in method.reads and self._nobody_asks_after(at)):
                    history.add(piece, method.read(piece, step, vectors, history.memory))
                if not (self.replaying or method.every_token):
                    self._consult(controller, piece.step + piece.closes)
        self._observed = len(transcript.pieces)

    def _consult(self, controller: Controller, step: int, after_trial: bool = False) -> None:
        transcript, history = self._transcript, controller.history
        if transcript.reasoning and not (self.ending or self.forced):
            history.tokens, history.marker, history.after_trial = len(self.tokens), transcript.marker, after_trial
            history.spent = self.spent
            controller.consult(step)

    def _open_at_prefix(self, controller: Controller) -> None:
        step = len(self._transcript.spans)
        if self.request.fires and controller.policy.recipe:
            controller.fire(controller.method.act(controller.history), self.request.state, step)
        elif controller.history.pieces:
            self._consult(controller, step)

    def _decision(self, controller: Controller) -> Decision:
        action, patch, one_step = controller.pending, controller.patch_after(self._transcript), self.request.one_step
        # A replay neither closes the thinking nor tries an answer, because the hit rate needs a next step to judge.
        if action and one_step and (action.close or action.answer or action.tries):
            action = None
        if action and (action.stop or action.tries or action.ends_reasoning):
            return Decision(
                None, action, keeps_all=controller.method.every_token and not controller.history.after_trial
            )
        # In a replay even greedy chooses the marker anew, since another model may have written the prefix.
        takes_back = (
            controller.takes_back and self._transcript.at_marker and (one_step or bool(patch and patch.offsets.any()))
        )
        return Decision(patch, action if action and action.force else None, takes_back)

    def _do(self, action: Action, keeps_all: bool) -> None:
        if action.stop:
            self._end("stop")
        elif action.tries:
            if action.trial_answer:
                cue = self._answer_cue()
                action = replace(action, trial=self._closer() + cue, trial_until="" if "{" in cue else "\n")
            interrupted = self._transcript.fork()
            self._cut_back(keeps_all and not self._transcript.at_marker)
            self._aside = _Aside(action, interrupted, len(self.tokens), Trial(at=len(interrupted.tokens)))
            self._force(self._traits.vocabulary.encode(action.trial))
        elif action.ends_reasoning:
            self._leave_reasoning(action, keeps_all)
        else:
            self.forced = tuple(self._traits.vocabulary.encode(action.force))

    def _cut_back(self, keeps_all: bool) -> None:
        if keeps_all or not self.pieces:
            self._transcript.end_step_here()
        self._transcript.cut_back()

    def _go_on_aside(self, aside: _Aside, chunk: str | None, probability: float, ends: bool) -> None:
        """`chunk` is the text that the model has just added to a trial, or None while its cue is written."""
        if chunk is not None:
            trial = aside.trial
            aside = replace(aside, trial=Trial(trial.text + chunk, (*trial.probabilities, probability), trial.at))
        self._aside = aside
        if self.spent >= self._budget or (chunk is not None and (ends or aside.over)):
            self._transcript, self._aside, self._tried, self.forced = aside.interrupted.fork(), None, aside.trial, ()
            self.unchanged = min(aside.kept, len(self.tokens) - 1)
        if self.spent >= self._budget:
            self._end("budget")

    def _leave_reasoning(self, action: Action, keeps_all: bool) -> None:
        transcript, segmenter = self._transcript, self._transcript.segmenter
        closer = self._closer(own_line=action.close or action.answer)
        if action.answer or (action.answer_within is None and not segmenter.thinking):  # there may be nothing to close
            action = Action(force=self._answer_cue(), answer_within=action.answer_within or _SHORT_ANSWER)
        cue = self._traits.vocabulary.encode(closer + action.force)
        if self.spent + len(cue) >= self._budget:
            self._end("budget")
            return
        self._closed = transcript.reasoning
        self._cut_back(keeps_all and transcript.reasoning)
        for controller in self._controllers.values():
            controller.note(len(self.tokens), pushes=False)
        if action.answer_within is None:
            self._stops = replace(self._stops, closer=closer.strip())
        else:
            self._cue = _Cue(segmenter.position, len(transcript.tokens) + len(cue))
            self._budget = min(self._budget, self.spent + len(cue) + action.answer_within)
            self._stops = Stops((*self.request.stop, "\n"), seen=" ")
        self._force(cue)

    def _closer(self, own_line: bool = True) -> str:
        """A model that has closed its thinking itself has chosen what goes before that."""
        segmenter = self._transcript.segmenter
        return "\n" * (own_line and self._transcript.reasoning) + segmenter.styles[0].end if segmenter.thinking else ""

    def _answer_cue(self) -> str:
        if self.request.cue is None:
            raise SophiaError(
                "a method must prompt for the answer here, but the task's filter can read none of our prompts: "
                "give the words that go before an answer, with answer_cue= or --answer-cue"
            )
        return self.request.cue

    def _force(self, tokens: Sequence[int]) -> None:
        """The first takes the place of those that were just dropped."""
        unchanged, self.forced = min(self.unchanged, len(self.tokens) - (not tokens)), tuple(tokens)
        if tokens:
            self.push(tokens[0])
        self.unchanged = unchanged

    def _generation(self, controller: Controller, embedded: int) -> Generation:
        transcript, segmenter = self._transcript, self._transcript.segmenter
        text = transcript.text[: self._stops.at]
        steps = controller.steps(transcript, len(text))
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
            thinking_tokens=(len(self.request.prefix) + self._spent_reasoning) * segmenter.thinking,
            prompt_tokens=len(self.request.prompt),
            embedded_tokens=embedded * (controller.policy.acts and Signal.FEATURE in controller.method.reads),
            pushed=controller.pushed(transcript),
        )
