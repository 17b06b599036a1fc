"""The final number of a response."""

import re
from collections.abc import Callable
from fractions import Fraction

from sophia_eval.grading import statements
from sophia_eval.grading.latex import boxes
from sophia_eval.grading.numerals import Numeral, in_digits, numerals, only_number

_CIRCUMSTANCE = re.compile(
    r"\b(?:(?<!results )in|after|for|per|over|within|during|at|on|by|with|from|than|into|across|among|between"
    r"|every|each|all|the|first|last|next|h(?:is|er)|their|(?<!total )(?<!profit )(?<!average )of"
    r"|if|when|since|because|given|(?:after|by|of|from) \w+ing|to (?!be\b|pay|spend)[a-z]+)\W{0,4}$",
    re.IGNORECASE,
)
_SUBORDINATE = re.compile(
    r"\b(?:since|because|if|when|whether|although|while|before|until|assuming|given that)\b(?:[^,;]|,(?=\d))*$",
    re.IGNORECASE,
)
_PREDICATE = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals|totals?|get|gives|results in|total of"
    r"|becomes|leaving|leaves(?: \w+ with)?|gives an? [a-z ]+ of)"
    r"(?: about| approximately| exactly)?|:)\W{0,4}$"
)

_NO_ANSWER = re.compile(r"(?:\bnot|\d\W{0,3} or(?: maybe)?|between [$\d,.]+ and)\W{0,3}$|\bcannot (?:be )?determine")
_HEDGE = re.compile(r"\W{0,3}(?:or(?: maybe)?|and)\W{1,4}\d[\d,.]*\W*$")

Rule = Callable[
    [list[Numeral], str, list[Numeral]], list[Numeral]
]  # of the candidates, their sentence, and the working


def not_labels(found: list[Numeral], sentence: str, working: list[Numeral]) -> list[Numeral]:
    """Not the 3 of "3. Add them", "Step 3", "3rd" or "3-day", nor what is in brackets or restated after ", or"."""

    def label(each: Numeral) -> bool:
        listed = not each.before.strip("#* ") and re.match(r"[.)][ *]+[A-Z]", each.after)
        named = re.search(
            r"(?i)\b(?:step|day|week|month|year) $|\bnot $|\([^()]*$|\d[^,.]*, or [^,]*$", each.before
        ) or re.match(r"(?:st|nd|rd|th)\b|-(?:\d|minute|hour|day|week|month|year)", each.after)
        return bool(listed or named)

    return [each for each in found if not label(each)]


def stressed(found: list[Numeral], sentence: str, working: list[Numeral]) -> list[Numeral]:
    """In bold, unless that is a heading."""
    inner = re.sub(r"^\*\*(\w[^*]* \*\*\S.*)\*\*$", r"\1", sentence)  # bold within a bold sentence
    spans = [span for span in re.findall(r"\*\*(.+?)\*\*", inner) if not span.endswith(":")]
    bold = {each.value for span in spans for each in numerals(span)}
    return [each for each in found if each.value in bold]


def main_clause(found: list[Numeral], sentence: str, working: list[Numeral]) -> list[Numeral]:
    """After the last ", so", outside a clause of reason or condition, and before a colon that breaks a total down."""
    concluding = [each for each in found if re.search(r"[,;] (?:and )?(?:so|thus|therefore)\b", each.before)] or found
    if "=" not in sentence:
        concluding = [each for each in concluding if not re.search(r"\d [a-z ]+: ", each.before)] or concluding
    return [each for each in concluding if not _SUBORDINATE.search(each.before)]


def worked_out_here(found: list[Numeral], sentence: str, working: list[Numeral]) -> list[Numeral]:
    """After the sentence's last equals sign, or what that is rounded to."""
    return [each for each in found if _is_result(each)][-1:]


def opening(found: list[Numeral], sentence: str, working: list[Numeral]) -> list[Numeral]:
    """The very first thing said, as in "The answer is 18, after 3 days", but not a subject, as in "3 pens cost $4"."""
    ends_there = r"[%*]*(?: [a-z]+)?[* ]*(?:[,;]|\b(?:after|because|since|as|in|for|if|when)\b)"
    first = re.fullmatch(r"\W*(?:about|approximately)?\W*", found[0].before) and re.match(ends_there, found[0].after)
    return found[:1] if first else []


def worked_out_last(found: list[Numeral], sentence: str, working: list[Numeral]) -> list[Numeral]:
    """The latest result of the working, or a number that the working does not have and that is no circumstance."""
    known, results = {each.value for each in working}, [each.value for each in working if _is_result(each)]
    return [
        each
        for each in found
        if each.value in results[-1:] or (each.value not in known and not _CIRCUMSTANCE.search(each.before))
    ]


def not_circumstances(found: list[Numeral], sentence: str, working: list[Numeral]) -> list[Numeral]:
    """Not "in 3 days" or "the cost of 5 pens", nor the subject of "3 pens cost $4"."""
    return [each for each in found if re.search(r"\w", each.before) and not _CIRCUMSTANCE.search(each.before)]


def predicated(found: list[Numeral], sentence: str, working: list[Numeral]) -> list[Numeral]:
    """The last that something is said to be, unless that only puts it in other units."""
    said = [each for each in found if _PREDICATE.search(each.before)]
    return [each for each in said if not re.search(r"\d [a-z][a-z ]+, which is \W*$", each.before)][-1:]


# Each narrows down the numbers of the answer's sentence, and is passed over if it would leave none.
RULES: tuple[Rule, ...] = (
    not_labels,
    stressed,
    opening,
    main_clause,
    worked_out_here,
    predicated,
    worked_out_last,
    not_circumstances,
)


def final_number(text: str) -> Fraction | None:
    """That of the last box, or else the one that the rules leave of the sentence that states the answer."""
    if found := boxes(text):
        either = (
            len(found) > 1 and text[found[-2][1] : found[-1][0]].strip(" $") == "or" and found[-2][2] != found[-1][2]
        )
        return None if either else only_number(found[-1][2])
    text = statements.tail(text)
    spelt = statements.announced(text, lambda sentence: numerals(in_digits(sentence))) or text
    if not numerals(spelt):
        text = in_digits(text)
    sentence = statements.statement(text, numerals)
    return None if sentence is None else number_in(sentence, text.rpartition(sentence)[0])


def number_in(sentence: str, working: str) -> Fraction | None:
    found, earlier = numerals(sentence), numerals(working)
    for rule in RULES:
        found = rule(found, sentence, earlier) or found
    ranged = re.fullmatch(r"\W*\d+-\d+\W*", sentence)
    return None if _NO_ANSWER.search(found[0].before) or _HEDGE.match(found[0].after) or ranged else found[0].value


def _is_result(numeral: Numeral) -> bool:
    return bool(re.search(r"(?:=|≈|\\approx|round(?:s|ed|ing)?(?: it)? (?:up|down) to)[\s*{]{0,4}$", numeral.before))
