"""What only real processes can show: kills, lm-eval's caches, two ranks and the start-up hook."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from sophia_eval.bank.store import Bank
from sophia_eval.store import files
from sophia_eval.store.files import package_data
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet


def python(*arguments, cwd=None, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | variables,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def kill_midway(arguments, folder, pattern):
    """SIGKILL the command once it has stored a few files, and return when each was written."""
    command = [sys.executable, "-m", "sophia_eval", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while len(list(folder.glob(pattern))) < 9:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    assert process.returncode != 0
    return {path: path.stat().st_mtime_ns for path in folder.glob(pattern)}


def test_collect_resumes_after_a_kill(pipeline, cli, tmp_path):
    arguments = [*pipeline.collect, "--batch-size", 4, "--out", tmp_path]
    kept = kill_midway(arguments, tmp_path, "traces/*.json")
    assert "complete.json" in cli("build", tmp_path, *pipeline.build, "--out", tmp_path / "bank").error
    assert cli(*arguments).code == 0
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert TraceSet(tmp_path).hash == TraceSet(pipeline.traces).hash


def test_build_resumes_after_a_kill(pipeline, cli, tmp_path):
    traces = shutil.copytree(
        pipeline.traces, tmp_path / "traces", ignore=shutil.ignore_patterns("features-*", "calibration")
    )
    arguments = ["build", traces, *pipeline.build, "--out", tmp_path / "bank"]
    kept = dict(sorted(kill_midway(arguments, traces, "cache/features-*/*.safetensors").items())[:8])
    assert cli(*arguments).code == 0
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert Bank.load(tmp_path / "bank").hash == Bank.load(pipeline.bank).hash


def test_run_resumes_after_a_kill(pipeline, cli, tmp_path, monkeypatch):
    arguments = [*pipeline.evaluate, "--batch-size", 2, "--out", tmp_path]
    kept = kill_midway(arguments, tmp_path, "journal/*.json")
    monkeypatch.setattr(files, "remove", lambda *paths: None)  # keep the journal, to look at it
    assert cli(*arguments).code == 0
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert Run.load(tmp_path) == Run.load(pipeline.run)


def test_three_shards_equal_the_whole_after_one_was_killed(pipeline, cli, tmp_path):
    parts = [[*pipeline.evaluate, "--batch-size", 1, "--shard", f"{at}/3", "--out", tmp_path / at] for at in "123"]
    kill_midway(parts[1], tmp_path / "2", "journal/*.json")
    merge = ["merge", *(tmp_path / at for at in "123"), "--out", tmp_path / "whole"]
    assert [cli(*parts[0]).code, cli(*parts[2]).code, "2 has no results.json" in cli(*merge).error] == [0, 0, True]
    assert [cli(*parts[1]).code, cli(*merge).code] == [0, 0]
    assert Run.load(tmp_path / "whole") == Run.load(pipeline.run)


CACHED = """
import json, sys
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from sophia_eval.engine.generator import SteeredGenerator

calls, stream = [], SteeredGenerator.stream
SteeredGenerator.stream = lambda self, requests, label: calls.append(requests) or stream(self, requests, label)
found = []
for arguments, task, budget in json.loads(sys.argv[1]):
    calls.clear()
    tasks = TaskManager(include_path=sys.argv[2], include_defaults=False, metadata=arguments)
    results = simple_evaluate(
        "sophia", arguments, [task], limit=3, use_cache="db", cache_requests=True, task_manager=tasks,
        gen_kwargs={"max_gen_toks": budget}, bootstrap_iters=0,
    )
    found.append({"fresh": bool(calls), "events": [sample["doc"]["sophia"] for sample in results["samples"][task]]})
