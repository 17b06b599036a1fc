"""Every number that a report shows: a mean over one arm's samples, or its paired difference from another arm."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from sophia_eval import stats
from sophia_eval.errors import SophiaError
from sophia_eval.store.records import AnswerScore, ReplayScore

Sample = AnswerScore | ReplayScore
Reader = Callable[[Any], float | None]  # None leaves a sample out

PAIRED_ANSWERS: dict[str, Reader] = {
    "acc": lambda answer: answer.correct,
    "tokens": lambda answer: answer.tokens,
    "truncated": lambda answer: answer.truncated,
    "steered": lambda answer: answer.steered_tokens / max(answer.tokens, 1),
    "repeated": lambda answer: answer.repeats / answer.steps,
}
PAIRED_REPLAYS: dict[str, Reader] = {"hit_rate": lambda replay: replay.hit, "overran": lambda replay: replay.overran}
OTHER_ANSWERS: dict[str, Reader] = {
    "tokens_correct": lambda answer: answer.tokens if answer.correct else None,
    "tokens_incorrect": lambda answer: None if answer.correct else answer.tokens,
    "boxed": lambda answer: None if answer.truncated else answer.boxed,
    "tokens_median": lambda answer: answer.tokens,
    "tokens_thinking": lambda answer: answer.thinking_tokens,
    "tokens_answer": lambda answer: None if answer.thinking_tokens is None else answer.tokens - answer.thinking_tokens,
    "tokens_prompt": lambda answer: answer.prompt_tokens,
    "tokens_embedded": lambda answer: answer.embedded_tokens,
    "after_answer": lambda answer: (
        None if answer.tokens_after_answer is None else answer.tokens_after_answer / answer.thinking_tokens
    ),
}
OTHER_REPLAYS: dict[str, Reader] = {
    "exit_doubts": lambda replay: replay.doubts if replay.hit else None,
    "tokens_step": lambda replay: replay.tokens,
}
READERS = PAIRED_ANSWERS | PAIRED_REPLAYS | OTHER_ANSWERS | OTHER_REPLAYS | {"pass": PAIRED_ANSWERS["acc"]}
_COUNTED = ("acc", "truncated", "hit_rate", "overran", "boxed", "pass", "exit_doubts")


@dataclass(frozen=True)
class Measure:
    """A value with its 95% interval."""

    name: str
    paired: bool  # it is a difference from another arm
    value: float
    low: float
    high: float
    k: int | None  # for a share, how many of the samples count
    n: int
    questions: int  # how many stand behind the n samples


def by_condition(samples: Sequence[Any]) -> dict[str, list[Any]]:
    """By the name of their arm."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.condition].append(sample)
    return groups


def identities(samples: Sequence[Sample]) -> list[tuple[Any, ...]]:
    return [
        (each.question_hash, each.step) if isinstance(each, ReplayScore) else (each.split, each.index, each.sample)
        for each in samples
    ]


def measure(
    name: str, samples: Sequence[Sample], rival: Sequence[Sample] | None = None, most: float = float("inf")
) -> Measure | None:
    """None if no sample has it. `most` is the most tokens that a sample can take."""
    if name == "pass":
        samples, rival = _best_samples(samples), rival and _best_samples(rival)
    read = [(each.question_hash, float(value)) for each in samples if (value := READERS[name](each)) is not None]
    if not read:
        return None
    questions, values = (list(column) for column in zip(*read, strict=True))
    k = int(sum(values)) if name in _COUNTED and not rival else None
    if rival:
        estimate = difference(name, values, _counterparts(name, samples, rival), questions, most)
    elif k is not None:
        estimate = stats.share(values, questions)
    elif name == "tokens_median":
        estimate = stats.median(values, questions)
    elif name.startswith("tokens"):
        estimate = stats.mean(values, questions, (0, max(most, *values)))
    else:
        estimate = stats.mean(values, questions, (0, 1), unseen=(0, 1))
    return Measure(name, bool(rival), estimate.value, estimate.low, estimate.high, k, len(values), len(set(questions)))


def difference(
    name: str, ours: Sequence[float], theirs: Sequence[float], questions: Sequence[str], most: float
) -> stats.Estimate:
    """Of one measure, sample by sample."""
    changes = [one - other for one, other in zip(ours, theirs, strict=True)]
    if name == "tokens":
        return stats.paired(changes, questions, abs(fmean([*ours, *theirs])), most)
    return stats.paired(changes, questions)


def _counterparts(name: str, samples: Sequence[Sample], rival: Sequence[Sample]) -> list[float]:
    """The rival's value for each sample. Where it has another number of samples a question, their mean stands in."""
    values = [float(READERS[name](each) or 0) for each in rival]
    if identities(samples) == identities(rival):
        return values
    by_question = defaultdict(list)
    for each, value in zip(rival, values, strict=True):
        by_question[each.question_hash].append(value)
    if isinstance(rival[0], ReplayScore) or by_question.keys() != {each.question_hash for each in samples}:
        raise SophiaError(
            f"{samples[0].condition} and {rival[0].condition} cover different samples, so they cannot be paired: "
            "run them again"
        )
    return [fmean(by_question[each.question_hash]) for each in samples]


def _best_samples(answers: Sequence[Any]) -> list[Any]:
    """For pass@k: one row for each question, which is a right one if it has any."""
    best: dict[tuple[str, int], Any] = {}
    for each in answers:
        if each.correct or (each.split, each.index) not in best:
            best[each.split, each.index] = replace(each, sample=0)
    return list(best.values())
