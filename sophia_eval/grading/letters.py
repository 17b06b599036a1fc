"""The option that a response chooses. Each rule gives its letter, or None."""

import re
import unicodedata

from sophia_eval.grading import statements
from sophia_eval.grading.latex import last_box, unstyled

# "A", "I" and small letters are also words and variables, so they count only in brackets or where a phrase ends.
_LETTER = (
    r"(?:[(\[\"'“‘]+([A-Ja-hj])[)\]\"'”’.]|([B-HJ])(?![\w'’<>=+^/-])"
    r"|([AIa-e])(?=\s*(?:$|[.,:;)\n。-]))"
    r"|(A)(?= (?:is|because|since|as|and|or)\b| [($\d])|(I)(?= (?:is|because|since)\b))"
)
_FILLER = r"(?i:(?:clearly|therefore|thus|hence|most|likely|probably|the|option|choice|letter),? )*"
_LEADING = re.compile(rf"[\s:]*{_FILLER}{_LETTER}")
_HEDGE = re.compile(r"[\s)]*(?:,|/|or|and)\s*\(?[A-J]\b(?! [a-z]{2}|['’])|[\s)]*(?:or|and) \(?[A-HJ]\b")
_LABELLED = re.compile(r"\(([A-J])\)|(?i:option|choice) \(?([A-J])\b|(?<![\w(])([A-J])\)")
_REJECTED = re.compile(
    r"\b(?:not|neither|incorrect|false|wrong|fails?|tempting|unclear|cannot)\b|n['’]t\b|^If\b", re.IGNORECASE
)
_OPTION_LINE = re.compile(r"^\(?[A-J](?:[).:]|$)", re.MULTILINE)
_VERDICT = r"(?:correct|right|best|closest|final)"
_CHOOSING = re.compile(
    rf"\b(?:{_VERDICT}|my|so the|the) (?:option|choice)(?: here)?\s*(?:is|:|=|(?:would|should|must) be)"
    r"|\b(?:I|we)(?:'d|'ll| would| will| should)? (?:choose|pick|select|go with)\b|故选"
    r"|\b(?:corresponds to|matches|(?:which|this) is) (?=option|choice)|\bthat (?:best|most) [\w ]{1,60}? is\b",
    re.IGNORECASE,
)
_ENDORSED = re.compile(
    rf"(?<![\w'’])([A-J])\)? (?:(?:is|must be) (?:the |our )?(?:{_VERDICT}|answer)|(?:best|most) [a-z]+s)\b"
)


def _leading(text: str) -> str | None:
    match = _LEADING.match(text)
    return None if not match or _HEDGE.match(text, match.end()) else "".join(filter(None, match.groups())).upper()


def _marked(sentence: str) -> str | None:
    """The only letter that the sentence marks as an option, unless it rejects it."""
    marked = {"".join(groups) for groups in _LABELLED.findall(sentence)}
    return marked.pop() if len(marked) == 1 and not _REJECTED.search(sentence) else None


def _named(sentence: str) -> str | None:
    """A bare letter that starts a clause, as in "B takes 12 days, so option D", is a name in the problem."""
    if re.match(r"[A-HJ] (?:and [A-HJ] )?(?!is\b|because|since|as\b|or\b)[a-z]", sentence) and _marked(sentence):
        return _marked(sentence)
    return _leading(sentence) if _LEADING.match(sentence) else _marked(sentence) or chosen(sentence)


def stated(text: str) -> str | None:
    """In tags, or announced as the answer."""
    sentence = statements.tagged(text, _named) or statements.announced(text, _named)
    return _named(sentence) if sentence else None


def chosen(text: str) -> str | None:
    """The last that is picked or called correct, outside a denial or a condition."""
    found = [(cue.start(), _leading(text[cue.end() :][:200])) for cue in _CHOOSING.finditer(text)]
    found += [(match.start(), match[1]) for match in _ENDORSED.finditer(text)]
    meant = [
        (at, letter)
        for at, letter in found
        if letter and not _REJECTED.search(re.split(r"[.;\n] ?|\b(?:so|but) ", text[:at][-200:])[-1])
    ]
    return max(meant)[1] if meant else None


def concluded(text: str) -> str | None:
    """One that the last sentence marks as an option. A list of options is no choice."""
    last = statements.sentences(text)[-1:]
    return (
        _marked(last[0]) if last and not (_OPTION_LINE.match(last[0]) and len(_OPTION_LINE.findall(text)) > 1) else None
    )


def signed_off(text: str) -> str | None:
    """One that is the last line, alone or after a label or an arrow."""
    before, _, last = text.rpartition("\n")
    found = re.fullmatch(r"(?:[\w ]{1,20}:|\W{1,3}>|[→⇒]|\\\w*arrow)?\s*\(?([A-J])\)?\.?", last.strip())
    listed = re.search(r"(?:^|\n)\(?[A-J]\W?$", before)
    return found[1] if found and not (listed or _REJECTED.search(last)) else None


def standing_alone(text: str) -> str | None:
    """One that is the first line, or opens the only line of its kind."""
    lines = [line for line in text.splitlines() if _OPTION_LINE.match(line)]
    return _leading(lines[0]) if len(lines) == 1 or re.match(r"[A-J]\n\n", text) else None


RULES = (stated, signed_off, chosen, concluded, standing_alone)


def final_letter(text: str) -> str | None:
    box = unstyled((last_box(text) or "")[:300]).strip("{} ")
    box = "" if re.match(r"[A-Za-z] ?[=<>+*/^]|[a-z] ?-", box) else box  # a formula is no option
    if letter := _leading(box) or (None if _LEADING.match(box) else _marked(box)):
        return letter
    text = unicodedata.normalize("NFKC", unstyled(statements.tail(text)))
    text = re.sub(r"[*`]|(?<![\w<\"'/])_+|_+\b|\\[()\[\]]", "", text).strip()
    return next((letter for rule in RULES if (letter := rule(text))), None)
