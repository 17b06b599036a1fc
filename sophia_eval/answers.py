"""Finding the final answer in a response: a box, a number or an option letter."""

import re
import unicodedata
from fractions import Fraction

_TAIL = 4000  # characters searched for an answer that is not boxed
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s{0,9}")
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)
_STYLE = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|operatorname)\s?\{([^{}]*)\}")
_CUE = re.compile(
    r"####(?=\s?[-$\d])|\b(?:answer|result)\b[*_ ]{0,4}(?:is\b|:|=|would be\b|should be\b)|\bfinal answer\b",
    re.IGNORECASE,
)
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    r"(?<![\d^_])(?P<sign>(?<![\w)%])-)?"
    r"(?P<digits>[0-9]{1,3}(?:,[0-9]{3}){1,9}(?![0-9])(?:\.[0-9]{1,30})?|[0-9]{1,40}(?:\.[0-9]{1,30})?|(?<![\w.])\.[0-9]{1,30})"
    r"(?P<exponent>e[-+]?[0-9]{1,2})?(?![0-9])(?: (?P<over>[0-9]{1,9})(?=/))?(?:/(?P<under>[0-9]{1,30}))?"
    rf"(?:\s{{0,3}}(?P<scale>{'|'.join(_SCALES)})\b)?",
    re.IGNORECASE,
)


def last_box(text: str) -> str | None:
    """The contents of the last box: None if there is no box, and empty if it never closes."""
    start = max((match.end() for match in _BOX.finditer(text)), default=None)
    if start is None:
        return None
    if not text.startswith("{", start):
        return re.split(r"[$\s]", text[start : start + 100])[0]
    depth = 0
    for brace in _BRACES.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()].strip()
    return ""


def unstyled(text: str) -> str:
    """Without font commands, spacing commands, currency signs and typographic minus signs."""
    for _ in range(2):
        text = _STYLE.sub(r"\1", text)
    text = re.sub(r"(?<=\d)(?:\\[,;: ]|[\u00a0\u2009\u202f]|,\\[!,] ?|\{,\})(?=\d{3}(?!\d))", ",", text)
    text = re.sub(r"(\\\\)|\\[,;: ]|~|\\q?quad", lambda match: match[1] or " ", text)  # a row break is no space
    text = re.sub(r"\\!|\\?[$€£¥₹]|\\(?:left|right|displaystyle)(?![a-z])", "", text)
    return re.sub("[\u2212\u2013\u2010\u2011]", "-", text).replace("\\%", "%")


def _numbers(text: str) -> list[Fraction | None]:
    """Every number in the text. None stands for a division by zero."""
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", re.sub(r"[²³]|(?<=\d):00(?!\d)", "", unstyled(text)))
    text = unicodedata.normalize("NFKC", text).replace("\u2044", "/")
    text = re.sub(r"(\d?) ?\\[dt]?frac\s?(?:\{(\d+)\}|(\d))\s?(?:\{(\d+)\}|(\d))", _plain_fraction, text)
    values: list[Fraction | None] = []
    for match in _NUMBER.finditer(re.sub(r"\^\{\d\}", "", text)):
        value, under = Fraction(match["digits"].replace(",", "") + (match["exponent"] or "")), int(match["under"] or 1)
        if under:
            value = value + Fraction(int(match["over"]), under) if match["over"] else value / under
            value *= _SCALES.get((match["scale"] or "").lower(), 1) * (-1 if match["sign"] else 1)
        values.append(value if under else None)
    return values


def _plain_fraction(match: re.Match[str]) -> str:
    lead = f"{match[1]} " if match[1] else " " * match[0].startswith(" ")
    return f"{lead}{match[2] or match[3]}/{match[4] or match[5]}"


def only_number(text: str) -> Fraction | None:
    """The value of a short answer such as `x = \\$9,360` or `18 dollars`. None unless it is one plain number."""
    text = text.rpartition("=")[2]
    values = _numbers(text) if len(text) < 300 else []
    return values[0] if len(values) == 1 and not re.search(r"\\sqrt|\\pi|[√π]|\d\^\{?[-\d]|\d!", text) else None


