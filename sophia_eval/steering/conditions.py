"""The four conditions that share a gate, and what a sceptic would try instead of steering."""

from sophia_eval.bank.recipes import Action
from sophia_eval.reasoning.steps import THINKING_MARKERS

CONDITIONS = ("greedy", "random", "negative", "sophia")
BASELINES = ("penalty", "sampling", "nowait", "cut")
PATCHED = ("random", "negative", "sophia")
GATED = (*PATCHED, "cut")  # these cannot run without a bank

REPETITION_PENALTY = 1.1
CUT = Action(patch=False, force="\n\nThe final answer is \\boxed{", answer_within=32)
NO_WAIT = THINKING_MARKERS  # those of one word each have tokens of their own, which are banned while the model reasons
