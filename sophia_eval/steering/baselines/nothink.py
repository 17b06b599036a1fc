"""`nothink`: the same model with its thinking switched off."""

from sophia_eval.method import Method


class NoThink(Method):
    name = "nothink"
    about = (
        "Thinking is switched off: by the chat template's own switch if it has one, else by an empty thinking block."
    )
    paper = "Ma et al., 2025, Reasoning Models Can Be Effective Without Thinking, arXiv:2504.09858"
    thinks = False
