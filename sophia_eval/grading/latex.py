"""Boxes and styling in LaTeX."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s{0,9}")
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)
_STYLE = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|normal)?|math(?:bf|rm|it|sf)|boldsymbol|bm|mbox|operatorname)\s?\{([^{}]*)\}"
)


def boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and contents of the last few boxes. One that never closes is empty.

    One with nothing in it is passed over: models echo it from the prompt.
    """
    found = []
    for match in list(_BOX.finditer(text))[-12:]:
        start, depth = match.end(), 0
        if not text.startswith("{", start):
            content = re.split(r"[$\s]", text[start : start + 100])[0]
            found.append((match.start(), start + len(content), content))
            continue
        for brace in _BRACES.finditer(text, start):
            if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
                found.append((match.start(), brace.end(), text[start + 1 : brace.start()].strip()))
                break
        else:
            found.append((match.start(), len(text), ""))
    return [box for box in found if box[2] or not text[box[0] : box[1]].endswith("}")]


def last_box(text: str) -> str | None:
    return found[-1][2] if (found := boxes(text)) else None


def unstyled(text: str) -> str:
    """Without font commands, spacing commands, currency signs and typographic minus signs."""
    for _ in range(2):
        text = _STYLE.sub(r"\1", text)
    text = re.sub(r"(?<=\d)(?:\\[,;: ]|[\u00a0\u2009\u202f]|,\\[!,] ?|\{,\})(?=\d{3}(?!\d))", ",", text)
    text = re.sub(r"(\\\\)|\\[,;: ]|~|\\q?quad", lambda match: match[1] or " ", text)  # a row break is no space
    text = re.sub(r"\\!|\\?[$€£¥₹]|\\(?:left|right|displaystyle)(?![a-z])", "", text)
    return re.sub("[\u2212\u2013\u2010\u2011]", "-", text).replace("\\%", "%")
