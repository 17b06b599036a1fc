"""Runs with known records."""

from dataclasses import replace

from sophia_eval import grading
from sophia_eval.reasoning.generation import Generation, Step
from sophia_eval.steering.conditions import CONDITIONS
from sophia_eval.store.identity import ModelId
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Answer, ReplayedStep, Run, RunSettings

SETTINGS = RunSettings(
    model=ModelId("maker/model", "f"),
    dtype="float32",
    dataset="gsm8k",
    questions="q",
    prompt="p",
    max_tokens=100,
    bank="b",
    states=3,
    recipe="paper",
    alpha=0.05,
    layers=(2, 3),
    seed=42,
    target=None,
    min_dwell=2,
    conditions=CONDITIONS,
    prefixes="x",
    grader=grading.VERSION,
)


def answer(condition, index, text="One. So, two."):
    """Greedy is cut off on odd questions and right on every fourth. Sophia mends the odd ones and breaks the first."""
    steered = condition == "sophia" and index % 2 == 1
    cut_off = index % 2 == 1 and not steered
    correct = steered or (index % 4 == 0 and (condition, index) != ("sophia", 0))
    text += " Done." * steered
    steps = (Step(0, 4, 2, 0), Step(4, len(text), 5, 1, index % 2 == 1, steered, repeat=cut_off))
    made = Generation(text, 100 if cut_off else 40, 10 * steered, "budget" if cut_off else "end", False, steps)
    return Answer(condition, f"h{index}", "test", index, f"Question {index} {text}", "7", correct, made)


def run(count=20, text="One. So, two.", **changes):
    answers = [answer(condition, index, text) for condition in CONDITIONS for index in range(count)]
    replays = [
        ReplayedStep(
            condition,
            f"h{index // 2}",
            index,
            index % 2,
            condition == "sophia" and index < 6,
            condition == "random",
            "",
        )
        for condition in CONDITIONS
        for index in range(10)
    ]
    return Run(replace(SETTINGS, **changes), {}, tuple(answers), tuple(replays))


def scores(*arguments, **changes):
    return Scores.of(run(*arguments, **changes))
