"""Marking a response right or wrong. Only what follows the thinking is read."""

import re

from sophia_eval.errors import SophiaError, require_choice
from sophia_eval.grading.expressions import final_expression, is_word, same_expression
from sophia_eval.grading.latex import last_box
from sophia_eval.grading.letters import final_letter
from sophia_eval.grading.numbers import final_number
from sophia_eval.grading.numerals import only_number
from sophia_eval.grading.statements import before_next_question
from sophia_eval.reasoning.thinking import final_text

VERSION = 3  # goes up with any change that can alter a verdict
ANSWER_KINDS = {"gsm8k": "number", "aqua": "letter", "logiqa": "letter", "math": "expression", "starter": "number"}


def grade(dataset: str, response: str, gold: str) -> bool:
    """Whether the response's final answer is `gold`: a number, LaTeX or an option letter, as the dataset has it."""
    gold = read_gold(dataset, gold)
    text = final_text(response)
    if not text:
        return False
    text = before_next_question(text)
    if ANSWER_KINDS[dataset] == "number":
        return final_number(text) == only_number(gold)
    if ANSWER_KINDS[dataset] == "letter":
        return final_letter(text) == gold
    answer = final_expression(text, is_word(gold))
    return answer is not None and same_expression(answer, gold)


def is_boxed(answer: str) -> bool:
    return bool(last_box(answer))


def read_gold(dataset: str, gold: object) -> str:
    """The final answer in a reference, which may be a worked solution in the style of GSM8K or MATH."""
    require_choice("dataset", dataset, ANSWER_KINDS)
    kind = ANSWER_KINDS[dataset]
    text = str(gold).rpartition("####")[2]
    worked = kind == "expression" and (last_box(text) or re.search(r"\banswer is\b", text))
    text = ((final_expression(text) if worked else last_box(text)) or text).strip()
    if kind == "letter":
        text = final_letter(text.upper() if len(text) < 4 else text) or ""
    if not text or (kind == "number" and only_number(text) is None):
        raise SophiaError(f"the gold answer {str(gold)[-40:]!r} is not one {kind}: mend it, or choose another dataset")
    return text
