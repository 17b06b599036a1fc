"""How the `finish` gate treats real reasoning traces, read through a small model. See docs/results.md.

The scale and the threshold are fitted on some correct traces, by `build`'s own rule, and judged on all the others.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from sophia_eval.bank.recipes.finish import TOUCHED, lowest_threshold, similarities
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import load
from sophia_eval.hashing import digest
from sophia_eval.pipeline.activations import Corpus
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.identity import question_hash
from sophia_eval.reasoning.states import Scale
from sophia_eval.store.traces import TraceSet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", type=Path, help="imported traces, of which the correct ones are read")
    parser.add_argument("looping", type=Path, nargs="+", help="imported traces, of which those cut off are read")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layer", type=int, default=14)
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--development", type=int, default=40)
    parser.add_argument("--reported", type=int, default=60)
    options = parser.parse_args()
    model = load(options.model, num_hidden_layers=options.layer + 1)  # no later layer is read

    def traces_in(folder: Path) -> list:
        traces = TraceSet(folder)
        corpus = Corpus(traces, find_benchmark(traces.origin.dataset), model.tokenizer)
        return [(folder.name, trace, partial(corpus.document, number)) for number, trace in enumerate(traces)]

    correct = [each for each in traces_in(options.sound) if each[1].correct]
    correct.sort(key=lambda each: digest(question_hash(each[1].question)))
    correct = correct[: options.development + options.reported]
    loops = [each for folder in options.looping for each in traces_in(folder) if each[1].truncated]
    documents, pieces = zip(*(read() for *_, read in (*correct, *loops)), strict=True)
    with tqdm(unit=" tokens") as progress:
        pooled = SteeredGenerator(model).backend.pool(documents, (options.layer,), options.window, progress.update)
        found = [(each.means[:, 0], own) for each, own in zip(pooled, pieces, strict=True)]

    scale = Scale.fit(np.concatenate([means for means, _ in found[: options.development]]))
    near = [similarities(pieces, means, scale) for means, pieces in found]
    threshold = lowest_threshold((max(each[:-1], default=-1.0) for each in near[: options.development]), TOUCHED)
    fires = [
        [piece.known_at for piece, value in zip(pieces[:-1], values, strict=False) if value >= threshold]
        for (_, pieces), values in zip(found, near, strict=True)
    ]
    reported = range(options.development, len(correct))
    print(f"threshold {threshold:.3f}, from {options.development} correct traces")
    print(f"fires in {sum(bool(fires[at]) for at in reported)} of {len(reported)} other correct traces,", end=" ")
    print(f"at {sum(len(fires[at]) for at in reported)} of their {sum(len(near[at]) - 1 for at in reported)} pieces\n")
    rows = [
        [
            name,
            trace.index,
            found[at][1][-1].end,
            next(iter(fires[at]), "never"),
            f"{len(fires[at])}/{len(near[at]) - 1}",
            max(near[at]),
        ]
        for at, (name, trace, _) in enumerate(loops, len(correct))
    ]
    print(
        tabulate(
            rows,
            ["Traces", "Row", "Tokens", "First fires at", "Pieces fired", "Peak similarity"],
            "github",
            floatfmt=".3f",
        )
    )


if __name__ == "__main__":
    main()
