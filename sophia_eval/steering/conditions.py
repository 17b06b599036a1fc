"""The four conditions that share a gate, and what a sceptic would try instead of steering."""

import re

from sophia_eval.bank.recipes import Action
from sophia_eval.errors import SophiaError, require_choice

CONDITIONS = ("greedy", "random", "negative", "sophia")
USUAL_BASELINES = ("penalty", "sampling", "nowait", "cut")
EXITS = ("deer", "budget")  # these take a setting, as `deer:0.9` or `budget:512`
BASELINES = (*USUAL_BASELINES, *EXITS)
PATCHED = ("random", "negative", "global", "sophia")
GATED = (*PATCHED, "cut")  # these cannot run without a bank

REPETITION_PENALTY = 1.1
CUT = Action(patch=False, force="\n\nThe final answer is \\boxed{", answer_within=32)
CLOSE = Action(patch=False, close=True)
NO_WAIT = (  # their tokens are banned while the model reasons
    *("Wait", "Alternatively", "Hmm", "But", "Actually", "However", "Maybe", "Perhaps", "Okay", "Alright", "Oh"),
    "Another",
)


def parse_condition(name: str) -> tuple[str, float | None]:
    """A condition or a baseline, and the setting that may follow it."""
    condition, colon, text = str(name).partition(":")
    require_choice("condition", condition, (*CONDITIONS, "global", *BASELINES))
    if not colon:
        return condition, None
    if condition == "budget" and text.isdecimal() and int(text):
        return condition, int(text)
    if condition == "deer" and re.fullmatch(r"0?\.\d+", text):
        return condition, float(text)
    raise SophiaError(f"cannot read {name}: write a cap as budget:512, or a confidence as deer:0.9")
