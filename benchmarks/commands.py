"""Seconds and peak memory of each command, on a small input and on a ten times larger one.

python benchmarks/commands.py [COMMAND...]

Commands that run a model get a tiny random one, so that what is timed is all that lies around the model.
"""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import made_up

from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.reasoning.generation import Generation, Step
from sophia_eval.store.shards import Shard

WORDS = [
    word for word in (Path(__file__).parents[1] / "docs" / "method.md").read_text("utf-8").split() if word.isalpha()
]


def long_run(count):
    """Four conditions that part halfway, each with 30 steps and some 3,000 characters."""
    run, rng = made_up.run(count), random.Random(0)
    steps = tuple(Step(100 * at, 100 * at + 100, 3, at % 3) for at in range(30))

    def text():
        return " ".join(rng.choices(WORDS, k=400))[:1500]

    starts = [text() for _ in range(count)]
    answers = [
        replace(each, generation=Generation(starts[each.index] + text(), 100, 0, "end", False, steps))
        for each in run.answers
    ]
    return replace(run, answers=tuple(answers), replays=())


def prepare(folder, scale):
    """The inputs, in a process of their own: a child's peak memory starts at its parent's."""
    import tiny

    run = long_run(500 * scale)
    run.save(folder / "stored")
    for number in (1, 2):
        own = tuple(each for each in run.answers if each.index % 2 == number - 1)
        part = replace(run, shard=Shard(number, 2), answers=own)
        part.save(folder / f"part{number}")
    rows = (
        {"question": each.question, "answer": each.gold, "response": f"{each.generation.text} \\boxed{{7}}"}
        for each in run.answers[: 500 * scale]
    )
    (folder / "traces.jsonl").write_text("\n".join(map(json.dumps, rows)))
    outside = (
        {"question": problem.question, "response": f"{answer.generation.text} \\boxed{{7}}"}
        for problem, answer in zip(find_benchmark("starter").problems("test")[: 50 * scale], run.answers, strict=False)
    )
    (folder / "outside.jsonl").write_text("\n".join(map(json.dumps, outside)))
    tiny.save(tiny.model(), folder / "model")


def commands(scale):
    model, many = "--model model --dataset starter", 30 * scale
    steering = "pretrained=model,embedder=model,bank=bank,condition=all"
    return {
        "import": (500 * scale, "sophia_eval import traces.jsonl --dataset gsm8k --out imported"),
        "import --method": (50 * scale, f"sophia_eval import outside.jsonl {model} --method theirs --out theirs"),
        "report": (500 * scale, "sophia_eval report stored"),
        "report, HTML": (500 * scale, "sophia_eval report stored --format html --out report.html"),
        "report, LaTeX": (500 * scale, "sophia_eval report stored --format latex"),
        "report, figure": (500 * scale, "sophia_eval report stored --plot tokens --out figure.pdf"),
        "record": (500 * scale, "sophia_eval record stored --out board/entry"),
        "leaderboard": (500 * scale, "sophia_eval leaderboard board"),
        "check": (500 * scale, "sophia_eval check stored --baseline stored"),
        "regrade": (500 * scale, "sophia_eval regrade stored --out regraded"),
        "merge": (500 * scale, "sophia_eval merge part1 part2 --out merged"),
        "collect": (many, f"sophia_eval collect {model} --limit {many} --max-tokens 100 --out traces"),
        "build": (
            many,
            "sophia_eval build traces --model model --embedder model --recipe paper --alpha 0.3 --out bank",
        ),
        "run": (many, f"sophia_eval run {model} --embedder model --bank bank --limit {many} --out run"),
        "lm_eval": (
            many,
            f"lm_eval --model sophia --model_args {steering} --tasks sophia_starter --limit {many} "
            "--gen_kwargs max_gen_toks=100",
        ),
        "analyze": (many, "sophia_eval analyze traces --embedder model --out analysis"),
        "export": (many, "sophia_eval export bank --vector global --out vector.gguf"),
    }


def timed(line, folder):
    start = time.perf_counter()
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen([sys.executable, "-m", *line.split()], cwd=folder, stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{line} failed:\n{(folder / 'log').read_text()[-1000:]}")
    return [f"{time.perf_counter() - start:.1f}", usage.ru_maxrss // (2**20 if sys.platform == "darwin" else 1024)]


def main():
    rows = {}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(prepare, (Path(name), scale))
            for command, (questions, line) in commands(scale).items():
                if not sys.argv[1:] or command.startswith(tuple(sys.argv[1:])):
                    rows.setdefault(command, [command]).extend([questions, *timed(line, Path(name))])
            for page in Path(name).glob("report.html"):
                print(f"The page of {500 * scale} questions has {page.stat().st_size / 2**20:.0f} MiB.")
    print(
        tabulate(rows.values(), ["Command", *["Questions", "Seconds", "Peak MiB"] * 2], "github", disable_numparse=True)
    )


if __name__ == "__main__":
    main()
