"""Reading the numbers in a text, however they are written."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

from sophia_eval.grading.latex import unstyled

_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SMALL = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: at for at, word in enumerate(_SMALL.split())} | {
    word: 10 * at for at, word in enumerate(_TENS.split(), 2)
}
_SPELT = re.compile(
    rf"\b(?:(?:{'|'.join(_TENS.split())})(?:[- ](?:{'|'.join(_SMALL.split()[1:10])}))?|{'|'.join(_SMALL.split())})\b",
    re.IGNORECASE,
)
_NUMBER = re.compile(
    r"(?<![\d^_])(?P<sign>(?<![\w)%])-)?"
    r"(?P<digits>[0-9]{1,3}(?:,[0-9]{2}){0,3}(?:,[0-9]{3}){1,9}(?![0-9])(?:\.[0-9]{1,30})?|[0-9]{1,40}(?:\.[0-9]{1,30})?|(?<![\w.])\.[0-9]{1,30})"
    r"(?P<exponent>e[-+]?[0-9]{1,2})?(?![0-9])(?: (?P<over>[0-9]{1,9})(?=/))?(?:/(?P<under>[0-9]{1,30}))?"
    rf"(?:\s{{0,3}}(?P<scale>{'|'.join(_SCALES)})\b)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Numeral:
    value: Fraction | None  # None stands for a division by zero
    before: str  # the text on each side, as far as it can matter
    after: str


def numerals(text: str) -> list[Numeral]:
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", re.sub(r"[²³]|(?<=\d):00(?!\d)", "", unstyled(text)))
    text = unicodedata.normalize("NFKC", text).replace("\u2044", "/")
    text = re.sub(r"(\d?) ?\\[dt]?frac\s?(?:\{(\d+)\}|(\d))\s?(?:\{(\d+)\}|(\d))", _plain_fraction, text)
    text = re.sub(r"(?<=[a-z}])\^\{\d\}|\\[()\[\]]", "", text)
    text = re.sub(r"(?<=\d) ?(?:\\times|\\cdot|[×x*]) ?10\^\{?(-?\d\d?)\}?", r"e\1", text)
    text = re.sub(r"(?<![\d.])(\d{1,4})\^\{?(\d\d?)(?!\d)\}?", lambda power: str(int(power[1]) ** int(power[2])), text)
    text = re.sub(r"(?<![\d.,])\d{1,3}(?: \d{3})+(?![\d/])", lambda spaced: spaced[0].replace(" ", ","), text)
    text = re.sub(r"(?<=\d)[kK]\b", " thousand", text)
    found = []
    for match in _NUMBER.finditer(text):
        value, under = Fraction(match["digits"].replace(",", "") + (match["exponent"] or "")), int(match["under"] or 1)
        if under:
            value = value + Fraction(int(match["over"]), under) if match["over"] else value / under
            value *= _SCALES.get((match["scale"] or "").lower(), 1) * (-1 if match["sign"] else 1)
        around = text[max(match.start() - 300, 0) : match.start()], text[match.end() : match.end() + 30]
        found.append(Numeral(value if under else None, *around))
    return found


def _plain_fraction(match: re.Match[str]) -> str:
    lead = f"{match[1]} " if match[1] else " " * match[0].startswith(" ")
    return f"{lead}{match[2] or match[3]}/{match[4] or match[5]}"


def in_digits(text: str) -> str:
    """With the numbers below a hundred that are spelt out."""
    return _SPELT.sub(lambda found: str(sum(_WORDS[word] for word in re.split("[- ]", found[0].lower()))), text)


def only_number(text: str) -> Fraction | None:
    """The value of a short answer such as `x = \\$9,360` or `18 dollars`. None unless it is one plain number."""
    text = text.rpartition("=")[2]
    values = [each.value for each in numerals(text)] if len(text) < 300 else []
    return values[0] if len(values) == 1 and not re.search(r"\\sqrt|\\pi|[√π]|\d\^\{?[-\d]|\d!", text) else None
