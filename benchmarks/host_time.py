"""Microseconds of Python for each token, on a one-layer model whose arithmetic costs next to nothing.

python benchmarks/host_time.py [ROWS] [TOKENS]

On a GPU this is the time between two passes. Speculative decoding is off, as it is there.
"""

import sys
import time
from dataclasses import replace

import torch
from synthetic import random_bank, random_model, random_questions
from tabulate import tabulate

from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.native.runner import Runner
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.request import Request


def contenders(rows, tokens):
    Runner.drafts = False
    model = random_model("thin")
    generator, bank = SteeredGenerator(model, batch_size=rows), random_bank(model, model)
    bank = replace(bank, recipes={"finish": replace(bank.recipes["finish"], settings={"threshold": -1.0})})
    prompts = [model.tokenizer.chat(each)[:8] for each in random_questions(rows)]

    def ours(arm, **options):
        requests = [Request(each, tokens, (arm,), bank, sample=str(each), **options) for each in prompts]
        return lambda: list(generator.stream(requests))

    ids = torch.tensor(prompts, device=model.device)
    return {
        "generate": lambda: model.network.generate(
            ids, attention_mask=ids >= 0, max_new_tokens=tokens, do_sample=False
        ),
        "greedy": ours(Arm()),
        "finish": ours(Arm("finish")),
        "penalty": ours(Arm("penalty")),
        "top-p": ours(Arm(), sampling=Sampling(0.6, top_p=0.95)),
    }


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(rows=256, tokens=128):
    best = {name: min(seconds(work) for _ in range(4)) for name, work in contenders(rows, tokens).items()}
    table = [[name, 1e6 * each / rows / tokens, each / best["generate"]] for name, each in best.items()]
    print(tabulate(table, ["Contender", "Microseconds a token", "Times generate"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
