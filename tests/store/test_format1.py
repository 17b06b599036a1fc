"""What release 0.1.0 stored opens whole."""

import csv
import io
import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from stored import holds

from sophia_eval.bank.store import Bank
from sophia_eval.errors import SophiaError
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet

OLD = Path(__file__).parents[1] / "format1"
MODELS = ["--model", OLD / "model", "--embedder", OLD / "embedder"]


def stored(*parts):
    return json.loads(OLD.joinpath(*parts).read_bytes())


def renamed(run, recipe):
    """With its arms under today's names."""
    own = {"sophia": recipe} | {name: f"{recipe}/{name}" for name in ("random", "negative", "cut")}
    for kind, names in (("answers", own), ("replays", own | {"greedy": f"{recipe}/greedy"})):
        run[kind] = [row | {"condition": names.get(row["condition"], row["condition"])} for row in run[kind]]
    return run


def test_traces():
    traces = TraceSet(OLD / "traces")
    old = [stored("traces", "traces", f"{number:06}.json") for number in range(30)]
    assert holds([asdict(trace) for trace in traces], old)
    origin = stored("traces", "traces.json")
    assert holds(asdict(traces.origin), {key: value for key, value in origin.items() if key not in ("rules", "dtype")})
    assert (traces.origin.rules.plain_piece, traces.origin.dtype) == (origin["rules"]["plain_cap"], "float32")
    assert traces.hash == stored("bank", "bank.json")["settings"]["traces"]


def test_traces_can_be_extended_and_built_on(cli, tmp_path):
    traces = shutil.copytree(OLD / "traces", tmp_path / "traces")
    more = ["--dataset", "starter", "--limit", 32, "--max-tokens", 100, "--out", traces]
    assert cli("collect", *MODELS[:2], *more).code == 0
    assert list(TraceSet(traces))[:30] == list(TraceSet(OLD / "traces"))
    assert cli("build", traces, *MODELS, "--states", 3, "--alpha", 0.3, "--out", tmp_path / "bank").code == 0


def test_a_bank():
    bank, old = Bank.load(OLD / "bank"), stored("bank", "bank.json")
    paper, finish = bank.recipes["paper"], bank.recipes["finish"]
    summary = paper.summary | {
        "windowed": bank.windowed,
        "finish": finish.summary,
        "finish_calibration": finish.summary["calibration"],
    }
    moved = {
        "probe": bank.layers[0] - 1,
        "alpha": paper.alpha,
        "finish_alpha": finish.alpha,
        "threshold": finish.settings["threshold"],
        "prefixes": list(map(asdict, paper.prefixes)),
        "finish_prefixes": list(map(asdict, finish.prefixes)),
        "summary": summary,
    }
    assert holds(asdict(bank) | moved, old)
    assert bank.hash == old["hash"]
    arrays = safetensors.numpy.load_file(OLD / "bank" / "vectors.safetensors")
    np.testing.assert_equal(bank.vectors | paper.arrays | finish.arrays, arrays)


@pytest.mark.parametrize("recipe", ["paper", "finish"])
def test_a_run_opens_and_its_bank_gives_the_same_responses_again(cli, tmp_path, recipe):
    old = Run.load(OLD / f"run-{recipe}")
    kept = renamed(stored(f"run-{recipe}", "results.json"), recipe)
    assert holds(asdict(old), {name: kept[name] for name in ("answers", "replays", "environment")})
    settings, arm = kept["settings"], old.arms[recipe]
    assert holds(asdict(old.setup), {name: settings[name] for name in ("dtype", "dataset", "questions", "max_tokens")})
    assert (arm.settings["alpha"], arm.bank, arm.prefixes) == (
        settings["alpha"],
        settings["bank"],
        settings["prefixes"],
    )
    arguments = ["--dataset", "starter", "--limit", 3, "--alpha", 0.3, "--baselines", "cut", "penalty", "nowait"]
    assert cli("run", *MODELS, "--bank", OLD / "bank", "--recipe", recipe, *arguments, "--out", tmp_path).code == 0
    new = Run.load(tmp_path)
    # The paper's push now starts before the marker, so its steered responses are not the old ones.
    # And nowait now has all of its authors' words.
    same = {"greedy", f"{recipe}/cut", "penalty", "finish", "finish/random", "finish/negative"}
    expected = [each for each in kept["answers"] if each["condition"] in same]
    for each in expected:  # the embedder now reads only what a gate can use
        steps, gated = each["generation"]["steps"], each["condition"] != "penalty"
        for step in steps[-1:] if gated else steps:
            step["state"] = None
        for step in steps:  # and a step now counts as steered only if tokens of its own were pushed
            del step["steered"]
    found = {(each.condition, each.index): asdict(each) for each in new.answers}
    assert holds([found[each["condition"], each["index"]] for each in expected], expected)
    if recipe == "finish":
        steps = (replace(each, reached=None, doubts=None, tokens=None, key="") for each in new.replays)
        assert set(steps) == set(old.replays)
    assert cli("check", tmp_path, "--baseline", OLD / f"run-{recipe}").code == 3  # comparable, though small


def test_a_bank_refuses_another_model(cli, tmp_path):
    wrong = ["--model", OLD / "embedder", "--bank", OLD / "bank", "--dataset", "starter", "--recipe", "finish"]
    assert "belongs to the model local:model" in cli("run", *wrong, "--limit", 1, "--out", tmp_path).error


def test_a_record_and_the_columns_of_its_report(cli):
    record, run = Scores.load(OLD / "record"), Scores.load(OLD / "run-paper")
    assert (record.setup, record.arms, record.replays, record.hash) == (
        run.setup,
        run.arms,
        run.replays,
        stored("record", "record.json")["hash"],
    )
    assert [asdict(each) | {"boxed": None} for each in run.answers] == list(map(asdict, record.answers))

    def values(text):
        return {
            tuple(cell for name, cell in row.items() if name in old_columns)
            for row in csv.DictReader(io.StringIO(text))
        }

    old = (OLD / "report.csv").read_text()
    new = cli("report", OLD / "run-paper", OLD / "run-finish", "--format", "csv").out
    assert new.startswith(old.partition("\n")[0])
    old_columns = set(old.partition("\n")[0].split(",")) - {"low", "high", "value", "recipe"}
    assert values(old) <= values(new)


def test_an_edited_record_is_still_noticed(tmp_path):
    record = shutil.copytree(OLD / "record", tmp_path / "record")
    (record / "answers.csv").write_text((record / "answers.csv").read_text().replace(",0,0,", ",1,0,", 1))
    with pytest.raises(SophiaError, match="do not match its hash"):
        Scores.load(record)
