"""How often our 95% intervals hold the true value, in seeded simulations.

python benchmarks/interval_coverage.py [TRIALS]
"""

import sys
from functools import cache

import numpy as np
from tabulate import tabulate

from sophia_eval import stats

SIZES = (24, 50, 100)
GAINS = (0, 0.005, 0.02, 0.05, 0.1)
CHURN = (0, 0.02, 0.1)  # the share of answers that turn wrong, and as many more that turn right
CHANGED = (0.05, 0.15, 1)  # the share of responses whose length steering changes


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


@cache
def _paired(gained, lost, same):
    return stats.paired([1] * gained + [-1] * lost + [0] * same)


def accuracy(size, gain, churn, trials):
    """A paired difference in the share of right answers."""
    counts = np.random.default_rng(0).multinomial(size, [gain + churn, churn, 1 - gain - 2 * churn], trials)
    return np.mean([holds(_paired(*each), gain) for each in counts.tolist()])


def tokens(size, gain, changed, trials):
    """Lengths with a long tail. Steering touches a share of them, each by its own factor, to save `gain` in all."""
    rng, covered = np.random.default_rng(0), 0
    for _ in range(trials):
        greedy = rng.lognormal(np.log(500) - 0.18, 0.6, size)  # a mean of 500
        saved = greedy * (rng.random(size) < changed) * rng.normal(min(gain / changed, 0.8), 0.25, size)
        estimate = stats.paired(saved.tolist(), None, (greedy - saved / 2).mean(), np.inf)
        covered += holds(estimate, 500 * min(gain, 0.8 * changed))
    return covered / trials


def hit_rate(size, gain, trials, paired):
    """Prefixes from a quarter as many questions, of very different sizes, each with a rate of its own."""
    rng, covered = np.random.default_rng(0), 0
    for _ in range(trials):
        questions = rng.choice(size // 4, size, p=rng.dirichlet(np.ones(size // 4)))
        greedy = rng.random(size) < rng.beta(0.6, 1.4, size // 4)[questions]  # a mean of 0.3
        steered = greedy | (rng.random(size // 4) < gain / 0.7)[questions]
        values = (steered.astype(int) - greedy * paired).tolist()
        covered += holds(
            (stats.paired if paired else stats.share)(values, questions.tolist()), gain + 0.3 * (not paired)
        )
    return covered / trials


def table(trials):
    """By measure and size: the coverage for each true gain, at its worst over the other settings."""
    kinds = {
        "Paired accuracy": lambda size, gain: min(accuracy(size, gain, churn, 5 * trials) for churn in CHURN),
        "Paired tokens": lambda size, gain: min(tokens(size, gain, changed, trials) for changed in CHANGED),
        "Hit rate": lambda size, gain: hit_rate(size, gain, trials, paired=False),
        "Paired hit rate": lambda size, gain: hit_rate(size, gain, trials, paired=True),
    }
    return {(name, size): [kind(size, gain) for gain in GAINS] for name, kind in kinds.items() for size in SIZES}


if __name__ == "__main__":
    rows = [[*key, *(100 * each for each in row)] for key, row in table(int((sys.argv[1:] or [2000])[0])).items()]
    print(tabulate(rows, ["Interval", "n", *(f"Gain {gain:.1%}" for gain in GAINS)], "github", floatfmt=".1f"))
