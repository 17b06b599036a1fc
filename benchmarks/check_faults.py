"""Whether `check` fails for real faults and passes for harmless changes, on the run that CI checks.

python benchmarks/check_faults.py OUT
"""

import io
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from sophia_eval import cli
from sophia_eval.bank.shelf import Shelf
from sophia_eval.engine.load import LoadOptions
from sophia_eval.pipeline.plan import Plan
from sophia_eval.pipeline.run import run
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.report import regression
from sophia_eval.steering.arms import Arm
from sophia_eval.store.records import Scores

BASELINE = Path(__file__).parents[1] / ".ci" / "baseline"
COLLAPSING_ALPHA = 0.2


def main(out):
    baseline = Scores.load(BASELINE)
    model = baseline.setup.model.name
    bank = Shelf(None, model)["starter"]
    vector = bank.vectors["finish"]

    def with_vector(other):
        fitted = replace(bank.recipes["finish"], vectors={"finish": other})
        return {"bank": replace(bank, recipes={"finish": fitted})}

    noise = np.random.default_rng(0).standard_normal(vector.shape, np.float32)
    cases = {
        "flipped sign": with_vector(-vector),
        "alpha 0": {"alpha": 0.0},
        "random bank": with_vector(noise),
        f"alpha {COLLAPSING_ALPHA}": {"alpha": COLLAPSING_ALPHA},
        "batch size 16, one thread": {"batch_size": 16, "threads": 1},
    }
    questions, prefixes = (
        sum(each.condition == "finish" for each in samples) for samples in (baseline.answers, baseline.replays)
    )
    rows, threads = [], torch.get_num_threads()
    for name, case in cases.items():
        torch.set_num_threads(case.get("threads", threads))
        folder = out / "-".join(name.replace(",", "").split())
        # `check` reads these two conditions alone.
        arms = [Arm("finish", each).given(alpha=case.get("alpha")) for each in ("random", "sophia")]
        starter = find_benchmark("starter")
        plan = Plan(starter, starter.problems("test")[:questions], arms, case.get("bank", bank), prefixes=prefixes)
        scores = Scores.of(run(plan, model, LoadOptions(), folder, batch_size=case.get("batch_size")))
        with redirect_stdout(io.StringIO()):
            code = cli.main(["check", str(folder), "--baseline", str(BASELINE)])
        findings = {finding.name: finding for finding in regression.compare(scores, baseline).findings}
        failed = [key for key, finding in findings.items() if finding.verdict != "pass"]
        means = [f"{findings[key].run:.2f}" for key in ("tokens", "truncated", "hit_rate", "overran")]
        changed = len({*scores.answers, *scores.replays} - {*baseline.answers, *baseline.replays})
        rows.append([name, code, *means, changed, "; ".join(failed)])
    columns = ["Change", "Exit code", "Tokens", "Cut off", "Hit rate", "Overran", "Scores changed", "Failed on"]
    print(tabulate(rows, columns, "github", disable_numparse=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
