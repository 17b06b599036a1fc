"""The final expression of a response, and whether it is the gold one."""

import re

from sophia_eval.grading import statements
from sophia_eval.grading.equivalence import equivalent
from sophia_eval.grading.latex import boxes, unstyled
from sophia_eval.grading.numerals import only_number

_LONGEST = 1000  # characters
_FORMULA = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$((?:[^$\\]|\\.)+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_JOINS = re.compile(r"(?:[\s,$]|and|or|\\[(),; \[\]]|\\q?quad|\\text\{ ?(?:and|or) ?\}|\b[a-z](?:_\d)? ?=)*")
_WORD = re.compile(r"[*(]*(?!(?:pi|sqrt|sin|cos|tan|log|ln)\b)(?:[A-Za-z][a-z'’-]+|[aAI])[*,.;:!)]*|i\.e\.,?")
_BRACKETED_WORDS = re.compile(r" \((?:[^()\\]*[^\\a-z()])?[a-z]{4}[^()]*\)")
_LEADING_CLAUSE = re.compile(r"^\W*(?:\w+, )?(?:since|because|if|when|for|as)\b[^,]*, |^.*, so ", re.IGNORECASE)
_TRAILING_CLAUSE = re.compile(r"\b(?:when|since|because|attained|achieved|where|which|if|for)\b")
_PREDICATE = re.compile(r"(?:\b(?:is|are|be|equals)|:)[\s*]*$")
_SINGLED_OUT = re.compile(r"\b([A-Z][a-z]+)\**(?:['’]s(?: \w+){1,2})? \w+ the (?:most|least|\w+est)\b")

_Part = tuple[int, int, str]  # its start, its end and its LaTeX
_SIGNS = str.maketrans(
    {
        "½": "\\frac12",
        "¼": "\\frac14",
        "¾": "\\frac34",
        "π": "\\pi ",
        "∞": "\\infty ",
        "×": "\\times ",
        "·": "\\cdot ",
        "±": "\\pm ",
        "≤": "\\le ",
        "≥": "\\ge ",
        "∪": "\\cup ",
        "²": "^2",
        "³": "^3",
    }
    | {low: f"_{digit}" for digit, low in enumerate("₀₁₂₃₄₅₆₇₈₉")}
)


def is_word(gold: str) -> bool:
    return bool(re.fullmatch(r"[a-zA-Z]{3,}", unstyled(gold).strip()))


def final_expression(text: str, wants_word: bool = False) -> str | None:
    """As LaTeX: the last box, with those listed just before it; or else the mathematics of the answer's sentence."""
    if found := boxes(text):
        return _last_list(text, found) or None
    text = statements.tail(text)
    text = re.sub(
        r"\\begin\{align\*?\}.*?&?=([^=]*?)\\end\{align\*?\}",
        lambda found: f"${found[1].strip()}$",
        text,
        flags=re.DOTALL,
    )
    stated = statements.tagged(text, str.strip) or statements.announced(text, _has_answer)
    if wants_word and not stated and (names := _SINGLED_OUT.findall(text)):
        return names[-1]
    sentence = _BRACKETED_WORDS.sub("", stated or statements.concluded(text, _mathematics) or text.rpartition("\n")[2])
    sentence = main if _mathematics(main := _LEADING_CLAUSE.sub("", sentence)) else sentence
    if not (parts := _mathematics(sentence)):  # a word, such as "even"
        word = re.fullmatch(r"(?:.*\bis (?:an? |the )?)?[\s*]*([\w ]{1,30}?)[\s*.]*", sentence)
        return word[1] if word else None
    first = 0 if stated and not sentence[: parts[0][0]].strip(" *") else _first_predicated(sentence, parts)
    if first is not None:
        return _first_list(sentence, parts[first:])
    clause = _TRAILING_CLAUSE.search(sentence, parts[0][1])
    parts = [part for part in parts if not clause or part[0] < clause.start()]
    return _last_list(sentence, [part for part in parts if not re.fullmatch(r"[a-zA-Z]", part[2])] or parts)


def _mathematics(sentence: str) -> list[_Part]:
    """The formulas of a sentence, and between its words the runs of bare mathematics."""
    parts = [(each.start(), each.end(), "".join(filter(None, each.groups()))) for each in _FORMULA.finditer(sentence)]
    masked = _FORMULA.sub(lambda each: "\n" * len(each[0]), sentence)
    masked = re.sub(r"\S+", lambda each: "\n" * len(each[0]) if _WORD.fullmatch(each[0]) else each[0], masked)
    for run in re.finditer(r"[^\n]+", masked):
        if re.search(r"[\d\\π√½¼¾]", bare := run[0].lstrip(" *,:").rstrip(" *.,:!")):
            parts.append((start := run.start() + run[0].index(bare), start + len(bare), bare))
    return sorted(parts)


def _first_predicated(sentence: str, parts: list[_Part]) -> int | None:
    return next((at for at, part in enumerate(parts) if _PREDICATE.search(sentence[: part[0]])), None)


def same_expression(answer: str, gold: str) -> bool:
    if len(answer) > _LONGEST:
        return False
    tidy = _tidy(answer), _tidy(gold)
    bare = [re.sub(r"\s|(?<=_)\{(\d+)\}", lambda match: match[1] or "", side) for side in tidy]
    if bare[0] == bare[1]:
        return True
    if all(re.fullmatch(r"-?(?:\d{1,40}(?:\.\d{1,40})?|\.\d{1,40})", side) for side in tidy):
        return only_number(tidy[0]) == only_number(tidy[1])
    if all(re.fullmatch(r"[a-zA-Z]{3,}", side) for side in bare):  # words: sympy would multiply their letters
        return bare[0].lower() == bare[1].lower()
    if all(re.fullmatch(r"\w+_\d+", side) for side in bare):  # numerals in a base, which math-verify drops
        return False
    return equivalent(*tidy) or ("%" in answer + gold and equivalent(answer, gold))


def _has_answer(sentence: str) -> object:
    return _mathematics(sentence) or (len(sentence.split()) < 3 and not sentence.endswith(":"))


def _listed(text: str, one: _Part, next_one: _Part) -> bool:
    between = text[one[1] : next_one[0]]
    return bool(len(between) < 40 and re.search(",|and|or", between) and _JOINS.fullmatch(between))


def _last_list(text: str, parts: list[_Part]) -> str:
    """The last part, and those that only commas, "and" or "or" keep from it."""
    first = len(parts) - 1
    while first and _listed(text, parts[first - 1], parts[first]):
        first -= 1
    listed = [content for _, _, content in parts[first:]]
    if len(listed) > 1 and len({re.sub("=.*", "", each).strip() for each in listed}) == 1:  # the values of one unknown
        listed = [each.rpartition("=")[2].strip() for each in listed]
    return ", ".join(dict.fromkeys(listed))


def _first_list(text: str, parts: list[_Part]) -> str:
    end = next((at for at in range(1, len(parts)) if not _listed(text, parts[at - 1], parts[at])), len(parts))
    return _last_list(text, parts[:end])


def _tidy(latex: str) -> str:
    """Without what does not change an answer's value: styling, a trailing unit, thousands separators."""
    latex = re.sub(
        r"(?<=[\d}])[\\, ~]{0,4}\\(?:text|mbox)\{ ?(?!\w*illion|thousand)[a-zA-Z][a-zA-Z ./]+\}(?:\^\{?\d\}?)?$",
        "",
        latex,
    )
    latex = re.sub(
        r"(?:√|(?<!\\)sqrt)\s?(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]*\d|[a-z]))",
        r"\\sqrt{\1\2\3}",
        latex.translate(_SIGNS),
    )
    latex = re.sub(r"\^\{?\\circ\}?|[°%]|(?<=\d)\^?\{? ?(?:st|nd|rd|th)\b\}?[a-z ]*$", "", unstyled(latex))
    latex = re.sub(r"(?<![\\a-z])pi\b", r"\\pi", latex.replace("**", "^"))
    latex = re.sub(r"^(\d+) (\d+)/(\d+)$", r"\1+\2/\3", latex.strip())
    latex = re.sub(r"\^(\d\d+)", r"^{\1}", re.sub(r"(?<=[\d}i]) ?\\approx ?[\d.]+$", "", latex))
    latex = re.sub(r"\\[dt]frac", r"\\frac", latex).strip().rstrip(".")
    if re.fullmatch(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?", latex):
        return latex.replace(",", "")
    return re.sub(r"^\(([A-E])\)$", r"\1", latex)
