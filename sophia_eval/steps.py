"""Cutting reasoning into steps at sentence-initial markers, one character at a time."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

THINKING_MARKERS = (
    *("Wait", "Alternatively", "Hmm", "But", "Actually", "However", "Hold on", "Maybe", "Perhaps"),
    *("Okay", "Alright", "Oh", "Another"),
    *(f"Let me {verb}" for verb in ("check", "verify", "double-check", "confirm", "think", "try", "make sure")),
)
PLAIN_MARKERS = (
    *THINKING_MARKERS,
    *("Step", "So", "Now", "First", "Next", "Then", "Therefore", "Thus", "Finally", "Since", "To", "Let"),
)
# The opening and closing delimiter of thinking, in the Qwen3 and Gemma 4 styles.
DELIMITERS = {"<think>": "</think>", "<|channel>": "<channel|>"}
_OPENERS = tuple(DELIMITERS)
_CLOSERS = tuple(DELIMITERS.values())
_LONGEST_DELIMITER = max(map(len, _OPENERS + _CLOSERS))


@dataclass(frozen=True)
class StepRules:
    """The markers and the cap in tokens, for thinking and for a plain response."""

    thinking_markers: tuple[str, ...] = THINKING_MARKERS
    plain_markers: tuple[str, ...] = PLAIN_MARKERS
    thinking_cap: int = 256
    plain_cap: int = 64


@cache
def _prefixes(markers: tuple[str, ...]) -> frozenset[str]:
    return frozenset(marker[:size] for marker in markers for size in range(1, len(marker) + 1))


class Segmenter:
    """Finds markers in text that arrives in pieces. Its cost per character does not depend on what came before.

    A marker is known only when the next character arrives: "So" may yet become "Solve".
    """

    def __init__(self, rules: StepRules, thinking: bool) -> None:
        self.rules = rules
        self.thinking = thinking  # the reasoning is delimited, by the prompt or by the response's first words
        self.start = 0  # where the reasoning starts
        self.end: int | None = None  # where the closing delimiter starts
        self.answer_start: int | None = None
        self.position = 0
        self._letters = 0  # characters of reasoning other than white space
        self._recent = ""
        self._after_stop = False
        self._sentence_start = False
        self._held = ""
        self._step_start = 0

    @property
    def undecided(self) -> bool:
        """Whether the last characters may yet turn out to be a marker."""
        return bool(self._held)

    def feed(self, text: str) -> list[tuple[int, int]]:
        """For each marker that this text confirms, the offsets of its step and of its first letter.

        A step takes the one space before its marker, as a tokenizer does.
        """
        found = []
        stop = self.position + len(text)
        for char in text:
            if self.end is not None:
                break
            if self._confirms(char):
                found.append((self._step_start, self.position - len(self._held)))
                self._held = ""
            self._advance(char)
        self.position = stop
        return found

    def _markers(self) -> tuple[str, ...]:
        return self.rules.thinking_markers if self.thinking else self.rules.plain_markers

    def _confirms(self, char: str) -> bool:
        return bool(self._held) and not (char.isalnum() or char == "_") and self._held in self._markers()

    def _advance(self, char: str) -> None:
        if self._held or (self._sentence_start and self._letters):
            if not self._held:
                self._step_start = self.position - self._recent.endswith(" ")
            self._held = self._held + char if self._held + char in _prefixes(self._markers()) else ""
        if char.isspace():
            self._sentence_start |= self._after_stop or char == "\n"
        else:
            self._sentence_start = False
            self._letters += 1
        self._after_stop = char in ".!?"
        self._recent = (self._recent + char)[-_LONGEST_DELIMITER:]
        self.position += 1
        if char == ">":
            self._notice_delimiter()

    def _notice_delimiter(self) -> None:
        for opener, closer in DELIMITERS.items():
            if self._recent.endswith(closer):
                self.end, self.answer_start = self.position - len(closer), self.position
            elif self._recent.endswith(opener) and self._letters == len(opener) and not self.start:
                self.thinking, self.start, self._letters = True, self.position, 0


def segment(text: str, rules: StepRules, thinking: bool) -> list[tuple[int, int]]:
    """The character span of every reasoning step in a whole response."""
    segmenter = Segmenter(rules, thinking)
    starts = [start for start, _ in segmenter.feed(text)]
    end = len(text) if segmenter.end is None else segmenter.end
    return list(zip([segmenter.start, *starts], [*starts, end], strict=True))


def opens_thinking(prompt: str) -> bool:
    """Whether a chat template has left thinking open, so that the response starts inside it."""
    return prompt.rstrip().removesuffix("thought").endswith(_OPENERS)


def closes_thinking(response: str) -> bool:
    return any(closer in response for closer in _CLOSERS)


def final_text(response: str, thinking: bool = False) -> str | None:
    """What follows the thinking, or None if thinking never ended."""
    ends = [response.rindex(closer) + len(closer) for closer in _CLOSERS if closer in response]
    answer = response[max(ends) :].lstrip() if ends else response
    unfinished = (thinking and not ends) or any(opener in answer for opener in _OPENERS)
    return None if unfinished else answer


def repeats(steps: Iterable[str]) -> list[bool]:
    """Whether each step has the words of an earlier one, digits, case and punctuation aside."""
    seen: set[tuple[str, ...]] = set()
    flags = []
    for step in steps:
        words = tuple(re.findall(r"[^\W\d_]+", step.casefold()))
        flags.append(words in seen)
        seen.add(words)
    return flags
