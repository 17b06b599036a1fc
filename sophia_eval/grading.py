"""Marking a response right or wrong. Only what follows the thinking is read."""

import re

from sophia_eval import answers
from sophia_eval.equivalence import equivalent
from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.records import Generation
from sophia_eval.steps import final_text

ANSWER_KINDS = {"gsm8k": "number", "aqua": "letter", "logiqa": "letter", "math": "expression", "starter": "number"}
_LONGEST_EXPRESSION = 1000


def grade(dataset: str, response: str, gold: str) -> bool:
    """Whether the response's final answer is `gold`: a number, LaTeX or an option letter, as the dataset has it."""
    gold = read_gold(dataset, gold)
    text = final_text(response)
    if not text:
        return False
    if ANSWER_KINDS[dataset] == "number":
        return answers.final_number(text) == answers.only_number(gold)
    if ANSWER_KINDS[dataset] == "letter":
        return answers.final_letter(text) == gold
    answer = answers.final_expression(text)
    return answer is not None and len(answer) <= _LONGEST_EXPRESSION and _same_expression(answer, gold)


def grade_generation(dataset: str, generation: Generation, gold: str) -> bool:
    """As `grade`, but a response that the budget cut off, or whose thinking never ended, is wrong."""
    return not generation.truncated and grade(dataset, generation.answer or "", gold)


def read_gold(dataset: str, gold: object) -> str:
    """The final answer in a reference, which may be a worked solution in the style of GSM8K or MATH."""
    require_choice("dataset", dataset, ANSWER_KINDS)
    kind = ANSWER_KINDS[dataset]
    text = str(gold).rpartition("####")[2]
    text = (answers.last_box(text) or text).strip()
    if kind == "letter":
        text = answers.final_letter(text.upper() if len(text) < 4 else text) or ""
    if not text or (kind == "number" and answers.only_number(text) is None):
        raise SophiaError(f"the gold answer {str(gold)[-40:]!r} is not one {kind}: mend it, or choose another dataset")
    return text


def _tidy(latex: str) -> str:
    """Without what does not change an answer's value: styling, a trailing unit, thousands separators."""
    latex = re.sub(
        r"(?<=[\d}])[\\, ~]{0,4}\\(?:text|mbox)\{ ?(?!\w*illion|thousand)[a-zA-Z][a-zA-Z ./]+\}(?:\^\{?\d\}?)?$",
        "",
        latex,
    )
    latex = re.sub(r"\^\{?\\circ\}?|[°%]", "", answers.unstyled(latex))
    latex = re.sub(r"\\[dt]frac", r"\\frac", latex).strip().rstrip(".")
    if re.fullmatch(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?", latex):
        return latex.replace(",", "")
    return re.sub(r"^\(([A-E])\)$", r"\1", latex)


def _same_expression(answer: str, gold: str) -> bool:
    tidy = _tidy(answer), _tidy(gold)
    bare = [re.sub(r"\s|(?<=_)\{(\d+)\}", lambda match: match[1] or "", side) for side in tidy]
    if bare[0] == bare[1]:
        return True
    if all(re.fullmatch(r"-?\d{1,40}(?:\.\d{1,40})?", side) for side in tidy):
        return answers.only_number(tidy[0]) == answers.only_number(tidy[1])
    if all(re.fullmatch(r"[a-zA-Z]{3,}", side) for side in bare):  # words: sympy would multiply their letters
        return bare[0].lower() == bare[1].lower()
    if all(re.fullmatch(r"\w+_\d+", side) for side in bare):  # numerals in a base, which math-verify drops
        return False
    return equivalent(*tidy) or ("%" in answer + gold and equivalent(answer, gold))
