"""A response as it grows token by token: its text, its steps, and the pieces that a gate reads."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sophia_eval.reasoning.generation import Span
from sophia_eval.reasoning.steps import Segmenter, StepRules
from sophia_eval.reasoning.thinking import Delimiters

Decode = Callable[[Sequence[int]], str]
_PATIENCE = 64  # tokens to wait for one that ends on a whole character
_JUST_WRITTEN = 64  # tokens in which a loop of very short steps is looked for
_LOOK_BACK = 4  # pieces of one step in which a longer loop is looked for


@dataclass(frozen=True)
class Piece:
    """Tokens [start, end) of one step: all of it, or a part of a long one."""

    step: int
    start: int
    end: int
    known_at: int  # how many tokens had been generated when its end was certain
    closes: bool  # its step ends with it
    overran: bool = False  # its text has collapsed, or its step goes on past the cap or past a collapse


class Transcript:
    """Serves decoding and cached traces alike, so both are cut at the same tokens."""

    def __init__(
        self,
        decode: Decode,
        rules: StepRules,
        thinking: bool,
        delimiters: Delimiters | None = None,
        spelled: dict[int, str] | None = None,
    ) -> None:
        """`spelled` gathers the text that each token adds after a whole character. Transcripts may share it."""
        self.tokens: list[int] = []
        self.pieces: list[Piece] = []
        self.step_texts: list[str] = []  # of closed steps
        self.spans: list[tuple[int, int]] = []  # of closed steps, in characters
        self.reasoning = True
        self.segmenter = Segmenter(rules, thinking, delimiters)
        self._decode, self._spelled = decode, {} if spelled is None else spelled
        self._chunks: list[str] = []  # the text that each token added
        self._ends: list[int] = []
        self._context = 0  # decoding restarts here, because a token's text depends on its neighbour
        self._decoded = 0
        self._piece_start = 0
        self._step_start = 0  # the first token of the step that is open

    def extend(self, tokens: Sequence[int]) -> "Transcript":
        for token in tokens:
            self.push(token)
        return self

    @property
    def text(self) -> str:
        return "".join(self._chunks)

    def completes(self, text: str) -> bool:
        """Whether the last token holds this text, or the end of it."""
        before = "".join(self._chunks[-len(text) - 1 : -1])
        return not text or text in before[max(len(before) - len(text) + 1, 0) :] + "".join(self._chunks[-1:])

    def span(self, first: int, end: int) -> Span:
        end = min(end, len(self.tokens))
        return Span(self._ends[first - 1] if first else 0, self._ends[end - 1], first, end - first)

    @property
    def at_marker(self) -> bool:
        """Whether the last token confirmed a marker, and the step that it closed has tokens of its own."""
        last = self.pieces[-1] if self.pieces and self.reasoning else None
        return bool(last and last.closes and last.known_at == len(self.tokens) and last.end > last.start)

    @property
    def marker(self) -> str:
        """How the new step opens, if the last token confirmed one."""
        return self._text_from(self.spans[-1][1]).lstrip() if self.at_marker else ""

    def fork(self) -> "Transcript":
        twin = copy.copy(self)
        vars(twin).update({name: value[:] for name, value in vars(self).items() if isinstance(value, list)})
        twin.segmenter = copy.copy(self.segmenter)
        return twin

    def push(self, token: int) -> str:
        """Take the next token, and return the text that it adds."""
        before, segmenter = len(self.tokens), self.segmenter
        self.tokens.append(token)
        if 0 < self._decoded == before and (chunk := self._spelled.get(token)):
            self._context, self._decoded = before, before + 1
        else:
            chunk = self._new_text(wait=before + 1 - self._decoded < _PATIENCE)
        markers = segmenter.feed(chunk)
        self._chunks.append(chunk)
        self._ends.append(segmenter.position)
        if not self.reasoning:
            return chunk
        for start, letter in markers:
            self._close(start, bisect_right(self._ends, letter))
        if segmenter.end is not None:
            self._close(segmenter.end, bisect_right(self._ends, segmenter.end))
            self.reasoning = False
        elif before - self._piece_start >= segmenter.longest_piece and not segmenter.undecided:
            self._cut(before, closes=False)
        return chunk

    def finish(self) -> None:
        """End the response. Its last token is in no piece, because the model never reads it."""
        self._chunks[-1] += self._new_text(wait=False)
        if self.reasoning:
            self._close(sum(map(len, self._chunks)), len(self.tokens) - 1)
            self.reasoning = False

    def end_step_here(self) -> None:
        self._close(len(self.text), len(self.tokens))

    def take_back_marker(self) -> None:
        """Drop the marker that closed the last step. The next step starts there, whatever is written in its place."""
        start, end = self.spans[-1][0], self._drop_past_last_piece()
        self.spans[-1] = start, end
        self.segmenter.reopen(self.text)

    def cut_back(self) -> None:
        """End the reasoning with the last piece, and drop the tokens after it."""
        end = self._drop_past_last_piece()
        if not self.pieces[-1].closes:
            self._end_step(end)
        self.spans = [(start, min(stop, end)) for start, stop in self.spans if start < end] or [(end, end)]
        self.segmenter.position = self.segmenter.end = self.segmenter.answer_start = end
        self.reasoning = False

    def _drop_past_last_piece(self) -> int:
        """Returns the length of the text that is left."""
        kept = self.pieces[-1].end
        del self.tokens[kept:], self._chunks[kept:], self._ends[kept:]
        self._context, self._decoded = max(kept - 1, 0), kept
        if kept and self._decode(self.tokens[-1:]).endswith("\ufffd"):  # a character may have been left unfinished
            self._chunks[-1] += self._decode(self.tokens)[len(self.text) :]
            self._ends[-1] = len(self.text)
        return self._ends[-1] if kept else 0

    def _new_text(self, wait: bool) -> str:
        before = self._decode(self.tokens[self._context : self._decoded])
        after = self._decode(self.tokens[self._context :])
        if wait and (after.endswith("\ufffd") or after == before):
            return ""
        if before and self._decoded + 1 == len(self.tokens) and "\ufffd" not in after:
            self._spelled[self.tokens[-1]] = after[len(before) :]
        self._context, self._decoded = self._decoded, len(self.tokens)
        return after[len(before) :]

    def _cut(self, token: int, closes: bool) -> None:
        start, step = self._piece_start, len(self.spans)
        end, rules = max(start, token), self.segmenter.rules
        recent = max(self._step_start, end - _LOOK_BACK * rules.piece(self.segmenter.thinking))
        overran = any(rules.collapsed(self.tokens[first:end]) for first in {start, recent, max(end - _JUST_WRITTEN, 0)})
        if closes:
            self._step_start = end
        else:
            cap = rules.cap(self.segmenter.thinking)
            overran |= start > self._step_start and self.pieces[-1].overran
            overran |= cap is not None and end - self._step_start >= cap
        self.pieces.append(Piece(step, start, end, len(self.tokens), closes, overran))
        self._piece_start = end

    def _close(self, end: int, token: int) -> None:
        self._cut(token, closes=True)
        self._end_step(end)

    def _end_step(self, end: int) -> None:
        start = self.spans[-1][1] if self.spans else self.segmenter.start
        self.spans.append((start, end))
        self.step_texts.append(self._text_from(start)[: max(end - start, 0)])

    def _text_from(self, start: int) -> str:
        first = min(bisect_right(self._ends, start), len(self._ends) - 1)
        return "".join(self._chunks[first:])[start - (self._ends[first - 1] if first else 0) :]
