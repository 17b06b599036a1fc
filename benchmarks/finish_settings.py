"""What other thresholds and alphas would do for `finish`, on the development questions of a bank that ships.

python benchmarks/finish_settings.py MODEL DATASET --thresholds 0.74 0.6 --alphas 0.018 0.035 [--dtype bfloat16]
"""

import argparse
from dataclasses import replace
from itertools import product
from statistics import fmean

from tabulate import tabulate

from sophia_eval.bank.shelf import Shelf
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.steering.arms import Arm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("dataset")
    parser.add_argument("--thresholds", nargs="+", type=float, required=True)
    parser.add_argument("--alphas", nargs="+", type=float, required=True)
    parser.add_argument("--dtype")
    arguments = parser.parse_args()
    dataset, bank = arguments.dataset, Shelf(None, arguments.model)[arguments.dataset]
    benchmark = find_benchmark(dataset)
    problems = [
        each
        for each in benchmark.problems(benchmark.fitting_split())
        if bank.key(each.question) in bank.questions["development"]
    ]
    generator = SteeredGenerator.from_pretrained(arguments.model, LoadOptions(dtype=arguments.dtype))
    settings = list(product(arguments.thresholds, arguments.alphas))
    made = {}
    for number, gate in enumerate(arguments.thresholds):
        gated = replace(bank, recipes={"finish": replace(bank.recipes["finish"], settings={"threshold": gate})})
        arms = (Arm(), *(Arm("sophia", "finish", alpha) for alpha in arguments.alphas))
        requests = [generator.request(dataset, each.question, bank.max_tokens, arms, gated) for each in problems]
        for result in generator.stream(requests, f"threshold {gate}"):
            made[result.arm and number * len(arguments.alphas) + result.arm, result.request] = result.generation
    rows, greedy = [], fmean(made[0, at].tokens for at in range(len(problems)))
    for arm, setting in enumerate([("greedy", ""), *settings]):
        own = [made[arm, at] for at in range(len(problems))]
        right = sum(benchmark.grade(one, each.gold) for one, each in zip(own, problems, strict=True))
        tokens = fmean(one.tokens for one in own)
        steered = sum(one.steered_tokens > 0 for one in own)
        rows.append([*setting, steered, f"{tokens:.0f} ({tokens / greedy - 1:+.0%})", f"{right}/{len(own)}"])
    print(tabulate(rows, ["Threshold", "Alpha", "Steered", "Tokens", "Correct"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