def stated(text: str) -> str | None:
    """The sentence after the last phrase that announces an answer."""
    cues = list(_CUE.finditer(text := text[-_TAIL:]))
    if not cues:
        return None
    return re.split(
        r"(?<=[.!?])\s+(?=[A-Z])|\n", text[cues[-1].end() :].lstrip(" \t\r\n*_:").removeprefix("\\[").lstrip()
    )[0]


def final_number(text: str) -> Fraction | None:
    """A box; else a stated answer; else what the last line stresses; else the last number."""
    if (box := last_box(text)) is not None:
        return only_number(box)
    sentence = stated(text) or ""
    announced = bool(_numbers(sentence))
    line = sentence if announced else text[-_TAIL:].rstrip().rpartition("\n")[2]
    stressed = [span for span in re.findall(r"\*\*([^*]+)\*\*", line) if not span.endswith(":") and _numbers(span)]
    chosen = stressed[0 if announced else -1] if stressed else sentence if announced else ""
    if chosen:
        return (_numbers(chosen.rpartition("=")[2]) or _numbers(chosen))[0]
    return (_numbers(text[-_TAIL:]) or [None])[-1]


def final_expression(text: str) -> str | None:
    """A box, or else a stated answer, as LaTeX."""
    if (box := last_box(text)) is not None:
        return box or None
    sentence = stated(text) or text[-_TAIL:].rstrip().rpartition("\n")[2]
    if formulas := re.findall(r"\$([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", sentence):
        return "".join(formulas[0 if stated(text) else -1])
    if not re.search(r"[^\W\d]{3,} ", sentence):
        return sentence.strip(" *.") or None
    number = final_number(text)
    return None if number is None else str(number)


# "A" and small letters are also words and variables, so they count only in brackets or where a phrase ends.
_LETTER = (
    r"(?:[(\[]([A-Ea-e])[)\]]|([B-E])(?![\w'’<>=+^/-])"
    r"|([Aa-e])(?=\s*(?:$|[.,:;)\n-]))|(A)(?= (?:is|because|and|or)\b))"
)
_LEADING = re.compile(rf"[\s:]*(?:(?i:option|choice|letter)\s*)?{_LETTER}")
_HEDGE = re.compile(r"[\s)]*(?:,|/|or|and)\s*\(?[A-E]\b")
_LETTER_CUE = re.compile(
    r"\b(?:answer|option|choice)(?: to (?:this|the) \w+)?\s*(?:is|:|=|would be|should be|must be)"
    r"|\bfinal answer\b|\bI (?:would |will )?(?:choose|pick|select)\b"
    r"|\b(?:corresponds to|matches|which is) (?=option|choice)",
    re.IGNORECASE,
)
_ENDORSED = re.compile(r"(?:(?i:option|choice) \(?|\()([A-E])\)? is (?:the )?(?:correct|right|best|answer)\b")


def _leading_letter(text: str) -> str | None:
    match = _LEADING.match(text)
    return None if not match or _HEDGE.match(text, match.end()) else "".join(filter(None, match.groups())).upper()


def final_letter(text: str) -> str | None:
    """A boxed letter; else the last one announced as the answer; else one that opens the last line alone."""
    if letter := _leading_letter(unstyled((last_box(text) or "")[:300])):
        return letter
    text = re.sub(r"[*_`]|\\[()\[\]]", "", unstyled(text[-_TAIL:])).strip()
    found = [(cue.end(), _leading_letter(text[cue.end() :][:200])) for cue in _LETTER_CUE.finditer(text)]
    found += [(match.end(), match[1]) for match in _ENDORSED.finditer(text)]
    if named := [(at, letter) for at, letter in found if letter]:
        return max(named)[1]
    options = re.findall(r"^\(?([A-E])(?:[).:]|$)", text, re.MULTILINE)
    return _leading_letter(text.rpartition("\n")[2]) if len(options) == 1 else None  # a list of options is no choice
