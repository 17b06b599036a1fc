"""vLLM gives the native engine's results. These need a venv with vLLM: `scripts/test-vllm` makes one, and runs them."""

import json
import os
import subprocess
import sys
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
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | LOCAL | variables, timeout=900)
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
    assert (theirs.answers, theirs.replays) == (ours.answers, ours.replays)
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
