"""The commands and their flags."""

import argparse
import gc
import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from sophia_eval import __version__
from sophia_eval.cli import commands
from sophia_eval.errors import SophiaError
from sophia_eval.pipeline import grid
from sophia_eval.problems.benchmark import BENCHMARKS
from sophia_eval.problems.questions import QUESTION_ROLES
from sophia_eval.steering.conditions import BASELINES


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SophiaError(f"{message}: see `{self.prog} --help`")


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse


def finite_number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")
    return float(text)


def _batch_size(text: str) -> int | None:
    return None if text == "auto" else _at_least(1)(text)


def _tolerance(text: str) -> tuple[str, float]:
    name, _, share = text.partition("=")
    if not 0 <= finite_number(share or "-1") <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a measure and a share from 0 to 1, such as tokens=0.1")
    return name, float(share)


def _hardware(add: Callable[..., Any], generates: bool = True) -> None:
    add("--device", help="default: a GPU if there is one")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 on a GPU, float32 on a CPU")
    add("--parallelize", action="store_true", help="spread the model over all GPUs")
    if generates:
        add("--quantize", choices=("int8",), help="integer linear layers on a CPU: faster, and not exact")
        add("--batch-size", type=_batch_size, help="rows decoded together (default: auto)")


def _thinking(add: Callable[..., Any]) -> None:
    for end, does in (("start", "opens"), ("end", "closes")):
        add(f"--think-{end}-token", metavar="TEXT_OR_ID", help=f"what {does} thinking, where we cannot find it")


def _loading(add: Callable[..., Any], generates: bool = True) -> None:
    _hardware(add, generates)
    if generates:
        _thinking(add)
    add("--revision", help="of the model")
    add(
        "--trust-remote-code", action="store_true", help="for the models that you name, and never one that a bank names"
    )


def _columns(add: Callable[..., Any], roles: Sequence[str]) -> None:
    for role in roles:
        add(f"--{role}-column", metavar="NAME_OR_JMESPATH")


def _questions(add: Callable[..., Any]) -> None:
    add("--model", required=True, help="a hub id or a folder")
    add("--dataset", required=True, choices=BENCHMARKS)
    add("--data-dir", help="read <dataset>/<split>.jsonl here, not from the hub (also SOPHIA_DATA_DIR)")
    add("--questions", metavar="FILE", help="your own questions, prompted and graded as --dataset is")
    _columns(add, QUESTION_ROLES)
    add("--max-tokens", type=_at_least(1), help="the budget of a response")


def _output(add: Callable[..., Any], name: str) -> None:
    add("--out", required=True, type=Path, metavar=name, help="the same command resumes it")
    add("--overwrite", action="store_true", help="replace what is there, if it has other settings")


