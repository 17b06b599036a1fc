"""How closely `quantize=int8` follows float32 at each token of a model's own responses.

python benchmarks/int8_agreement.py TRACES [--traces 8] [--tokens 256]
"""

import argparse
import gc
from pathlib import Path

import torch

from sophia_eval.engine.load import LoadOptions, load
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.store.traces import TraceSet


def log_probabilities(traces, tokens, quantize):
    """[position, vocabulary] over the start of each response."""
    model, benchmark = (
        load(traces.origin.model.name, LoadOptions("cpu", quantize=quantize)),
        find_benchmark(traces.origin.dataset),
    )
    rows = []
    for trace in traces:
        response = trace.tokens[:tokens]
        text = torch.tensor([model.tokenizer.chat(benchmark.prompt(trace.question)) + response[:-1]])
        with torch.inference_mode():
            rows.append(model.network(text, use_cache=False, logits_to_keep=len(response)).logits[0].log_softmax(-1))
    return torch.cat(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--traces", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    traces = TraceSet(options.folder, options.traces)
    exact = log_probabilities(traces, options.tokens, None)
    gc.collect()
    rough = log_probabilities(traces, options.tokens, "int8")
    same = (exact.argmax(-1) == rough.argmax(-1)).float().mean()
    divergence = (exact.exp() * (exact - rough)).sum(-1).mean()
    print(
        f"{len(exact)} tokens: the same most likely token at {same:.1%}, and a mean KL divergence of {divergence:.4f}"
    )


if __name__ == "__main__":
    main()
