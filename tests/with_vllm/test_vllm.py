"""vLLM gives the native engine's results. These need a venv with vLLM: `scripts/test-vllm` makes one, and runs them."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny

from sophia_eval.bank.presets import DEMO_MODEL
from sophia_eval.bank.store import Bank
from sophia_eval.store import launches
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")

SMALL = {"enforce_eager": True, "max_model_len": 512, "block_size": 32, "kv_cache_memory_bytes": 2**28}
ARGUMENTS = ",".join(f"{name}={value}" for name, value in SMALL.items())
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def python(*arguments, code=0, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        env=os.environ | {"TRITON_INTERPRET": "0"} | LOCAL | variables,
        timeout=900,
    )
    assert done.returncode == code, done.stderr[-4000:]
    return done


def compare(kind, folder, thorough=False, variables=None, **arguments):
    given = [kind, str(folder), SMALL | {"disable_log_stats": False} | arguments, thorough]
    done = python(Path(__file__).with_name("compare.py"), json.dumps(given), **variables or {})
    return json.loads(done.stdout.splitlines()[-1])


def test_every_recipe_and_baseline_on_llama_with_pre_emption(tmp_path):
    facts = compare(
        "llama", tmp_path, thorough=True, num_gpu_blocks_override=40, max_num_batched_tokens=64, max_num_seqs=64
    )
    assert facts["preempted"]
    assert facts["caches_prefixes"]


def test_gemma_4(tmp_path):
    assert not compare("gemma4_text", tmp_path)["compiled"]


def test_qwen3_on_the_gpus_runner(tmp_path):
    assert compare("qwen3", tmp_path, variables={"TRITON_INTERPRET": "1"}, max_num_seqs=16)["second_runner"]


def test_compiled(tmp_path):
    assert compare("llama", tmp_path, enforce_eager=False)["compiled"]


def test_tensor_parallelism(tmp_path):
    assert compare("qwen3", tmp_path, thorough=True, tensor_parallel_size=2)["workers"] == 2


def test_smollm2(tmp_path):
    assert compare(DEMO_MODEL, tmp_path)["workers"] == 1


def test_the_commands_and_lm_eval_and_banks_pass_between_engines(cli, tmp_path):
    model = tiny.save(tiny.model(head_dim=32), tmp_path / "model")
    native, served = tmp_path / "native", tmp_path / "served"
    asked, steering = ["--model", model, "--dataset", "starter"], ["--embedder", model, "--alpha", 0.3]

    def commands(own, other):
        yield ["collect", *asked, "--limit", 30, "--max-tokens", 100, "--out", own / "traces"]
        recipes = ["--recipe", "seal", "--recipe", "paper", "--states", 2, "--prefixes", 2]
        yield ["build", own / "traces", "--model", model, *steering, *recipes, "--out", own / "bank"]
        yield ["run", *asked, *steering, "--limit", 4, "--bank", other / "bank", "--out", own / "run"]

    for words in commands(native, native):
        assert cli(*words).code == 0
    for words in commands(served, native):
        python("-m", "sophia_eval", *words, "--engine", "vllm", "--engine-args", ARGUMENTS)
    assert TraceSet(served / "traces").hash == TraceSet(native / "traces").hash
    ours, theirs = (Bank.load(each / "bank") for each in (native, served))
    assert theirs.vectors["global"] == pytest.approx(ours.vectors["global"], abs=1e-2)
    ours, theirs = (Run.load(each / "run") for each in (native, served))
    for rows in ((theirs.answers, ours.answers), (theirs.replays, ours.replays)):  # a key knows the shorter context
        assert [replace(each, key="") for each in rows[0]] == [replace(each, key="") for each in rows[1]]
    assert "vllm" in theirs.environment["versions"]

    arguments = f"pretrained={model},engine=vllm,bank={served / 'bank'},embedder={model},condition=all,{ARGUMENTS}"
    task = ["--tasks", "sophia_starter", "--limit", 4, "--gen_kwargs", "max_gen_toks=100"]
    python("-m", "lm_eval", "--model", "sophia", "--model_args", arguments, *task, "--output_path", tmp_path / "out")
    assert launches.load_one(tmp_path / "out").answers == Scores.of(ours).answers


WITHOUT_HOOKS = """
import sys
from sophia_eval.cli import main
from sophia_eval.engine.vllm import worker
worker.Tap.forward = lambda self, output: output
sys.exit(main(sys.argv[1:]))
"""


def test_it_never_runs_unsteered_in_silence(cli, tmp_path):
    model = tiny.model(head_dim=32)
    tiny.bank(model, model).save(tmp_path / "bank")
    run = ["run", "--model", tiny.save(model, tmp_path / "model"), "--dataset", "starter", "--recipe", "finish"]
    run += ["--bank", tmp_path / "bank", "--limit", 1, "--prefixes", 0, "--engine", "vllm", "--out", tmp_path / "run"]
    assert "a patch does not move" in python("-c", WITHOUT_HOOKS, *run, "--engine-args", ARGUMENTS, code=2).stderr
    assert "cannot take async_scheduling=True" in cli(*run, "--engine-args", "async_scheduling=True").error


UNREDUCED = """
from sophia_eval.engine.vllm import worker
from vllm.distributed import get_tensor_model_parallel_rank

