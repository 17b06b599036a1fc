"""The paper's analysis of public GSM8K and MATH traces, for docs/findings.md.

python benchmarks/real_states.py OUT --gsm8k FILE... --math FILE...

Each FILE is JSONL with `question`, `response` and `gold`. Wrong answers are rare, so all of them are taken,
with the first 200 right ones.
"""

import argparse
import json
from dataclasses import asdict
from itertools import permutations
from pathlib import Path

import numpy as np

from sophia_eval import cli
from sophia_eval.grading import grade
from sophia_eval.reasoning.states import States
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.report.analysis import agreement
from sophia_eval.store.cache import ArrayCache

DATASETS = ("gsm8k", "math")
RIGHT = 200
WINDOW = 2048
READING = ["--embedder", "HuggingFaceTB/SmolLM2-135M", "--window", str(WINDOW), "--dtype", "bfloat16"]


def chosen(dataset, files):
    right = 0
    for line in (line for file in files for line in file.read_bytes().splitlines()):
        row = json.loads(line)
        correct = grade(dataset, row["response"], row["gold"])
        right += correct
        if right <= RIGHT or not correct:
            yield line


def analysed(dataset, files, out):
    """Runs `import` and `analyze`, and returns the features that they cached."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "chosen.jsonl").write_bytes(b"\n".join(chosen(dataset, files)))
    for words in (
        ["import", f"{out}/chosen.jsonl", "--dataset", dataset, "--out", f"{out}/traces"],
        ["analyze", f"{out}/traces", *READING, "--out", f"{out}/analysis"],
    ):
        if code := cli.main(words):
            raise SystemExit(code)
    found = json.loads((out / "analysis" / "analysis.json").read_bytes())
    cache = ArrayCache(
        out / "traces", "features", (found["embedder"]["fingerprint"], "bfloat16", None), WINDOW, asdict(StepRules())
    )
    return [cache[number]["features"] for number in range(found["traces"])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for dataset in DATASETS:
        parser.add_argument(f"--{dataset}", nargs="+", type=Path, required=True)
    arguments = parser.parse_args()
    features = {name: analysed(name, getattr(arguments, name), arguments.out / name) for name in DATASETS}
    states = {name: States.fit(each, 5, 42) for name, each in features.items()}
    for name, other in permutations(DATASETS):
        rivals = {f"the states of {other}": states[other], "another seed": States.fit(features[name], 5, 43)}
        own = np.concatenate([states[name].assign(each) for each in features[name]])
        for label, rival in rivals.items():
            theirs = np.concatenate([rival.assign(each) for each in features[name]])
            print(f"{name} steps, agreement with {label}: {agreement(own, theirs):.2f}")


if __name__ == "__main__":
    main()
