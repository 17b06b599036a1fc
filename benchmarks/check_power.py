"""The false-alarm rate of `check` and its power, by resampling a real record.

python benchmarks/check_power.py RECORD RECIPE SAMPLES...

Each trial draws a baseline of that many questions and prefixes from the record, and a run to check against it:
- with noise, a share of the run's samples take the outcomes of others, so the run is as good but not the same;
- with a drop, a share of them lose their steering, and take greedy's outcome.
"""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from tabulate import tabulate

from sophia_eval.report import regression
from sophia_eval.report.measures import by_condition
from sophia_eval.stats import share as proportion
from sophia_eval.store.records import Scores

TRIALS = 200
CASES = [
    *(("noise", share) for share in (0.1, 0.3, 1.0)),
    *(("drop", share) for share in (0.1, 0.15, 0.2, 0.3, 0.4, 0.5)),
]


def draw(samples, recipe, count, kind, share, rng):
    """A baseline's samples, and a run's."""
    groups = by_condition(samples)
    greedy = groups["greedy"] or groups[f"{recipe}/greedy"]
    picks, others = rng.integers(len(greedy), size=(2, count))
    touched = rng.random(count) < share
    before, after = [], []
    for condition in (f"{recipe}/random", recipe):
        for at, (pick, other) in enumerate(zip(picks, others, strict=True)):
            old = new = groups[condition][pick]
            if touched[at]:
                new = groups[condition][other] if kind == "noise" else greedy[pick]
            place = {"condition": condition, "question_hash": str(at), "step" if hasattr(old, "step") else "index": 0}
            before.append(replace(old, **place))
            after.append(replace(new, **place))
    return tuple(before), tuple(after)


def trial(record, recipe, count, kind, share, rng):
    """Whether the check fails, and by what share the run's tokens rose."""
    answers, replays = (draw(samples, recipe, count, kind, share, rng) for samples in (record.answers, record.replays))
    arms = {name: record.arms[name] for name in (f"{recipe}/random", recipe)}
    baseline, run = (replace(record, arms=arms, answers=a, replays=r) for a, r in zip(answers, replays, strict=True))
    check = regression.compare(run, baseline)
    tokens = next(finding for finding in check.findings if finding.name == "tokens")
    return check.outcome[1] == 1, tokens.run / tokens.baseline - 1


def main(folder, recipe, counts):
    record, rng, rows = Scores.load(folder), np.random.default_rng(0), []
    for kind, share in CASES:
        cells, rises = [], []
        for count in counts:
            failed, risen = zip(*(trial(record, recipe, count, kind, share, rng) for _ in range(TRIALS)), strict=True)
            rate = proportion(failed)
            cells.append(f"{100 * rate.value:.1f} [{100 * rate.low:.0f}, {100 * rate.high:.0f}]")
            rises += risen
        rows.append([f"{kind} in {share:.0%}", f"{fmean(rises):+.0%}", *cells])
    columns = ["The run has", "Tokens", *(f"Fails %, n={count}" for count in counts)]
    print(tabulate(rows, columns, "github", disable_numparse=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], [int(count) for count in sys.argv[3:]])
