"""The flags that several commands share, and how their values are read."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from sophia_eval.problems.benchmark import BENCHMARKS
from sophia_eval.problems.files.columns import QUESTION_ROLES
from sophia_eval.store.shards import Shard

Add = Callable[..., Any]


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse


def finite_number(text: str) -> float:
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")
    return float(text)


def tolerance(text: str) -> tuple[str, float]:
    name, _, share = text.partition("=")
    if not 0 <= finite_number(share or "-1") <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a measure and a share from 0 to 1, such as tokens=0.1")
    return name, float(share)


def _batch_size(text: str) -> int | None:
    return None if text == "auto" else at_least(1)(text)


def _shard(text: str) -> Shard:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a part and a count, such as 3/8")
    return Shard(int(number), int(count))


def hardware(add: Add, generates: bool = True) -> None:
    add("--device", help="default: a GPU if there is one")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 on a GPU, float32 on a CPU")
    add("--parallelize", action="store_true", help="spread the model over all GPUs")
    if generates:
        add("--engine", choices=("native", "vllm"), default="native", help="who runs the model (default: native)")
        add("--engine-args", metavar="NAME=VALUE,...", help="for vLLM, such as tensor_parallel_size=2")
        add("--quantize", choices=("int8",), help="integer linear layers on a CPU: faster, and not exact")
        add("--batch-size", type=_batch_size, help="rows decoded together (default: auto)")


def thinking(add: Add, metavar: str, when: str) -> None:
    for end, does in (("start", "opens"), ("end", "closes")):
        add(f"--think-{end}-token", metavar=metavar, help=f"what {does} thinking, {when}")


def loading(add: Add, generates: bool = True) -> None:
    hardware(add, generates)
    if generates:
        thinking(add, "TEXT_OR_ID", "where we cannot find it")
    add("--revision", help="of the model")
    add("--trust-remote-code", action="store_true", help="for the models that you name, never one that a bank names")


def columns(add: Add, roles: Sequence[str]) -> None:
    for role in roles:
        add(f"--{role}-column", metavar="NAME_OR_JMESPATH")


def task(add: Add) -> None:
    add("--task", metavar="NAME_OR_YAML", help="a generative lm-eval task, in place of a dataset")
    add("--num-fewshot", type=at_least(0), help="in place of the task's own number of examples")
    add("--system-instruction", help="for the task")
    add("--metric", metavar="NAME[,FILTER]", help="the task's that marks right or wrong (default: its first)")
    add("--enable-thinking", action="store_const", const=True, help="as lm_eval's enable_thinking=True, for a task")


def questions(add: Add) -> None:
    add("--model", required=True, help="a hub id or a folder")
    add("--dataset", choices=BENCHMARKS)
    task(add)
    add("--data-dir", help="read <dataset>/<split>.jsonl here, not from the hub (also SOPHIA_DATA_DIR)")
    add("--questions", metavar="FILE", help="your own questions, prompted and graded as --dataset is")
    columns(add, QUESTION_ROLES)
    add("--max-tokens", type=at_least(1), help="the budget of a response (default: the bank's, or the task's)")


def shard(add: Add, of: str) -> None:
    add("--shard", type=_shard, metavar="I/N", help=f"do part I, from 1, of the {of}")


def output(add: Add, name: str) -> None:
    add("--out", required=True, type=Path, metavar=name, help="the same command resumes it")
    add("--overwrite", action="store_true", help="replace what is there, if it has other settings")
