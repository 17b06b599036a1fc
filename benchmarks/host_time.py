"""Microseconds of Python for each token, on a one-layer model whose arithmetic costs next to nothing.

python benchmarks/host_time.py [ROWS] [TOKENS]

It decodes as on a GPU: without speculative decoding, and with each pass started before the last one's tokens are
looked at. A GPU waits only for the part of this time that lies between choosing tokens and starting the next pass.
"""

import sys
import time
from dataclasses import replace
from unittest.mock import patch

import torch
from synthetic import random_bank, random_model, random_questions
from tabulate import tabulate

from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.native.backend import _Batch
from sophia_eval.engine.native.paged import Paged
from sophia_eval.engine.native.runner import Runner
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.request import Request


def contenders(rows, tokens):
    Runner.drafts, Runner.runs_ahead = False, True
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
    """All that it takes, and the part of that for which a GPU would wait."""
    entered, waits, step, forward = [], [], _Batch.step, Paged._forward

    def note_step(*arguments):
        entered[:] = [time.perf_counter()]
        return step(*arguments)

    def note_forward(*arguments):
        waits.append(time.perf_counter() - entered[0])
        values = forward(*arguments)
        entered[0] = time.perf_counter()
        return values

    with patch.object(_Batch, "step", note_step), patch.object(Paged, "_forward", note_forward):
        start = time.perf_counter()
        work()
        whole = time.perf_counter() - start
    return whole, sum(waits)


def main(rows=256, tokens=128):
    best = {name: min(seconds(work) for _ in range(4)) for name, work in contenders(rows, tokens).items()}
    peer, each = best["generate"][0], 1e6 / rows / tokens
    table = [[name, whole * each, whole / peer, waited * each or None] for name, (whole, waited) in best.items()]
    columns = ["Contender", "Microseconds a token", "Times generate", "Not hidden"]
    print(tabulate(table, columns, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
