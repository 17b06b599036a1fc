import json
import shutil
import tracemalloc
from dataclasses import replace

import gguf
import numpy as np
import pytest

from sophia_eval import grading
from sophia_eval.bank.store import Bank
from sophia_eval.reasoning.states import States, unit
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.report import analysis
from sophia_eval.store.cache import ArrayCache
from sophia_eval.store.traces import Origin, Trace, TraceWriter


def plant(folder, paths, width=6):
    """Traces that pass through given states, each (states, correct)."""
    writer = TraceWriter(folder, Origin("gsm8k", "made up", StepRules()))
    rng, cache = np.random.default_rng(0), ArrayCache(folder, "features")
    centres = 10 * rng.standard_normal((5, width), np.float32)
    for number, (states, correct) in enumerate(paths):
        text = "".join(f" Wait, in {state}." for state in states)
        writer[number] = Trace("file", number, f"Q{number}", "1", text, correct, False, False, grader=grading.VERSION)
        features = centres[states] + rng.standard_normal((len(states), width), np.float32) / 10
        cache[number] = {
            "features": features,
            "tokens": np.full(len(states), 10),
            "windows": np.array([1 + (number == 0)]),
        }
    return writer.seal(len(paths)), cache


def test_known_paths_give_known_numbers(tmp_path):
    paths = (
        [([0, 1, 2], True)] * 4
        + [([0, 0, 1, 1, 2], True)] * 2
        + [([0, 1, 0, 2, 2], False)] * 2
        + [([0, *[2] * 19], False)]
    )
    found = analysis.analyse(*plant(tmp_path, paths), 3, 42, {})
    assert found["transitions"] == [[2, 8, 3], [2, 2, 6], [0, 0, 20]]
    assert found["mass"] == pytest.approx({"dwell": 24 / 43, "forward": 17 / 43, "backward": 2 / 43})
    assert found["groups"]["incorrect"]["tokens"]["value"] == 100
    assert found["groups"]["incorrect"]["longest_run"]["value"] == pytest.approx(23 / 3)
    assert (found["matched"]["traces"], found["matched"]["self_loop_rate"]["value"]) == (2, -0.25)
    assert [set(state["typical"]) for state in found["states"]] == [{f"Wait, in {state}."} for state in range(3)]
    assert (found["windowed"], found["last_state_dwell"], found["topic"]["one_state_traces"]) == (1, 1, 0)


def test_states_from_position_alone_never_go_back(tmp_path):
    found = analysis.analyse(*plant(tmp_path, [([0, 1] * 5, True)] * 4), 2, 42, {})
    control = found["position_control"]
    assert control["mean_steps"] == pytest.approx([2, 7])
    assert control["mass"] == pytest.approx({"dwell": 8 / 9, "forward": 1 / 9, "backward": 0})
    assert found["mass"]["dwell"] == 0


def test_a_banks_states_agree_as_far_as_they_match(tmp_path):
    traces, cache = plant(tmp_path, [([0, 0, 0, 1], True)] * 4)
    true = States.fit([cache[number]["features"] for number in range(4)], 2, 0)
    others = {
        "swapped": replace(true, centroids=true.centroids[::-1]),
        "merged": replace(true, centroids=true.centroids[:1]),
    }
    shares = [each["share"] for each in analysis.analyse(traces, cache, 2, 42, others)["agreement"]]
    assert shares == [1, 0.75, 0.75]


def test_agreement_ignores_how_states_are_numbered():
    assert analysis.agreement(np.array([0, 0, 1, 1, 2]), np.array([2, 2, 0, 0, 0])) == 0.8


def test_memory_is_bounded_at_the_papers_size(tmp_path, monkeypatch):
    monkeypatch.setattr(analysis, "_MAP_POINTS", 200)
    traces, cache = plant(tmp_path, [([step // 50 for step in range(250)], True)] * 100, width=256)
    tracemalloc.start()
    found = analysis.analyse(traces, cache, 5, 42, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found["steps"], len(found["map"]["points"])) == (25_000, 200)
    assert peak < 8 * 25_000 * 256 * 4  # a few copies of the features, and nothing of steps by steps


def test_the_command_writes_a_page_numbers_and_figures(pipeline, cli, tmp_path):
    traces, out = shutil.copytree(pipeline.traces, tmp_path / "traces"), tmp_path / "out"
    options = [
        "--embedder",
        pipeline.embedder,
        "--bank",
        pipeline.bank,
        "--namer",
        pipeline.model,
        "--window",
        260,
        "--limit",
        12,
    ]
    assert cli("analyze", traces, "--out", out, "--states", 3, *options).code == 0
    found, html = json.loads((out / "analysis.json").read_text()), (out / "index.html").read_text(encoding="utf-8")
    assert found["traces"] == 12
    assert 0 < found["windowed"] <= 12
    assert len(found["agreement"]) == 1
    assert "model-labelled, by local:model" in html
    assert "Health of bank" in html
    assert len(list((out / "figures").iterdir())) == 6


def test_a_vector_exports_as_a_control_vector(pipeline, cli, tmp_path):
    arguments = ["export", pipeline.bank, "--vector", "global", "--out", tmp_path / "v.gguf"]
    assert cli(*arguments).code == 0
    reader = gguf.GGUFReader(tmp_path / "v.gguf")
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert [tensor.name for tensor in reader.tensors] == ["direction.2", "direction.3"]
    np.testing.assert_allclose(
        [tensor.data for tensor in reader.tensors], unit(Bank.load(pipeline.bank).vectors["global"])
    )
    assert "--overwrite" in cli(*arguments).error
