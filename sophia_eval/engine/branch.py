"""One line of text being decoded, with the arms that have not yet parted from it."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from sophia_eval.bank.recipes import History
from sophia_eval.engine.controller import Controller
from sophia_eval.engine.load import Model
from sophia_eval.engine.reader import Document, Reader
from sophia_eval.engine.request import Arm, Request, Result
from sophia_eval.engine.runner import Fed, Session
from sophia_eval.engine.sampling import Sampler
from sophia_eval.engine.sequence import Sequence
from sophia_eval.engine.tape import Tape
from sophia_eval.records import Ending, Generation, Step
from sophia_eval.states import Novelty
from sophia_eval.steps import opens_thinking, repeats
from sophia_eval.storage import stable_seed
from sophia_eval.transcript import Transcript


@dataclass(frozen=True)
class Tools:
    """What every branch of one decoding run shares."""

    model: Model
    session: Session
    embedder: Reader | None
    layers_read: tuple[int, ...]
    record: bool


@dataclass(eq=False)
class Row:
    index: int
    arm: Arm
    controller: Controller
    sampler: Sampler


class Branch:
    def __init__(self, index: int, request: Request, tools: Tools) -> None:
        self.index = index
        self.ending: Ending | None = None
        self._request = request
        self._tools = tools
        context = request.prompt + request.prefix
        self._rows = [
            Row(
                place,
                arm,
                Controller(arm.policy, request.sample),
                Sampler(arm.sampling, stable_seed(arm.sampling.seed, request.sample), context),
            )
            for place, arm in enumerate(request.arms)
        ]
        tokenizer = tools.model.tokenizer
        thinking = opens_thinking(tokenizer.decode(request.prompt[-16:]))
        self._transcript = Transcript.replay(request.prefix, tokenizer.decode, request.rules, thinking)
        self._replaying = bool(request.prefix)
        self._replayed_pieces = len(self._transcript.pieces)
        self._budget = min(request.max_tokens, tools.model.context - len(request.prompt))
        self._visible = ""  # the end of the text in which a stop string may fire
        self._stop_at: int | None = None
        # The newest token joins the sequence only once its patch is known.
        self.sequence = Sequence(request.prompt + request.prefix[:-1], borrowable=len(request.prompt) - 1)

        recipes = [arm.policy.recipe for arm in request.arms if arm.policy]
        self._bank = recipes[0].bank if recipes else None
        self._history = History()
        self._consulted = self._cut = 0
        self._tape = Tape(len(request.prompt), unit=True) if tools.layers_read else None
        self._novelty: Novelty | None = None
        if self._bank and not all(recipe.reads_states for recipe in recipes):
            self._novelty = Novelty(self._bank.probe_scale)
        self.document: Document | None = None
        if tools.embedder and any(recipe.reads_states for recipe in recipes):
            self.document = tools.embedder.document(tools.embedder.tokenizer.encode(request.question, special=True))
        self._queue_pieces()

    def choose(self, fed: Fed, best: int) -> list["Branch"]:
        """Pick the next token from a pass's output, parting the arms that disagree. Empty while still prefilling."""
        if self._tape and fed.residuals is not None:
            self._tape.feed(fed.start, fed.residuals)
        if self.sequence.unread:
            return []
        if self._replaying:
            return [self]
        parted = self._part(lambda row: self._pick(row, fed.output, best))
        for token, branch in parted:
            branch._push(token)
        return [branch for _, branch in parted]

    def steer(self) -> list["Branch"]:
        """Show the gates each piece that has ended, then part the arms whose patches differ."""
        self._observe()
        if self.ending:
            return [self]
        step = len(self._transcript.spans)
        for row in self._rows:
            if self._replaying:
                row.controller.fire(self._request.state, step)
            if not self._transcript.reasoning:
                row.controller.release()
            row.controller.count(step)
        self._replaying = False
        parted = self._part(lambda row: (row.controller.patch, row.arm.stop_at_gate and row.controller.open))
        for (patch, stops), branch in parted:
            if stops:
                branch._end("gate")
            else:
                branch.sequence.append(branch._transcript.tokens[-1], patch)
        return [branch for _, branch in parted]

    def close(self) -> list[Result]:
        """Give up all memory, and report for each arm."""
        self._tools.session.release(self.sequence)
        if self.document and self._tools.embedder:
            self._tools.embedder.session.release(self.document.sequence)
        transcript, arrays = self._transcript, []
        if self._tools.record and self._tape:
            arrays = [torch.stack(rows).cpu().numpy() for rows in (self._tape.firsts, self._tape.means)]
        return [
            Result(
                self.index, row.index, self._generation(row.controller), transcript.tokens, transcript.pieces, *arrays
            )
            for row in self._rows
        ]

    def _pick(self, row: Row, logits: Tensor, best: int) -> int:
        return best if row.sampler.greedy else row.sampler.choose(logits, self._transcript.reasoning)

    def _part(self, key: Callable[[Row], Hashable]) -> list[tuple]:
        groups: dict[Hashable, list[Row]] = defaultdict(list)
        for row in self._rows:
            groups[key(row)].append(row)
        branches = [self, *(self._fork() for _ in range(len(groups) - 1))]
        for branch, rows in zip(branches, groups.values(), strict=True):
            branch._rows = rows
        return list(zip(groups, branches, strict=True))

    def _fork(self) -> "Branch":
        twin = copy.copy(self)
        twin.sequence = self._tools.session.fork(self.sequence)
        twin._transcript = self._transcript.fork()
        twin._history = copy.deepcopy(self._history)
        twin._tape = self._tape.fork() if self._tape else None
        twin._novelty = self._novelty.fork() if self._novelty else None
        if self.document and self._tools.embedder:
            twin.document = self.document.fork(self._tools.embedder.session)
        return twin

    def _push(self, token: int) -> None:
        model, transcript = self._tools.model, self._transcript
        chunk = transcript.push(token)
        if token in model.end_tokens or model.tokenizer.hidden.get(token) in self._request.stop:
            self._end("end")
        elif self._request.stop and self._meets_stop(chunk):
            self._end("stop")
        elif self._request.one_step and len(transcript.pieces) > self._replayed_pieces:
            self._end("step")
        elif len(transcript.tokens) >= self._budget:
            self._end("budget")
        else:
            self._queue_pieces()

    def _meets_stop(self, chunk: str) -> bool:
        """Stop strings fire outside thinking only, and not on the white space that follows it."""
        segmenter, stops = self._transcript.segmenter, self._request.stop
        if segmenter.thinking:
            if segmenter.answer_start is None:
                self._visible = ""
                return False
            chunk = chunk[max(len(chunk) - (segmenter.position - segmenter.answer_start), 0) :]
            chunk = chunk if self._visible else chunk.lstrip()
        self._visible = self._visible[-max(map(len, stops)) :] + chunk
        found = [self._visible.index(stop) for stop in stops if stop in self._visible]
        if found:
            self._stop_at = segmenter.position - len(self._visible) + min(found)
        return bool(found)

    def _end(self, ending: Ending) -> None:
        self.ending = ending
        transcript = self._transcript
        # A replayed step ends at the next marker; that marker's own step is no part of the result.
        if not (ending == "step" and transcript.pieces[-1].closes):
            transcript.finish()
        self._queue_pieces()

    def _queue_pieces(self) -> None:
        transcript = self._transcript
        for piece in transcript.pieces[self._cut :]:
            if self._tape:
                self._tape.cut(len(self._request.prompt) + piece.end)
            if piece.closes and self.document and self._tools.embedder:
                self.document.add(self._tools.embedder.tokenizer.encode(transcript.step_texts[piece.step]))
        self._cut = len(transcript.pieces)

    def _observe(self) -> None:
        history, transcript = self._history, self._transcript
        for at in range(self._consulted, len(transcript.pieces)):
            piece = transcript.pieces[at]
            history.overran = not piece.closes
            if piece.closes and self.document and self._bank:
                history.states.append(self._bank.states.assign_one(self.document.tape.means[piece.step].cpu().numpy()))
            if self._novelty and self._tape and self._bank:
                mean = self._tape.means[at][self._tools.layers_read.index(self._bank.probe)]
                history.similarity.append(self._novelty.add(mean.cpu().numpy(), piece.end - piece.start))
            if transcript.reasoning and not self.ending and not self._replaying:
                for row in self._rows:
                    row.controller.consult(history, piece.step + piece.closes)
        self._consulted = len(transcript.pieces)

    def _generation(self, controller: Controller) -> Generation:
        transcript, states = self._transcript, self._history.states
        text = transcript.text[: self._stop_at]
        sizes: Counter[int] = Counter()
        for piece in transcript.pieces:
            sizes[piece.step] += piece.end - piece.start
        overran = {piece.step for piece in transcript.pieces if not piece.closes}
        steps = tuple(
            Step(
                min(start, len(text)),
                min(end, len(text)),
                sizes[at],
                states[at] if at < len(states) else None,
                at in controller.fired,
                at in controller.steered,
                at in overran,
                repeat,
            )
            for at, ((start, end), repeat) in enumerate(
                zip(transcript.spans, repeats(transcript.step_texts), strict=True)
            )
        )
        assert self.ending
        thinking = transcript.segmenter.thinking
        return Generation(text, len(transcript.tokens), controller.steered_tokens, self.ending, thinking, steps)
