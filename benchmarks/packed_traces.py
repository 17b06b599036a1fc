"""Traces of a public benchmark as token ids alone, small enough to commit, and back to a folder that `build` takes.

python benchmarks/packed_traces.py pack TRACES FILE.json
python benchmarks/packed_traces.py unpack benchmarks/traces/SmolLM3-3B-gsm8k.json TRACES

Residuals are not kept, so `build` reads the traces through the model again.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from sophia_eval.engine.load import LoadOptions, load_tokenizer
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.identity import loose_key
from sophia_eval.problems.questions import QuestionIndex
from sophia_eval.store import files
from sophia_eval.store.traces import Origin, Trace, TraceSet, TraceWriter


def pack(folder, file):
    traces = TraceSet(folder)
    rows = [
        {"key": loose_key(trace.question)}
        | {name: getattr(trace, name) for name in ("truncated", "thinking", "tokens")}
        for trace in traces
    ]
    files.write_bytes(file, json.dumps({"origin": asdict(traces.origin), "traces": rows}, separators=",:").encode())


def unpack(file, folder):
    packed = json.loads(file.read_bytes())
    origin = TypeAdapter(Origin).validate_python(packed["origin"] | {"public": True})
    tokenizer = load_tokenizer(
        origin.model.name, LoadOptions(revision=origin.model.revision).thinking_as(origin.delimiters)
    )
    benchmark = find_benchmark(origin.dataset)
    questions = QuestionIndex(benchmark.problems(origin.source), lambda each: loose_key(each.question))
    with files.locked(folder):
        writer = TraceWriter(folder, origin)
        for number, row in enumerate(packed["traces"]):
            problem, text = questions.find(row.pop("key")), tokenizer.decode(row["tokens"])
            trace = Trace(problem.split, problem.index, problem.question, problem.gold, text, None, **row)
            writer[number] = origin.graded(trace, benchmark)
        print(f"{len(writer.seal(len(packed['traces'])))} traces in {folder}")


if __name__ == "__main__":
    {"pack": pack, "unpack": unpack}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