print(json.dumps(found))
"""


def test_lm_evals_caches_keep_configurations_apart(pipeline, cli, tmp_path):
    assert cli("build", pipeline.traces, *pipeline.build, "--seed", 7, "--out", tmp_path / "other").code == 0
    other = {"bank": str(tmp_path / "other")}
    changes = [{"condition": "greedy"}, {}, {"alpha": 0.6}, {"recipe": "global"}, other]
    jobs = [(pipeline.arguments | change, "sophia_starter", 100) for change in changes]
    jobs += [(pipeline.arguments, "sophia_starter", 20)]
    jobs += [(pipeline.arguments | change, "sophia_hit_rate", 100) for change in ({}, other)]

    def evaluate(jobs):
        output = python(
            "-c", CACHED, json.dumps(jobs), package_data("tasks"), cwd=tmp_path, LM_HARNESS_CACHE_PATH=str(tmp_path)
        )
        return json.loads(output.splitlines()[-1])

    cold, warm = evaluate(jobs), evaluate(jobs[:2])
    assert all(job["fresh"] for job in cold)
    assert len({json.dumps(job["events"]) for job in cold}) == len(jobs)
    assert warm == [job | {"fresh": False} for job in cold[:2]]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks():
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    return [*launcher, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]


def test_the_stock_command_on_two_ranks_equals_one(pipeline, tmp_path):
    arguments = ",".join(f"{key}={value}" for key, value in pipeline.arguments.items())
    command = [
        "-m",
        "lm_eval",
        "--model",
        "sophia",
        "--model_args",
        arguments,
        "--tasks",
        "sophia_starter",
        "--limit",
        5,
    ]
    python(
        *two_ranks(),
        *command,
        "--gen_kwargs",
        "max_gen_toks=100",
        "--log_samples",
        "--output_path",
        "out",
        cwd=tmp_path,
        HF_TOKEN="hf_secret",
    )
    [log], [results] = tmp_path.glob("out/*/samples_*.jsonl"), tmp_path.glob("out/*/results_*.json")
    logged = sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])
    assert [json.loads(line)["doc_id"] for line in log.read_bytes().splitlines()] == [
        0,
        2,
        4,
        1,
        3,
    ]  # two ranks did run
    expected = [answer["generation"] for answer in json.loads((pipeline.run / "results.json").read_text())["answers"]]
    assert [sample["doc"]["sophia"] for sample in logged] == expected[18:23]
    assert b"hf_secret" not in log.read_bytes() + results.read_bytes()
    python("-m", "sophia_eval", "import", log, "--dataset", "starter", "--out", tmp_path / "imported")
    assert {(trace.response, trace.truncated) for trace in TraceSet(tmp_path / "imported")} == {
        (made["text"].replace("\r\n", "\n"), made["ending"] == "budget") for made in expected[18:23]
    }


def test_collect_on_two_ranks_equals_one(pipeline, tmp_path):
    python(*two_ranks(), "-m", "sophia_eval", *pipeline.collect, "--out", tmp_path)
    assert TraceSet(tmp_path).hash == TraceSet(pipeline.traces).hash


def test_run_under_torchrun_shards_and_merges_by_itself(pipeline, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    printed = python(
        *torchrun, "--master-port", free_port(), "-m", "sophia_eval", *pipeline.evaluate, "--out", tmp_path
    )
    assert Run.load(tmp_path) == Run.load(pipeline.run)
    assert (printed.count("### Accuracy"), (tmp_path / "shards").exists()) == (1, False)


@pytest.mark.parametrize(("switch", "expected"), [("", "True True"), ("1", "False True")])
def test_the_start_up_hook_is_lazy_and_can_be_turned_off(tmp_path, switch, expected):
    script = """
import sys
loaded = {name for name in sys.modules if name.startswith(("sophia", "lm_eval", "torch"))}
assert loaded == {"sophia_eval", "sophia_eval.startup"}
import lm_eval.models
from lm_eval.api.registry import model_registry
print("sophia" in model_registry, "hf" in model_registry)
"""
    assert python("-c", script, cwd=tmp_path, SOPHIA_NO_HOOK=switch).strip() == expected


def test_the_engine_imports_without_lm_eval_and_datasets():
    script = (
        "import sys; sys.modules.update(lm_eval=None, datasets=None); import sophia_eval.engine.generator; print('ok')"
    )
    assert python("-c", script).strip() == "ok"


def test_a_reader_that_stops_early_is_no_error(pipeline):
    command = [sys.executable, "-m", "sophia_eval", "report", pipeline.run]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("limit", ["unlimited", "1"])
def test_a_numba_cache_that_is_empty_or_cannot_be_saved_costs_only_time(tmp_path, limit):
    script = (
        "import numpy as np; from sophia_eval.engine.native.cpu import fused; rows = np.ones((1, 1, 2), np.float32);"
        "fused.add_positions(rows, 1, rows[0], rows[0]); print(rows.ravel())"
    )
    python("-c", script, NUMBA_CACHE_DIR=str(tmp_path))
    [index] = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")
    command = ["bash", "-c", f'ulimit -f {limit}; "$0" -Bc "$1"', sys.executable, script]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert done.stdout == "[0. 2.]\n", done.stderr
