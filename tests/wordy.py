"""A tokenizer whose tokens are words, and a loop that drives a rollout with it. Neither needs a model or torch."""

import re
from collections import deque

import numpy as np

from sophia_eval.bank.store import Bank, Fitted
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.reasoning.thinking import candidates
from sophia_eval.steering.request import Request
from sophia_eval.steering.rollout import Rollout
from sophia_eval.steering.turn import Traits
from sophia_eval.store.identity import ModelId

END = 0
LETTERS = "abc"


class Words:
    def __init__(self, delimiters=None, pattern=r" ?\w+|\W"):
        self.pattern = pattern
        self.delimiters, self.hidden, self.words = delimiters, {END: "<end>"}, [""]

    def encode(self, text):
        words = re.findall(self.pattern, text)
        self.words += [word for word in dict.fromkeys(words) if word not in self.words]
        return [self.words.index(word) for word in words]

    def decode(self, tokens):
        return "".join(self.words[token] for token in tokens)

    def spellings(self, word):
        return tuple(token for token, each in enumerate(self.words) if each.strip().lower() == word.lower())

    def opened_by(self, prompt):
        return next((style for style in candidates(self.delimiters) if style.left_open(self.decode(prompt))), None)


def bank(**changes):
    """A step's state is the first of the letters a, b and c that stands alone in it. State c has no vector."""
    vectors = {name: np.eye(3)[[0, 1]] for name in ("exit.0", "exit.1")}
    recipes = {
        "paper": Fitted(0.1, vectors, {"feature.mean": np.zeros(3), "feature.std": np.ones(3), "centroids": np.eye(3)}),
        "finish": Fitted(
            0.1, {"finish": np.ones((2, 3))}, {"probe.mean": np.zeros(3), "probe.std": np.ones(3)}, {"threshold": 0.9}
        ),
    }
    rules = StepRules(plain_piece=8, plain_cap=16, thinking_piece=8, thinking_cap=16)
    return Bank(ModelId("m", "f"), "starter", "p", **{"layers": (1, 2), "recipes": recipes, "rules": rules} | changes)


def vector(text):
    return np.eye(3)[LETTERS.index((re.findall(r"\b[abc]\b", text) or "c")[0])]


def recite(
    text, arm, prompt="?", max_tokens=200, delimiters=None, words=None, probability=1.0, instead=None, **options
):
    """The response of a model that writes `text` come what may, and the tokens that it chose patched or under a ban."""
    words = words or Words(delimiters)
    script = deque([*words.encode(text), END])
    request = Request(words.encode(prompt), max_tokens, (arm,), **{"bank": bank()} | options)
    rollout, patched, banned, decision = Rollout(0, request, Traits(words, frozenset([END]), 999)), [], [], None

    def signals(needs):
        ends = [0, *(piece.end for piece in rollout.pieces)]
        return {need: vector(need.text or words.decode(rollout.tokens[ends[need.piece] : need.end])) for need in needs}

    def apply(decision):
        if decision.takes_back and instead:
            script.clear()
            script.extend([*words.encode(instead), END])
        elif decision.takes_back:  # it writes the same marker again
            script.extendleft(reversed(rollout.tokens[rollout.pieces[-1].end :]))
        return rollout.apply(decision)

    if rollout.replaying:
        [decision] = rollout.decide(signals(rollout.needs()))
        apply(decision)
    while not rollout.ending:
        token = rollout.forced[0] if rollout.forced else script.popleft()
        patched += [token] * bool(decision and decision.patch)
        banned += [token] * bool(rollout.draws()[0].bias)
        needs = rollout.push(token, probability)
        if rollout.steady:
            continue
        [decision] = rollout.decide(signals(needs))
        if needs := apply(decision):
            rollout.decide(signals(needs))
    return rollout.results()[0].generation, words.decode(patched), words.decode(banned)
