"""The page of one leaderboard entry: the command that remakes it, where it came from, and its whole report."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable
from typing import Any

from sophia_eval.bank.presets import layers_text
from sophia_eval.problems.benchmark import BENCHMARKS, TASK_PREFIX
from sophia_eval.problems.questions import FILE_SPLIT
from sophia_eval.reasoning.thinking import STYLES
from sophia_eval.report import markdown
from sophia_eval.report.formats import text
from sophia_eval.report.tables import Table
from sophia_eval.steering.conditions import BASELINES, CONDITIONS
from sophia_eval.store.records import Scores


def remake(scores: Scores) -> list[str]:
    """The arguments of the `run` that makes these scores again, all but `--out` and a bank that does not ship."""
    settings, steps = scores.settings, [step.settings for step in scores.steps()]
    given = None if settings.delimiters in STYLES else settings.delimiters
    prefixes = Counter((each.condition, each.state) for each in scores.replays)
    recipes = list(dict.fromkeys(each.recipe for each in steps))
    conditions = [name for name in settings.conditions if name in CONDITIONS]
    sampling = {name: value for name, value in (settings.sampling or {}).items() if name != "seed"}
    ours = settings.dataset in BENCHMARKS
    asked = sampling | ({"until": settings.stop} if ours and settings.stop else {})

    def swept(values: Iterable[object]) -> list[object]:
        """Nothing, where each recipe took its own from the bank."""
        pairs = set(zip((each.recipe for each in steps), values := list(values), strict=True))
        return list(dict.fromkeys(values)) if len(pairs) == len(recipes) * len(set(values)) else []

    options: dict[str, Any] = {
        "model": settings.model.name,
        "revision": settings.model.revision,
        "dtype": settings.dtype,
        "quantize": settings.quantize,
        "think-start-token": given and given.start,
        "think-end-token": given and given.end,
        "dataset" if ours else "task": settings.dataset.removeprefix(TASK_PREFIX),
        "metric": settings.metric or None,
        "questions": "FILE" if any(answer.split == FILE_SPLIT for answer in scores.answers) else None,
        "recipe": " --recipe ".join(recipes).split(),
        "target": settings.target,
        "limit": len({(each.split, each.index) for each in scores.answers}),
        "prefixes": max(prefixes.values(), default=0),
        "max-tokens": settings.max_tokens,
        "alpha": swept(each.alpha for each in steps),
        "layers": swept(layers_text(each.layers) for each in steps),
        "seed": (settings.sampling or {}).get("seed", settings.seed),
        "min-dwell": settings.min_dwell,
        "samples": settings.samples if settings.samples > 1 else None,
        "gen-kwargs": json.dumps(asked) if asked else None,
        "conditions": conditions if len(conditions) < len(CONDITIONS) else [],
        "baselines": [name for name in settings.conditions if name.partition(":")[0] in BASELINES],
    }
    words = {
        name: value if isinstance(value, list) else [value] for name, value in options.items() if value is not None
    }
    named = [str(word) for name, values in words.items() if values for word in (f"--{name}", *values)]
    return ["run", *named, *["--transfer"] * bool(settings.transferred_from)]


def entry_page(name: str, scores: Scores) -> str:
    settings, model = scores.settings, scores.settings.model
    facts = {
        "Model": f"{settings.model_label}, {settings.dtype}",
        "Revision": model.revision or "none",
        "Weights' fingerprint": model.fingerprint,
        "Bank's hash": settings.bank,
        "Questions' hash": settings.questions,
        "Versions": ", ".join(map(" ".join, scores.environment.get("versions", {}).items())),
        "Hardware": scores.environment.get("hardware", ""),
    }
    command = " ".join(shlex.join(["sophia-eval", *remake(scores), "--out", f"out/{name}"]).splitlines())
    advice = "This command remakes the run. Add `--bank` if its bank does not ship."
    if settings.dataset not in BENCHMARKS:
        advice += " A record holds no task: name its YAML file if it has one, and repeat any flags for its prompt."
    return "\n".join(
        [
            f"# {markdown.escaped(name)}\n",
            text([scores], "markdown"),
            markdown.table(Table("Provenance", ["Item", "Value"], [list(pair) for pair in facts.items()])),
            *([f"{advice}\n", f"```sh\n{command}\n```\n"] if settings.bank else []),
        ]
    )
