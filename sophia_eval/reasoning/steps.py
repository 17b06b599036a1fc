"""Cutting reasoning into steps at sentence-initial markers, one character at a time."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from sophia_eval.reasoning.thinking import Delimiters, candidates

_DOUBTING = (
    "Wait",
    "Alternatively",
    "Hmm",
    "But",
    "Actually",
    "However",
    "Hold on",
    "Maybe",
    "Perhaps",
    "Oh",
    "Another",
)
_GOING_ON = ("So", "Now", "Then", "Therefore", "Thus", "Hence", "First", "Second", "Next", "Finally")
THINKING_MARKERS = (*_DOUBTING, "Okay", "Alright", "Let me", *_GOING_ON)
PLAIN_MARKERS = (*THINKING_MARKERS, "Step", "Since", "To", "Let")
_CHECKING = r"(Let me|Let['’]s) (just )?(re-?)?(check|verify|double[- ]check|confirm|make sure|read|think again)"
_DOUBT = re.compile(rf"\W*((Okay|Alright|So|Now),? )?({'|'.join(_DOUBTING)}|No,|{_CHECKING})(?!\w)", re.IGNORECASE)
PARAGRAPH_BREAK = "\n\n"
_SHORTEST_COLLAPSE = 32  # tokens


@dataclass(frozen=True)
class StepRules:
    """How reasoning is cut into steps, and when a step has overrun. Lengths are in tokens.

    Thinking and a plain response each have their own markers and lengths. A gate reads a long step in pieces.
    A step overruns when it passes its cap, or when its text collapses.
    """

    thinking_markers: tuple[str, ...] = THINKING_MARKERS
    plain_markers: tuple[str, ...] = PLAIN_MARKERS
    thinking_piece: int = 256
    plain_piece: int = 64
    thinking_cap: int | None = None  # `build` takes the caps from a model's own traces
    plain_cap: int | None = None
    fewest_distinct: float = 0.25  # the share of its runs of four tokens below which text has collapsed

    def piece(self, thinking: bool) -> int:
        return self.thinking_piece if thinking else self.plain_piece

    def cap(self, thinking: bool) -> int | None:
        return self.thinking_cap if thinking else self.plain_cap

    @property
    def longest_step(self) -> int:
        """Tokens within which any step of a bank either closes or overruns."""
        return max(self.cap(thinking) or self.piece(thinking) for thinking in (False, True)) + 64

    def collapsed(self, tokens: Sequence[int]) -> bool:
        """Whether the tokens say one thing over and over."""
        fewest = self.fewest_distinct * (len(tokens) - 3)
        if len(tokens) < _SHORTEST_COLLAPSE or len(set(tokens[:-3])) >= fewest:
            return False
        return len(set(zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False))) < fewest


@cache
def _prefixes(markers: tuple[str, ...]) -> frozenset[str]:
    return frozenset(marker[:size] for marker in markers for size in range(1, len(marker) + 1))


@cache
def _finder(letters: str) -> Callable[[str], object]:
    """Of these, of a sentence's end, and of white space other than a plain space."""
    return re.compile(rf"[.!?{re.escape(letters)}]|[^\S ]").search


