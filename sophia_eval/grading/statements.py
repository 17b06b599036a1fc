"""Where a response without a box states its answer. Each rule gives the text to read, or None."""

import re
from collections.abc import Callable

_TAIL = 4000  # characters searched
_END_TOKENS = re.compile(r"(?:\s*(?:<[|｜][^<>\s]{1,30}[|｜]>|</s>|<eos>|<end_of_turn>|<turn\|>))+\s*$")
_TAGGED = re.compile(
    r"<answer>(.*?)</answer>|\"(?:final_)?answer\"\s*:\s*(?:\"((?:[^\"\\]|\\.)*)\"|([^,}\n]+))", re.I | re.S
)
_ANSWER_CUE = re.compile(
    r"^####(?=\s?[-$]*[\d,./]+\s*$)|(?<!wrong )(?<!incorrect )(?<!each )(?<!per )(?<!each correct )"
    r"\banswer\b(?: to [\w ]{1,30}?)?[*_ ]{0,4}(?:is\b|:|=|(?:would|should|must|will) be\b)"
    r"|\bfinal answer\b(?![*_ ]{0,4}is\b)|^[#* ]*answer[* ]*$",
    re.IGNORECASE | re.MULTILINE,
)
_HEADING_END = re.compile(r"^ ?:?(?:[*_]{1,3}:?(?=\s))?[\s:]*")
_SENTENCE_END = re.compile(r"(?<!\bM[rs]\.)(?<!\bMrs\.)(?<!\bDr\.)(?<=[.!?])[*_]{0,2}\s+(?=[*_]{0,2}[A-Z])|\n")
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_ASIDE = re.compile(
    r"[\s*_]*(?:\(.*\)[\s.*_]*$|\(?note\b|(?:to )?(?:check|verif)|let me know|if you (?:have|need|want))", re.IGNORECASE
)

Has = Callable[[str], object]  # whether a text holds an answer of the kind that is wanted


def tail(text: str) -> str:
    """The end of a response, without end-of-text tokens, and with each displayed formula on one line."""
    return _DISPLAY.sub(lambda match: " ".join(match[0].split()), _END_TOKENS.sub("", text[-_TAIL:]))


def sentences(text: str) -> list[str]:
    return [each.strip() for each in _SENTENCE_END.split(text) if each.strip(" \t\r*_:#-")]


def tagged(text: str, has: Has) -> str | None:
    """In `<answer>` tags, or under that key in JSON."""
    found = ["".join(groups).strip() for groups in _TAGGED.findall(text)]
    return found[-1] if found and has(found[-1]) else None


def announced(text: str, has: Has) -> str | None:
    """After the last words that announce the answer: the sentence, or the next if that only leads up to it."""
    for cue in reversed(list(_ANSWER_CUE.finditer(text))):
        following = sentences(_HEADING_END.sub("", text[cue.end() :]))
        if len(following) > 1 and not cue[0].lower().endswith(("is", "be")) and _works_on(following):
            return None
        for sentence in following[:2]:
            if has(sentence):
                return sentence
            if not sentence.rstrip("* ").endswith((":", "is")):
                break
    return None


def concluded(text: str, has: Has) -> str | None:
    """The last sentence that holds an answer, unless it is a mere aside."""
    found = [sentence for sentence in sentences(text) if has(sentence)]
    return next((sentence for sentence in reversed(found) if not _ASIDE.match(sentence)), found[-1] if found else None)


RULES = (tagged, announced, concluded)


def statement(text: str, has: Has) -> str | None:
    return next((found for rule in RULES if (found := rule(text, has)) is not None), None)


def _works_on(following: list[str]) -> bool:
    """A heading such as "Answer:" may open the whole working, and not its result."""
    return any("=" in sentence for sentence in following[1:]) and len(following[0].split()) > 4
