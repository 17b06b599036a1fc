"""Tokens a second on the same prompts: vLLM, lm-eval, transformers and our conditions. See docs/performance.md."""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from multiprocessing.connection import Connection

import torch
from contenders import prepare
from synthetic import SHAPES
from tabulate import tabulate

from sophia_eval.bank.presets import DEMO_MODEL
from sophia_eval.engine.native.cpu import linear
from sophia_eval.engine.native.lending import lent

REAL = ["greedy", "sophia", "hf:32", "hf:64", "hf:128", "hf:auto", "generate_batch"]
RANDOM = ["greedy", "sophia", "generate:64", "generate:128", "generate_batch"]


def arithmetic_limit(device: torch.device, dtype: torch.dtype) -> float:
    """Multiply-adds a second in a large linear layer, at best."""
    size = 8192 if device.type == "cuda" else 1536
    layer = torch.nn.Linear(size, size, bias=False, device=device, dtype=dtype)
    rows, best = torch.randn(size, size, device=device, dtype=dtype), 0.0
    with torch.inference_mode(), lent({each: twin.forward for each, twin in linear.packed_copies(layer).items()}):
        for _ in range(12):
            start = time.perf_counter()
            layer(rows)[0, 0].item()
            best = max(best, size**3 / (time.perf_counter() - start))
    return best


def contend(name: str, options: argparse.Namespace, pipe: Connection) -> None:
    model, work = prepare(name, options)
    limit = arithmetic_limit(model.device, model.network.dtype)
    table = model.network.get_input_embeddings().weight.numel()  # it is only looked up, unless the head is tied to it
    weights = model.parameters - (0 if model.config.tie_word_embeddings else table)
    pipe.send("loaded")
    start, busy = time.perf_counter(), time.process_time()
    responses = work()
    seconds = time.perf_counter() - start
    cores = (time.process_time() - busy) / seconds
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    memory = torch.cuda.max_memory_allocated() if model.device.type == "cuda" else host
    pipe.send({"responses": responses, "seconds": seconds, "cores": cores, "memory": memory, "limit": limit / weights})


def measure(name: str, options: argparse.Namespace, patience: float | None) -> dict | str:
    """In a process of its own, so that its peak memory is its own."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=contend, args=(name, options, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        return ours.recv() if ours.poll(patience) else f"stopped at {patience:.0f}"
    except EOFError:
        return "failed"
    finally:
        process.kill()
        process.join()


def table(results: dict[str, dict | str]) -> str:
    done = {name: result for name, result in results.items() if isinstance(result, dict)}
    speed = {name: sum(count for _, count in result["responses"]) / result["seconds"] for name, result in done.items()}
    peer = max(
        [name for name in done if name.startswith(("hf", "generate:", "vllm"))] or list(done)[:1], key=speed.__getitem__
    )
    limit = max(result["limit"] for result in done.values())
    rows = []
    for name, result in results.items():
        if isinstance(result, str):
            rows.append([name, result])
            continue
        pairs = list(zip(result["responses"], done[peer]["responses"], strict=False))
        same = sum(ours[0] == theirs[0] for ours, theirs in pairs)
        figures = [
            result["seconds"],
            result["seconds"] / len(result["responses"]),
            result["cores"],
            speed[name],
            speed[name] / speed[peer],
        ]
        rows.append(
            [
                name,
                *(f"{each:.2f}" for each in figures),
                f"{speed[name] / limit:.0%}",
                f"{result['memory'] / 2**30:.2f}",
                f"{same}/{len(pairs)}",
            ]
        )
    columns = [
        "Contender",
        "Seconds",
        "A response",
        "Cores busy",
        "Tokens/s",
        f"Times {peer}",
        f"Of {limit:.0f} tokens/s",
        "Peak GiB",
        "Same text",
    ]
    return tabulate(rows, columns, "github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "contenders",
        nargs="*",
        help="such as hf:64, vllm, greedy@int8, sophia/finish@vllm, greedy*10 or greedy+random+negative+sophia",
    )
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--bank", help="default: the one that ships")
    parser.add_argument("--idle", action="store_true", help="steer finish and conclude so that the text stays greedy's")
    parser.add_argument("--random", choices=SHAPES, help="random weights of this shape, and fixed output lengths")
    parser.add_argument("--questions", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--vllm", type=json.loads, default={}, help="its arguments as JSON, for both it and @vllm")
    parser.add_argument("--compile", action="store_true", help="our decode step through torch.compile")
    parser.add_argument(
        "--patience", type=float, default=3, help="stop a peer at this multiple of the fastest peer's time"
    )
    options = parser.parse_args()
    if options.random and any(name.startswith("hf") for name in options.contenders):
        parser.error("lm-eval needs a real tokenizer: with --random, compare with generate:N")
    results: dict[str, dict | str] = {}
    peer_seconds: list[float] = []
    for name in options.contenders or (RANDOM if options.random else REAL):
        peer = name.startswith(("hf", "generate"))
        result = results[name] = measure(
            name, options, options.patience * min(peer_seconds) if peer and peer_seconds else None
        )
        if isinstance(result, dict):
            peer_seconds += [result["seconds"]] * peer
            print(table(results), file=sys.stderr, end="\n\n")
    print(table(results))


if __name__ == "__main__":
    main()