class Worker(worker.SteeredWorker):
    def load_model(self, **options):
        whole = worker.Tap.forward
        worker.Tap.forward = lambda tap, out: whole(tap, (out[0] * (1 + get_tensor_model_parallel_rank()), *out[1:]))
        super().load_model(**options)
"""
WITH_THAT_WORKER = """
import sys, vllm
from sophia_eval.cli import main
start = vllm.LLM
vllm.LLM = lambda *arguments, **options: start(*arguments, **options | {"worker_cls": "unreduced.Worker"})
sys.exit(main(sys.argv[1:]))
"""


def test_a_model_whose_devices_each_see_a_part_of_the_stream_is_refused(tmp_path):
    (tmp_path / "unreduced.py").write_text(UNREDUCED)
    collect = ["collect", "--model", tiny.save(tiny.model(head_dim=32), tmp_path / "model"), "--dataset", "starter"]
    collect += ["--limit", 1, "--max-tokens", 5, "--out", tmp_path / "traces", "--engine", "vllm", "--engine-args"]
    arguments = f"{ARGUMENTS},tensor_parallel_size=2"
    done = python("-c", WITH_THAT_WORKER, *collect, arguments, code=2, PYTHONPATH=str(tmp_path))
    assert "only a part of its residual stream" in done.stderr


# The embedder's cache holds a few of a batch's texts.
CRAMPED = """
from sophia_eval.engine.native import paged
paged.pages_that_fit = lambda layers, share: 24
"""
# vLLM imports Gemma 4's image processor. torchvision's compiled operators do not load beside a CPU's torch.
WITH_TORCHVISION = """
import sys, torch
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
sys.path.append(f"{sys.prefix}/vision")
"""
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 32}
STAND_INS = {
    "qwen3-4b": ("qwen3", ("<think>", "</think>"), {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-32b": ("qwen3", ("<think>", "</think>"), {"head_dim": 32}),
    "gemma-4": ("gemma4", ("<|channel>", "<channel|>"), {"head_dim": 32, "global_head_dim": 32, "vision": VISION}),
}


@pytest.mark.parametrize(("kind", "delimiters", "shape"), STAND_INS.values(), ids=STAND_INS)
def test_the_grid_finishes_with_no_memory_flag_and_a_cramped_embedder(tmp_path, kind, delimiters, shape):
    words = tiny.tokenizer(delimiters, tiny.TEMPLATE + delimiters[0])
    model, embedder = tiny.model(kind, 0, words, **shape), tiny.model("qwen3", seed=9)
    (tmp_path / "sitecustomize.py").write_text(WITH_TORCHVISION * ("vision" in shape) + CRAMPED)
    (tmp_path / "gsm8k").mkdir()
    for split in ("train", "test"):
        rows = (json.dumps({"question": f"{split} {number * 7919}?", "answer": "#### 4"}) for number in range(40))
        (tmp_path / "gsm8k" / f"{split}.jsonl").write_text("\n".join(rows))
    grid = ["grid", "--model", tiny.save(model, tmp_path / "model"), "--embedder", tiny.save(embedder, tmp_path / "e")]
    grid += ["--dataset", "gsm8k", "--data-dir", tmp_path, "--traces", 40, "--limit", 12, "--max-tokens", 100]
    grid += ["--alpha", 0.3, "--engine", "vllm", "--engine-args", "enforce_eager=True", "--out", tmp_path / "out"]
    python("-m", "sophia_eval", *grid, PYTHONPATH=str(tmp_path))
    scores = Scores.load(tmp_path / "out" / "leaderboard" / "model" / "gsm8k-paper")
    assert len(scores.answers) == 48
    assert scores.replays and any(each.steered_tokens for each in scores.answers)
