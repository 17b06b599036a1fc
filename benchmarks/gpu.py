"""Speed and batch invariance on a GPU, at Qwen3-4B's shapes with random weights. `scripts/test-gpu` runs it.

python benchmarks/gpu.py [small]

`small` takes a small model and few tokens, and also runs on a CPU. It exits with 1 if a check of equality fails.
"""

import statistics
import sys
import time
from dataclasses import replace

import torch
from synthetic import random_bank, random_model, random_questions
from tabulate import tabulate

from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.native.pages import pages_for
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.steering.arms import Arm, Sampling
from sophia_eval.steering.request import Request


def timed(work):
    wait = torch.cuda.synchronize if torch.cuda.is_available() else int
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def bandwidth(device):
    source = torch.ones(2**30 if device.type == "cuda" else 2**26, device=device)
    return source.nbytes / min(timed(source.sum) for _ in range(5))


@torch.inference_mode()
def one_pass(runner, rows, context):
    """Seconds for one more token of every row, over a cache that is filled with random numbers."""
    with runner.session([context + 64] * rows, 0.8) as session:
        pool, sequences = session.cache.pool, [Sequence([1 + row] * context) for row in range(rows)]
        for each in sequences:
            each.memory, each.cached = pool.take(pages_for(context) + 1), context - 1
        for keys, values in pool.layers:
            keys.normal_(), values.normal_()

        def step():
            passed = session.step(sequences, logits=True)
            for sequence, token in zip(passed.sequences, passed.values.argmax(-1).tolist(), strict=True):
                sequence.append(token, None)

        seconds = statistics.median(timed(step) for _ in range(13))
        for each in sequences:
            session.release(each)
    return seconds


def main(small=False):
    model, scale = random_model("small" if small else "qwen3-4b"), 16 if small else 1
    generator, bank, speed = SteeredGenerator(model), random_bank(model, model), bandwidth(model.device)
    bank = replace(bank, recipes={"finish": replace(bank.recipes["finish"], settings={"threshold": -1.0})})
    runner, table, size = generator.backend.runner, [], 256 // scale
    weights = (
        sum(each.nbytes for each in model.network.parameters()) - model.network.get_input_embeddings().weight.nbytes
    )

    def texts(questions, tokens, arm="greedy", batch=size, **changes):
        generator.backend.batch_size = batch
        chat = model.tokenizer.chat
        requests = [Request(chat(each), tokens, (Arm(arm),), bank, each, each, **changes) for each in questions]
        return [each.token_ids for each in sorted(generator.stream(requests), key=lambda each: each.request)]

    def rate(*arguments, **changes):
        def work():
            return texts(random_questions(size), size, *arguments, **changes)

        return size * size / min(timed(work) for _ in range(2))  # the first captures its graphs

    for rows, context in ((64, 4096 // scale), (16, 16384 // scale)):
        floor = (weights + rows * context * runner.bytes_a_token) / speed
        table.append(
            [f"A pass of {rows} rows of {context}, in times the floor", one_pass(runner, rows, context) / floor, 1.25]
        )
    table.append(["A pass of 16 rows of 512, ms", 1e3 * one_pass(runner, 16, 512), 5.5])
    table.append([f"Greedy, {size} questions of {size} tokens, tokens/s", greedy := rate(), 14000])
    table.append(["`finish`, as a share of that", rate("finish") / greedy, 0.9])
    table.append(["Top-p, as a share of that", rate(sampling=Sampling(0.6, top_p=0.95)) / greedy, 0.7])
    print(f"The device reads {speed / 1e12:.2f} TB/s. CUDA graphs: {bool(runner.gpu and runner.gpu.captures)}.\n")
    print(tabulate(table, ["", "Measured", "Target on an H100"], "github", floatfmt=".2f"), end="\n\n")

    # Random weights are chaotic, so any difference in rounding soon changes a token.
    questions = [each * (1 + 24 // scale * (at % 8 == 0)) for at, each in enumerate(random_questions(100 // scale))]
    whole, few = texts(questions, 96, "finish"), len(questions) // 4
    checks = {
        "The same launch again": texts(questions, 96, "finish") == whole,
        "In batches of 8": texts(questions[:few], 96, "finish", 8) == whole[:few],
        "As a shard": texts(questions[1::2], 96, "finish") == whole[1::2],
    }
    print(tabulate([[name, "equal" if same else "DIFFERENT"] for name, same in checks.items()], ["", "Text"], "github"))
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main("small" in sys.argv))
