"""Replay the stopping rule of `settle` over cached trial answers, with no model: python benchmarks/stopping_rules.py

The cache has SmolLM3-3B's responses to the first 40 questions of each packed set of traces, under vectors that had not
seen them. Each row is a trial: how many tokens the response had, how many the trial cost, its confidence, and whether
it was right. `ends` marks a collapse, or the answer after thinking that ended by itself.

To save time, a response was stopped early. Under `none` and `step@0.05`, that was after three equal trials above 0.97
or 2,300 tokens. Under the other pushes, which have no LogiQA, it was after one above 0.99 or 1,024 tokens.
"""

import csv
from itertools import groupby
from pathlib import Path

import numpy as np
from tabulate import tabulate

CACHE = Path(__file__).parent / "traces/SmolLM3-3B-trials.csv"


def responses():
    with CACHE.open(encoding="utf-8") as file:
        found = groupby(csv.DictReader(file), lambda row: (row["push"], row["dataset"], row["trace"]))
        return {key: list(trials) for key, trials in found}


def outcome(trials, confidence, cap):
    """Percent right and tokens. The last trial stands for the answer."""
    spent = 0
    for trial in trials:
        spent += int(trial["cost"])
        if trial["ends"] == "1" or int(trial["at"]) > cap or float(trial["confidence"]) > confidence:
            break
    return 100 * int(trial["right"]), int(trial["at"]) + spent


def main():
    cached = responses()

    def replay(push, confidence, cap, without=""):
        own = (trials for key, trials in cached.items() if key[0] == push and key[1] != without)
        return np.array([outcome(trials, confidence, cap) for trials in own])

    caps, rows = (512, 1024, 1536), []
    for confidence in (0.9, 0.95, 0.98, 0.99):
        rows.append([confidence, *("{:.1f}, {:.0f}".format(*replay("none", confidence, cap).mean(0)) for cap in caps)])
    print(tabulate(rows, ["Confidence", *(f"Accuracy, tokens at a cap of {cap}" for cap in caps)], "github"), "\n")

    plain, rows = replay("none", 0.98, 1024, "logiqa"), []
    for push in dict.fromkeys(key[0] for key in cached):
        found = replay(push, 0.98, 1024, "logiqa")
        change, margin = (found - plain).mean(0), 1.96 * (found - plain).std(0, ddof=1) / len(found) ** 0.5
        rows.append([push, *found.mean(0), *map("{:+.1f} ± {:.1f}".format, change, margin)])
    print(tabulate(rows, ["Push", "Accuracy", "Tokens", "Change in accuracy", "In tokens"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