def _grid(arguments: argparse.Namespace) -> None:
    """Collect, build and run for each of the paper's models and datasets, and make a leaderboard of it all."""
    for words in grid.commands(arguments):
        print(shlex.join(["sophia-eval", *words]), flush=True)
        if not arguments.dry_run:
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
    _output(add, "DIR")

    add = command("collect", commands.collect)
    _questions(add)
    _output(add, "TRACES")
    add("--questions-of", metavar="BANK", help="collect on just the questions that this bank was built from")
    add("--limit", type=_at_least(1), default=500, help="questions (default: 500)")
    add("--layers", help="to record, as 18-35 (default: the paper's, or the upper half)")
    _loading(add)

    add = command("import", commands.import_)
    add("file", type=Path, help="JSONL, JSON, CSV, xlsx or Parquet, also compressed, or an lm-eval sample log")
    add("--dataset", required=True, choices=BENCHMARKS)
    _output(add, "TRACES")
    _columns(add, (*QUESTION_ROLES, "response", "reasoning"))
    for end, does in (("start", "opens"), ("end", "closes")):
        add(f"--think-{end}-token", metavar="TEXT", help=f"what {does} thinking, which every response then has")

    add = command("build", commands.build)
    add("traces", type=Path)
    _output(add, "BANK")
    add("--model", help="the model to steer (default: the one that made the traces)")
    add("--embedder", help="the base model that finds the states (default: the preset's, or Qwen/Qwen3-4B-Base)")
    add("--recipe", action="append", help="to fit; may be repeated, and be module:Class (default: paper and finish)")
    add("--include-text", action="store_true", help="store your held-out questions and responses in the bank")
    add("--layers", help="to patch, as 18-35 (default: those recorded)")
    add("--states", type=_at_least(2), default=5, help="K (default: 5)")
    add("--seed", type=_at_least(0), default=42, help="of K-means, the split and the random control (default: 42)")
    add("--prefixes", type=_at_least(1), default=30, help="held-out prefixes for each state (default: 30)")
    add("--alpha", type=finite_number, help="in place of the preset's or the calibrated one")
    add("--finish-alpha", type=finite_number, help="in place of the calibrated one")
    add("--threshold", type=finite_number, help="of the finish gate, in place of the calibrated one")
    _loading(add)

    add = command("run", commands.run)
    _questions(add)
    add("--bank", help="a bank, or a folder of them by dataset (default: the one that ships)")
    _output(add, "RUN")
    add("--recipe", default="paper", help="paper (default), finish, global, goto, or module:Class")
    add("--baselines", nargs="*", choices=BASELINES, help="add these rows, or all four if none is named")
    add("--limit", type=_at_least(0), help="questions (default: all; 0: the hit rate alone)")
    add("--prefixes", type=_at_least(0), help="replayed for each state (default: all; 0: no hit rate)")
    add("--alpha", type=finite_number)
    add("--layers")
    add("--seed", type=_at_least(0))
    add("--target", type=_at_least(0), help="the state that goto aims for")
    add("--min-dwell", type=_at_least(1), default=2, help="steps in one state before the gate fires (default: 2)")
    add("--traces", help="those that the bank was built from, if it holds no text for its hit rate")
    add("--embedder", help="a local copy of the bank's embedder")
    _loading(add)

    add = command("report", commands.report)
    add("runs", nargs="+", type=Path, metavar="RUN")
    add("--format", default="markdown", choices=("markdown", "csv", "latex", "json", "html"))
    add("--out", type=Path, metavar="FILE", help="default: standard output")

    add = command("record", commands.record)
    add("run", type=Path, metavar="RUN")
    add("--out", required=True, type=Path, metavar="RECORD")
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
    add("--recipe", action="append", choices=("paper", "finish", "global"), help="may be repeated (default: paper)")
    add("--embedder", help="default: each model's preset")
    add("--traces", type=_at_least(1), help="for each bank (default: as many as the paper)")
    add("--alpha", type=finite_number, help="for every run (default: each bank's)")
    add("--limit", type=_at_least(0), help="test questions (default: all; 0: the hit rate alone)")
    add("--max-tokens", type=_at_least(1), help="the budget of a response")
    add("--data-dir", help="read <dataset>/<split>.jsonl here, not from the hub (also SOPHIA_DATA_DIR)")
    add("--dry-run", action="store_true", help="print the commands, and run none")
    _hardware(add)

    add = command("check", commands.check)
    add("run", type=Path, metavar="RUN")
    add("--baseline", required=True, type=Path, metavar="RUN")
    add("--tolerance", type=_tolerance, action="append", default=[], metavar="MEASURE=SHARE", help="may be repeated")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")

    add = command("analyze", commands.analyze)
    add("traces", type=Path)
    _output(add, "DIR")
    add("--embedder", help="default: the preset's, or Qwen/Qwen3-4B-Base")
    add("--limit", type=_at_least(1), help="traces (default: all)")
    add("--window", type=_at_least(1), help="tokens read at once (default: the embedder's context)")
    add("--states", type=_at_least(2), default=5, help="K (default: 5)")
    add("--seed", type=_at_least(0), default=42)
    add("--bank", action="append", default=[], help="show its health, and match its states; may be repeated")
    add("--namer", metavar="MODEL", help="a chat model that names each state")
    _loading(add, generates=False)

    add = command("export", commands.export)
    add("bank", type=Path)
    add("--vector", required=True, help="finish, global, exit.STATE or goto.STATE.TARGET")
    add("--out", required=True, type=Path, metavar="FILE.gguf")
    add("--overwrite", action="store_true")
    return parser
