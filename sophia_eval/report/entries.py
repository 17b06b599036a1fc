"""One entry of a leaderboard: where it came from, and the command that remakes it."""

import json
import shlex
from collections import Counter
from typing import Any

from sophia_eval.problems.benchmark import BENCHMARKS, TASK_PREFIX
from sophia_eval.problems.questions import FILE_SPLIT
from sophia_eval.reasoning.thinking import STYLES
from sophia_eval.report.table import Table
from sophia_eval.steering.arms import CONDITIONS
from sophia_eval.store.arms import StoredArm
from sophia_eval.store.records import Scores


def remake(scores: Scores) -> list[str]:
    """The arguments of the `run` that makes these scores again, all but `--out` and a bank that does not ship."""
    setup, arms = scores.setup, list(scores.arms.values())
    given = None if setup.delimiters in STYLES else setup.delimiters
    prefixes = Counter((each.condition, each.state) for each in scores.replays)
    sampling = {name: value for name, value in (setup.sampling or {}).items() if name != "seed"}
    ours = setup.dataset in BENCHMARKS
    asked = sampling | ({"until": setup.stop} if ours and setup.stop else {})
    fullest = [
        arm
        for arm in arms
        if arm.control
        and not any(arm.goes_with(other) and other.settings.keys() > arm.settings.keys() for other in arms)
    ]
    conditions = [name for name in CONDITIONS if name in ("greedy", *(arm.control for arm in arms))]
    baselines = [_spelled(arm) for arm in arms if not arm.control and arm.method != "greedy"]
    options: dict[str, Any] = {
        "model": setup.model.name,
        "revision": setup.model.revision,
        "dtype": setup.dtype,
        "quantize": setup.quantize,
        "think-start-token": given and given.start,
        "think-end-token": given and given.end,
        "dataset" if ours else "task": setup.dataset.removeprefix(TASK_PREFIX),
        "metric": setup.metric or None,
        "questions": "FILE" if any(answer.split == FILE_SPLIT for answer in scores.answers) else None,
        "name": setup.name or None,
        "recipe": " --recipe ".join(dict.fromkeys(map(_spelled, fullest))).split(),
        "limit": len({(each.split, each.index) for each in scores.answers}),
        "shuffle": setup.shuffle,
        "prefixes": max(prefixes.values(), default=0),
        "max-tokens": setup.max_tokens,
        "seed": (setup.sampling or {}).get("seed") if sampling.get("temperature") else None,
        "samples": setup.samples if setup.samples > 1 else None,
        "gen-kwargs": json.dumps(asked) if asked else None,
        "answer-cue": setup.cue or None,
        "conditions": conditions if len(conditions) < len(CONDITIONS) else [],
        "baselines": ["cut"] * any(arm.control == "cut" for arm in arms) + baselines,
    }
    words = {
        name: value if isinstance(value, list) else [value] for name, value in options.items() if value is not None
    }
    named = [str(word) for name, values in words.items() if values for word in (f"--{name}", *values)]
    return ["run", *named, *["--transfer"] * any(arm.transferred_from for arm in arms)]


def _spelled(arm: StoredArm) -> str:
    settings = {name: value for name, value in arm.settings.items() if value not in (None, "") and name != arm.main}
    main = f":{arm.settings[arm.main]}" if arm.main else ""
    return "".join([arm.method, main, *(f"@{name}={value}" for name, value in settings.items())])


def provenance(scores: Scores) -> Table:
    setup, model = scores.setup, scores.setup.model
    facts = {
        "Model": ", ".join(filter(None, (setup.model_label, setup.dtype))),
        "Revision": model.revision,
        "Weights' fingerprint": model.fingerprint,
        "Questions' hash": setup.questions,
        "Versions": ", ".join(map(" ".join, scores.environment.get("versions", {}).items())),
        "Hardware": scores.environment.get("hardware"),
    }
    return Table("Provenance", ["Item", "Value"], [[name, value] for name, value in facts.items() if value])


def command(name: str, scores: Scores) -> tuple[str, str]:
    """A sentence about the command that remakes an entry, and that command. Outside responses have none."""
    if any(arm.outside for arm in scores.arms.values()):
        return "These responses were decoded by another system, and brought in with the command import.", ""
    advice = "This command remakes the run. Add --bank if its bank does not ship."
    if scores.setup.dataset not in BENCHMARKS:
        advice += " A record holds no task: name its YAML file if it has one, and repeat any flags for its prompt."
    return advice, " ".join(shlex.join(["sophia-eval", *remake(scores), "--out", f"out/{name}"]).splitlines())
