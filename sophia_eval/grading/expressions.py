"""The final expression of a response, and whether it is the gold one."""

import re

from sophia_eval.grading import statements
from sophia_eval.grading.equivalence import equivalent
from sophia_eval.grading.latex import boxes, unstyled
from sophia_eval.grading.numbers import final_number
from sophia_eval.grading.numerals import only_number

_LONGEST = 1000  # characters
_FORMULA = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$((?:[^$\\]|\\.)+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_JOINS = re.compile(r"(?:[\s,$]|and|\\[(),; \[\]]|\\q?quad|\\text\{ ?and ?\}|\b[a-z](?:_\d)? ?=)*")
_WORDS = re.compile(r"(?<![\\\w{])[^\W\d]{3,} |\b(?:is|in|of|so|it|we)\b", re.IGNORECASE)
_SIGNS = str.maketrans(
    {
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


def final_expression(text: str) -> str | None:
    """As LaTeX: the last box, with those listed just before it; or else the mathematics of the answer's sentence."""
    if found := boxes(text):
        return _last_list(text, found) or None
    text = statements.tail(text)
    announced = statements.tagged(text, str.strip) or statements.announced(text, _has_answer)
    sentence = announced or statements.concluded(text, lambda each: re.search(r"\d", each) or _FORMULA.search(each))
    if sentence is None:
        return text.strip(" \n*.") if len(text.split()) == 1 else None
    formulas = [
        (each.start(), each.end(), "".join(filter(None, each.groups()))) for each in _FORMULA.finditer(sentence)
    ]
    if opens := [each for each in formulas if re.search(r"(?:^|\b(?:is|are|be|equals)|:)[\s*]*$", sentence[: each[0]])]:
        return _first_list(sentence, formulas[formulas.index(opens[0 if announced and not opens[0][0] else -1]) :])
    if formulas and not re.search(r"\d", sentence[formulas[-1][1] :]):
        return _last_list(sentence, formulas)
    bare = re.split(r"\b(?:is|are|be|equals|Therefore|Thus|Hence|So)\b", sentence)[-1].lstrip(" *:,").rstrip(" *.")
    bare = re.sub(
        r"(?<=[\d)])(?: (?!pi\b|\w*illion|thousand)[A-Za-z]{3,}){1,2}$| \([^()]*[a-z]{4}[^()]*\)$", "", bare
    )  # a unit, or an aside
    if bare and not formulas and not _WORDS.search(bare):
        return bare
    number = final_number(text)
    return None if number is None else str(number)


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
    return (
        re.search(r"\d", sentence)
        or _FORMULA.search(sentence)
        or (len(sentence.split()) < 3 and not sentence.endswith(":"))
    )


def _listed(text: str, one: tuple[int, int, str], next_one: tuple[int, int, str]) -> bool:
    between = text[one[1] : next_one[0]]
    return bool(len(between) < 40 and re.search(",|and", between) and _JOINS.fullmatch(between))


def _last_list(text: str, parts: list[tuple[int, int, str]]) -> str:
    """The last part, and those that only commas or "and" keep from it."""
    first = len(parts) - 1
    while first and _listed(text, parts[first - 1], parts[first]):
        first -= 1
    return ", ".join(dict.fromkeys(content for _, _, content in parts[first:]))


def _first_list(text: str, parts: list[tuple[int, int, str]]) -> str:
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
    latex = re.sub(r"\^\{?\\circ\}?|[°%]", "", unstyled(latex))
    latex = re.sub(r"\\[dt]frac", r"\\frac", latex).strip().rstrip(".")
    if re.fullmatch(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?", latex):
        return latex.replace(",", "")
    return re.sub(r"^\(([A-E])\)$", r"\1", latex)
