"""Runs with known records."""

from dataclasses import replace

from sophia_eval import grading
from sophia_eval.reasoning.generation import Generation, Step
from sophia_eval.steering.arms import CONDITIONS
from sophia_eval.store.arms import GREEDY, StoredArm, names
from sophia_eval.store.identity import ModelId
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Answer, ReplayedStep, Run, Setup

SETUP = Setup(ModelId("maker/model", "f"), "float32", "gsm8k", "q", "p", 100, grader=grading.VERSION)


def recipe(control, method="paper", bank="b", prefixes="x", **settings):
    pushes = {} if control in ("greedy", "cut") else {"alpha": 0.05, "layers": "2-3"} | settings
    described = {"bank": bank, "states": 3, "prefixes": prefixes}
    return StoredArm(method, method, "1", {"min_dwell": 2} | pushes, control, bank, **described)


def baseline(method, **settings):
    return StoredArm(method, method, settings=settings, main=next(iter(settings), ""))


def named(arms):
    return dict(zip(names(arms), arms, strict=True))


def answer(condition, index, text="One. So, two."):
    """Greedy is cut off on odd questions and right on every fourth. Sophia mends the odd ones and breaks the first."""
    steered = condition == "sophia" and index % 2 == 1
    cut_off = index % 2 == 1 and not steered
    correct = steered or (index % 4 == 0 and (condition, index) != ("sophia", 0))
    text += " Done." * steered
    steps = (Step(0, 4, 2, 0), Step(4, len(text), 5, 1, index % 2 == 1, steered, repeat=cut_off))
    made = Generation(text, 100 if cut_off else 40, 10 * steered, "budget" if cut_off else "end", False, steps)
    return Answer(condition, f"h{index}", "test", index, f"Question {index} {text}", "7", correct, made)


def run(count=20, text="One. So, two.", arm=None, **changes):
    """`arm` changes the recipe, and `changes` the setup."""
    arms = named([GREEDY, *(recipe(condition, **arm or {}) for condition in CONDITIONS)])
    answers = [
        replace(answer(each.control or "greedy", index, text), condition=name)
        for name, each in arms.items()
        if each.control != "greedy"
        for index in range(count)
    ]
    replays = [
        ReplayedStep(name, f"h{index // 2}", index, index % 2, each.steers and index < 6, each.control == "random", "")
        for name, each in arms.items()
        if each.control
        for index in range(10)
    ]
    return Run(replace(SETUP, **changes), arms, None, {}, tuple(answers), tuple(replays))


def of_answers(made, **changes):
    """From pairs of an arm and, for each question, whether its answer is right and its tokens."""
    arms = named([arm for arm, _ in made])
    answers = [
        Answer(name, f"h{at}", "test", at, f"Q{at}", "7", bool(right), response(tokens, arm.control))
        for (name, arm), (_, results) in zip(arms.items(), made, strict=True)
        for at, (right, tokens) in enumerate(results)
    ]
    return Scores.of(Run(replace(SETUP, **changes), arms, None, {}, tuple(answers), ()))


def response(tokens, steered):
    return Generation("So.", int(tokens), int(bool(steered)), "end", False, (Step(0, 3, int(tokens)),))


def scores(*arguments, **changes):
    return Scores.of(run(*arguments, **changes))
