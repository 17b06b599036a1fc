"""The option that a response chooses. Each rule gives its letter, or None."""

import re

from sophia_eval.grading import statements
from sophia_eval.grading.latex import last_box, unstyled

# "A" and small letters are also words and variables, so they count only in brackets or where a phrase ends.
_LETTER = (
    r"(?:[(\[\"'“‘]([A-Ea-e])[)\]\"'”’.]|([B-E])(?![\w'’<>=+^/-])"
    r"|([Aa-e])(?=\s*(?:$|[.,:;)\n-]))|(A)(?= (?:is|because|since|as|and|or)\b| \())"
)
_LEADING = re.compile(
    rf"[\s:]*(?:(?i:(?:clearly|therefore|thus|likely|the) )*(?i:option|choice|letter)\s*"
    rf"|(?:clearly|therefore|thus) )?{_LETTER}"
)
_HEDGE = re.compile(r"[\s)]*(?:,|/|or|and)\s*\(?[A-E]\b(?! (?:is|are|does|do)\b)")
_LABELLED = re.compile(r"\(([A-E])\)|(?i:option|choice) \(?([A-E])\b|(?<![\w(])([A-E])\)")
_VERDICT = r"(?:correct|right|best|closest|final)"
_CHOOSING = re.compile(
    rf"\b{_VERDICT} (?:option|choice|one)(?: here)?\s*(?:is|:|=|(?:would|should|must) be)"
    r"|\b(?:I|we) (?:would |will |should )?(?:choose|pick|select|go with)\b"
    r"|\b(?:corresponds to|matches|which is) (?=option|choice)|\b(?:so|the) (?:option|choice) is",
    re.IGNORECASE,
)
_ENDORSED = re.compile(rf"(?<![\w'’])([A-E])\)? (?:is|must be) (?:the |our )?(?:{_VERDICT}|answer)\b")


def _leading(text: str) -> str | None:
    match = _LEADING.match(text)
    return None if not match or _HEDGE.match(text, match.end()) else "".join(filter(None, match.groups())).upper()


def _named(sentence: str) -> str | None:
    """The letter that opens the sentence, or the only one that it marks as an option."""
    marked = {"".join(groups) for groups in _LABELLED.findall(sentence)}
    return _leading(sentence) or (marked.pop() if len(marked) == 1 and not _LEADING.match(sentence) else None)


def stated(text: str) -> str | None:
    """In tags, or announced as the answer."""
    sentence = statements.tagged(text, _named) or statements.announced(text, _named)
    return _named(sentence) if sentence else None


def chosen(text: str) -> str | None:
    """The last that is picked, or called correct."""
    found = [(cue.end(), _leading(text[cue.end() :][:200])) for cue in _CHOOSING.finditer(text)]
    found += [(match.end(), match[1]) for match in _ENDORSED.finditer(text)]
    return max(((at, letter) for at, letter in found if letter), default=(0, None))[1]


def standing_alone(text: str) -> str | None:
    """One that opens the first or the last line. A list of options is no choice."""
    lines = [line for line in text.splitlines() if re.match(r"\(?[A-E](?:[).:]|$)", line)]
    return _leading(lines[0]) if len(lines) == 1 and (text.startswith(lines[0]) or text.endswith(lines[0])) else None


RULES = (stated, chosen, standing_alone)


def final_letter(text: str) -> str | None:
    if letter := _leading(unstyled((last_box(text) or "")[:300])):
        return letter
    text = re.sub(r"[*`]|\b_+|_+\b|\\[()\[\]]", "", unstyled(statements.tail(text))).strip()
    return next((letter for rule in RULES if (letter := rule(text))), None)
