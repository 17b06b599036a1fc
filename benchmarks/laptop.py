"""Speed and peak memory of one model on a CPU, with its weights held in each way. See docs/performance.md.

python benchmarks/laptop.py float32 default int8 [--rows 4] [--tokens 24]
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from contenders import GSM8K, load_plainly
from tabulate import tabulate

from sophia_eval.engine import decode
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions, load
from sophia_eval.steering.arms import Arm

LOADERS = {
    "float32": load_plainly,
    "default": lambda name: load(name, LoadOptions("cpu")),
    "int8": lambda name: load(name, LoadOptions(quantize="int8")),
}


def measure(weights, options):
    start = time.perf_counter()
    generator = SteeredGenerator(LOADERS[weights](options.model))
    generator.model.end_tokens = frozenset()  # every row takes its whole budget
    problems = GSM8K.problems("test")[: options.rows]
    requests = [generator.request("gsm8k", each.question, options.tokens, (Arm(),), None) for each in problems]
    times = [time.perf_counter()]
    for _ in decode.generate(
        generator.backend, generator.embedder, requests, lambda tokens: times.append(time.perf_counter())
    ):
        pass
    # Progress is reported twice a pass. In the middle half of a row's passes, all rows write and none reads.
    turns, quarter = times[::2][-options.tokens :], options.tokens // 4
    writing = options.rows * quarter * 2 / (turns[3 * quarter - 1] - turns[quarter - 1])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [weights, times[0] - start, times[-1] - times[0], writing, peak / 2**30]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="+", choices=LOADERS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=24)
    options = parser.parse_args()
    # Each in a process of its own, so that its peak memory is its own.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        rows = [processes.submit(measure, weights, options).result() for weights in options.weights]
    columns = ["Weights", "Seconds to load", "Seconds to answer", "Tokens/s while writing", "Peak GiB"]
    print(tabulate(rows, columns, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