class Segmenter:
    """Finds markers in text that arrives in pieces. Its cost per character does not depend on what came before.

    A marker is known only when the next character arrives: "So" may yet become "Solve".
    """

    def __init__(self, rules: StepRules, thinking: bool, delimiters: Delimiters | None = None) -> None:
        self.rules = rules
        self.styles = candidates(delimiters)  # narrowed to one when the response opens its thinking
        self.thinking = thinking  # the reasoning is delimited, by the prompt or by the response's first words
        self.longest_piece = rules.piece(thinking)  # in tokens
        self.start = 0  # where the reasoning starts
        self.end: int | None = None  # where the closing delimiter starts
        self.answer_start: int | None = None
        self.position = 0
        self._letters = 0  # characters of reasoning other than white space
        self._recent = ""
        self._last_characters = {text[-1:] for style in self.styles for text in (style.start, style.end)}
        self._eventful = _finder("".join(sorted(self._last_characters)))
        self._memory = max(len(text) for style in self.styles for text in (style.start, style.end))
        self._after_stop = False
        self._sentence_start = False
        self._held = ""
        self._step_start = 0
        self._blank = False  # a step was opened by `reopen`, and has no letter or digit so far

    @property
    def undecided(self) -> bool:
        """Whether the last characters may yet turn out to be a marker."""
        return bool(self._held)

    @property
    def may_open(self) -> bool:
        """Whether all the text so far may yet turn out to be an opening delimiter."""
        begun = self._recent.lstrip()
        whole = not self.thinking and self._letters == _letters(begun)
        return whole and any(style.start.startswith(begun) for style in self.styles)

    def feed(self, text: str) -> list[tuple[int, int]]:
        """For each marker that this text confirms, the offsets of its step and of its first letter.

        A step takes the one space before its marker, as a tokenizer does.
        """
        found: list[tuple[int, int]] = []
        stop = self.position + len(text)
        if not (self._held or self._sentence_start or self._after_stop or self._blank or self._eventful(text)):
            self._letters += len(text) - text.count(" ")  # most tokens lie in the middle of a sentence
            self._recent, self.position = (self._recent + text)[-self._memory :], stop
            return found
        for char in text:
            if self.end is not None:
                break
            if self._confirms(char):
                found.append((self._step_start, self.position - len(self._held)))
                self._held = ""
            self._advance(char)
        self.position = stop
        return found

    def reopen(self, text: str) -> None:
        """Go back to the end of this text, where a step starts whether or not a marker follows."""
        self.position, self._recent = len(text), text[-self._memory :]
        self._held, self._after_stop, self._sentence_start, self._blank = "", False, False, True

    def _markers(self) -> tuple[str, ...]:
        return self.rules.thinking_markers if self.thinking else self.rules.plain_markers

    def _confirms(self, char: str) -> bool:
        return bool(self._held) and not (char.isalnum() or char == "_") and self._held in self._markers()

    def _advance(self, char: str) -> None:
        if self._held or (self._sentence_start and self._letters and not self._blank):
            if not self._held:
                self._step_start = self.position - self._recent.endswith(" ")
            self._held = self._held + char if self._held + char in _prefixes(self._markers()) else ""
        if char.isspace():
            self._sentence_start |= self._after_stop or char == "\n"
        else:
            self._sentence_start = False
            self._blank &= not char.isalnum()
            self._letters += 1
        self._after_stop = char in ".!?"
        self._recent = (self._recent + char)[-self._memory :]
        self.position += 1
        if char in self._last_characters:
            self._notice_delimiter()

    def _notice_delimiter(self) -> None:
        for style in self.styles:
            opens = style.start and self._recent.endswith(style.start) and self._letters == _letters(style.start)
            if opens and not self.start:
                self.thinking, self.start, self._letters, self.styles = True, self.position, 0, (style,)
                self.longest_piece = self.rules.thinking_piece
            elif self._recent.endswith(style.end):
                self.end, self.answer_start = self.position - len(style.end), self.position


def _letters(text: str) -> int:
    return len("".join(text.split()))


def segment(text: str, rules: StepRules, thinking: bool, delimiters: Delimiters | None = None) -> list[tuple[int, int]]:
    """The character span of every reasoning step in a whole response."""
    segmenter = Segmenter(rules, thinking, delimiters)
    starts = [start for start, _ in segmenter.feed(text)]
    end = len(text) if segmenter.end is None else segmenter.end
    return list(zip([segmenter.start, *starts], [*starts, end], strict=True))


def opens_with_doubt(step: str) -> bool:
    """Whether its first words question or check what came before."""
    return bool(_DOUBT.match(step))


def repeats(steps: Iterable[str]) -> list[bool]:
    """Whether each step has the words of an earlier one, digits, case and punctuation aside."""
    seen: set[tuple[str, ...]] = set()
    flags = []
    for step in steps:
        words = tuple(re.findall(r"[^\W\d_]+", step.casefold()))
        flags.append(words in seen)
        seen.add(words)
    return flags
