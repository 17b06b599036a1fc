"""What a finished run already holds of a larger one: with more arms, questions, prefixes or samples."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from sophia_eval.hashing import digest
from sophia_eval.pipeline.plan import Work
from sophia_eval.reasoning.generation import Generation
from sophia_eval.store import files
from sophia_eval.store.runs import ReplayedStep, Run, RunSettings

# Every response depends on these. The other settings say which responses there are, and how they are marked.
_SHARED = (
    *("model", "checkpoint", "dtype", "quantize", "dataset", "prompt", "max_tokens", "bank"),
    *("delimiters", "stopping", "stop", "sampling"),
)


@dataclass(frozen=True)
class Known:
    """By what an arm does, and never by its name."""

    answers: dict[tuple[str, str, int], Generation] = field(default_factory=dict)  # arm, question, sample
    replays: dict[tuple[str, str, int], ReplayedStep] = field(default_factory=dict)  # arm, question's key, step

    def __or__(self, other: "Known") -> "Known":
        return Known(self.answers | other.answers, self.replays | other.replays)


def arm_keys(settings: RunSettings) -> dict[str, str]:
    def key(arm: dict[str, Any]) -> str:
        idle = ("alpha", "layers", "seed") if arm["condition"] == "greedy" else ()
        return digest({name: value for name, value in arm.items() if name not in ("label", *idle)})

    return {name: key(arm) for name, arm in settings.arms.items()}


def known_in(stored: Run, wanted: RunSettings) -> Known:
    old, new = ({name: asdict(each)[name] for name in _SHARED} for each in (stored.settings, wanted))
    if files.differences(old, new) or not stored.settings.arms:
        return Known()
    keys = arm_keys(stored.settings)
    return Known(
        {(keys[each.condition], each.question, each.sample): each.generation for each in stored.answers},
        {(keys[each.condition], each.question_hash, each.step): each for each in stored.replays},
    )


def loses_nothing(stored: Run, work: Work) -> bool:
    """Whether all that the stored run holds would be in the new one."""
    known, keys = known_in(stored, work.settings), arm_keys(work.settings)

    def answers() -> Iterator[tuple[str, str, int]]:
        for arm in work.arms:
            for sample in range(work.settings.samples):
                yield from ((keys[arm.name], problem.question, sample) for problem in work.problems)

    replays = {
        (keys[arm.name], prefix.question_hash, prefix.step)
        for each in work.replays
        for arm in each.arms
        for prefix in each.prefixes
    }
    alike = bool(known.answers or known.replays) and stored.settings.shard == work.settings.shard
    return alike and known.answers.keys() <= set(answers()) and known.replays.keys() <= replays
