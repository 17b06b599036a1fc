"""The commands and their flags."""

import argparse
import gc
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from sophia_eval import __version__
from sophia_eval.cli import commands, flags
from sophia_eval.cli.flags import at_least, finite_number
from sophia_eval.errors import SophiaError
from sophia_eval.pipeline import grid
from sophia_eval.problems.benchmark import BENCHMARKS
from sophia_eval.problems.files.columns import QUESTION_ROLES
from sophia_eval.steering.arms import CONDITIONS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SophiaError(f"{message}: see `{self.prog} --help`")


def _grid(arguments: argparse.Namespace) -> None:
    """Collect, build and run for each of the paper's models and datasets, and make a leaderboard of it all."""
    for words in grid.commands(arguments):
        print(shlex.join(["sophia-eval", *words]), flush=True)
        if arguments.dry_run:
            continue
        if "--engine" in words:  # vLLM gives its devices back only when its process ends
            if subprocess.run([sys.executable, "-m", "sophia_eval", *words], check=False).returncode:
                raise SophiaError(f"{words[0]} failed: mend what it said, and repeat this command")
        else:
            step = make_parser().parse_args(words)
            step.handler(step)
            gc.collect()  # one command's models must leave memory before the next loads its own


def make_parser() -> _Parser:
    parser = _Parser(
        prog="sophia-eval", description="Steer language models out of reasoning self-loops.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    group = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: Callable[[argparse.Namespace], int | None]) -> Callable[..., Any]:
        sub = group.add_parser(name, help=handler.__doc__, description=handler.__doc__, allow_abbrev=False)
        sub.set_defaults(handler=handler)
        return sub.add_argument

    add = command("demo", commands.demo)
    flags.output(add, "DIR")

    add = command("collect", commands.collect)
    flags.questions(add)
    flags.output(add, "TRACES")
    flags.shard(add, "questions")
    add("--questions-of", metavar="BANK", help="collect on just the questions that this bank was built from")
    add("--limit", type=at_least(1), default=500, help="questions (default: 500)")
    add("--layers", help="to record, as 18-35 (default: the paper's, or the upper half)")
    flags.loading(add)

    add = command("import", commands.import_)
    add("file", type=Path, help="JSONL, JSON, CSV, xlsx or Parquet, also compressed, or an lm-eval sample log")
    add("--dataset", required=True, choices=BENCHMARKS)
    flags.output(add, "TRACES_OR_RUN")
    add("--method", metavar="NAME", help="make a run, in which tables call these responses by this name")
    add("--model", help="with --method: the model that wrote them, as a hub id or a folder")
    add("--about", metavar="SENTENCE", help="with --method: what it does, for a leaderboard")
    add("--name", help="with --method: what tables call these questions")
    add("--data-dir", help="read <dataset>/test.jsonl here, not from the hub (also SOPHIA_DATA_DIR)")
    flags.columns(add, (*QUESTION_ROLES, "response", "reasoning", "tokens"))
    flags.thinking(add, "TEXT", "which every response then has")

    add = command("build", commands.build)
    add("traces", type=Path)
    flags.output(add, "BANK")
    add("--model", help="the model to steer (default: the one that made the traces)")
    add("--embedder", help="the base model that finds the states (default: the preset's, or Qwen/Qwen3-4B-Base)")
    add(
        "--recipe",
        action="append",
        help="to fit; may be repeated, and be module:Class (default: paper, advance, finish and conclude)",
    )
    flags.task(add)
    add("--include-text", action="store_true", help="store your held-out questions and responses in the bank")
    add("--layers", help="to patch, as 18-35 (default: those recorded)")
    add("--states", type=at_least(2), default=5, help="K (default: 5)")
    add("--seed", type=at_least(0), default=42, help="of K-means, the split and the random control (default: 42)")
    add("--prefixes", type=at_least(1), default=30, help="for each state; twice that without states (default: 30)")
    add("--alpha", type=finite_number, help="in place of the preset's or the calibrated one")
    for recipe in ("finish", "conclude", "seal"):
        add(f"--{recipe}-alpha", type=finite_number, help="in place of the calibrated one")
    add("--states-from", choices=("embedder", "target"), default="embedder", help="whose hidden states are clustered")
    add("--prefixes-from", choices=("wrong", "all"), default="wrong", help="the held-out responses of the hit rate")
    add("--threshold", type=finite_number, help="of the finish gate, in place of the calibrated one")
    flags.loading(add)

    add = command("run", commands.run)
    flags.questions(add)
    add("--bank", help="a bank, a folder of them, or a GGUF control vector (default: the one that ships)")
    flags.output(add, "RUN")
    flags.shard(add, "questions and prefixes")
    add(
        "--recipe",
        action="append",
        help="paper (default), advance, settle, finish, conclude, seal, global, goto, gguf or module:Class; "
        "may be repeated",
    )
    add("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS, help="default: all four. Greedy always runs")
    add(
        "--baselines",
        nargs="*",
        metavar="NAME",
        help="penalty, sampling, nowait, cut (these four if none is named), nothink, concise, deer[:CONFIDENCE], "
        "budget[:CAP], brief[:CAP], or module:Class",
    )
    add(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="for each method that has it; several values make a sweep. For one method, write METHOD@NAME=VALUE",
    )
    add("--name", help="what tables call the file of --questions")
    add("--answer-cue", metavar="TEXT", help="what goes before a forced answer (default: one that the task can read)")
    add("--samples", type=at_least(1), default=1, metavar="K", help="sampled responses to each question")
    add("--gen-kwargs", metavar="NAME=VALUE,...", help="as for lm_eval, such as temperature=0.6,top_p=0.95")
    add("--transfer", action="store_true", help="allow a bank of another dataset or prompt")
    add("--limit", type=at_least(0), help="questions (default: all; 0: the hit rate alone)")
    add("--shuffle", type=at_least(0), metavar="SEED", help="so that --limit takes a random sample, and not the first")
    add("--prefixes", type=at_least(0), help="the most for each state, or in all (default: all; 0: no hit rate)")
    add("--alpha", type=finite_number, nargs="+", help="several make a sweep (default: the bank's)")
    add("--layers", nargs="+", help="as 18-35; several make a sweep (default: the recipe's)")
    add("--seed", type=at_least(0))
    add("--target", type=at_least(0), help="the state that goto aims for")
    add("--min-dwell", type=at_least(1), help="steps in one state before the gate fires (default: 2)")
    add("--traces", help="those that the bank was built from, if it holds no text for its hit rate")
    add("--embedder", help="a local copy of the bank's embedder")
    flags.loading(add)

    add = command("merge", commands.merge)
    add("parts", nargs="+", type=Path, metavar="PART")
    add("--out", required=True, type=Path, metavar="WHOLE")
    add("--overwrite", action="store_true", help="replace other results")

    add = command("report", commands.report)
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run, a record, or lm-eval's output")
    add(
        "--compare",
        nargs=2,
        metavar="ARM",
        help="print only the first arm minus the second, such as conclude budget:256",
    )
    add("--by", metavar="COLUMN", help="the same tables for each value of a question's column, such as MATH's level")
    add("--plot", choices=("tokens", "alpha", "budget"), help="draw accuracy against this, into a .png, .svg or .pdf")
    add("--format", default="markdown", choices=("markdown", "csv", "latex", "json", "html"))
    add("--out", type=Path, metavar="FILE", help="default: standard output")

    add = command("record", commands.record)
    add("run", type=Path, metavar="RUN")
    add("--out", required=True, type=Path, metavar="RECORD")
    add("--dataset", help="which task of lm-eval's output")
    add("--overwrite", action="store_true", help="replace another record")

    add = command("regrade", commands.regrade)
    add("run", type=Path, metavar="RUN")
    add("--out", required=True, type=Path, metavar="NEW_RUN")

    add = command("leaderboard", commands.leaderboard)
    add("folder", type=Path)

    add = command("grid", _grid)
    add("--out", required=True, type=Path, metavar="DIR", help="the same command resumes it")
    add("--model", action="append", help="may be repeated (default: the paper's three)")
    add("--dataset", action="append", choices=grid.DATASETS, help="may be repeated (default: all four)")
    add(
        "--recipe",
        action="append",
        choices=("paper", "advance", "settle", "finish", "conclude", "seal", "global"),
        help="may be repeated (default: paper)",
    )
    add("--task", action="append", metavar="NAME_OR_YAML", help="an lm-eval task; may be repeated")
    flags.shard(add, "pairs of a model and a dataset")
    add("--embedder", help="default: each model's preset")
    add("--traces", type=at_least(1), help="for each bank (default: as many as the paper)")
    add("--alpha", type=finite_number, help="for every run (default: each bank's)")
    add("--limit", type=at_least(0), help="test questions (default: all; 0: the hit rate alone)")
    add("--max-tokens", type=at_least(1), help="the budget of a response")
    add("--data-dir", help="read <dataset>/<split>.jsonl here, not from the hub (also SOPHIA_DATA_DIR)")
    add("--dry-run", action="store_true", help="print the commands, and run none")
    flags.hardware(add)

    add = command("check", commands.check)
    add("run", type=Path, metavar="RUN")
    add("--baseline", required=True, type=Path, metavar="RUN")
    add(
        "--tolerance",
        type=flags.tolerance,
        action="append",
        default=[],
        metavar="MEASURE=SHARE",
        help="may be repeated",
    )
    add("--other-weights", action="store_true", help="the run is of another checkpoint than the baseline")
    add("--dataset", help="which task of lm-eval's output")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")

    add = command("analyze", commands.analyze)
    add("traces", type=Path)
    flags.output(add, "DIR")
    add("--embedder", help="default: the preset's, or Qwen/Qwen3-4B-Base")
    add("--limit", type=at_least(1), help="traces (default: all)")
    add("--window", type=at_least(1), help="tokens read at once (default: the embedder's context)")
    add("--states", type=at_least(2), default=5, help="K (default: 5)")
    add("--seed", type=at_least(0), default=42)
    add("--bank", action="append", default=[], help="show its health, and match its states; may be repeated")
    add("--namer", metavar="MODEL", help="a chat model that names each state")
    flags.loading(add, generates=False)

    add = command("export", commands.export)
    add("bank", type=Path)
    add("--vector", required=True, help="finish, conclude, seal, global, exit.STATE or goto.STATE.TARGET")
    add("--out", required=True, type=Path, metavar="FILE.gguf")
    add("--overwrite", action="store_true")
    return parser
