"""What commit a4f6420 stored opens whole."""

import csv
import io
import json
import shutil
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from stored import holds

from sophia_eval import grading
from sophia_eval.bank.store import Bank
from sophia_eval.store import launches
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet

OLD = Path(__file__).parents[1] / "format2"
MODELS = ["--model", OLD.parent / "format1" / "model", "--embedder", OLD.parent / "format1" / "embedder"]


def stored(*parts):
    return json.loads(OLD.joinpath(*parts).read_bytes())


def test_traces_open_and_can_be_extended_and_built_on(cli, tmp_path):
    old = [stored("traces", "traces", f"{number:06}.json") for number in range(30)]
    marked_again = [each | {"grader": grading.VERSION} for each in old]
    assert holds([asdict(trace) for trace in TraceSet(OLD / "traces")], marked_again)
    assert holds(asdict(TraceSet(OLD / "traces").origin), stored("traces", "traces.json"))
    traces = shutil.copytree(OLD / "traces", tmp_path / "traces")
    more = ["--dataset", "starter", "--limit", 32, "--max-tokens", 100, "--out", traces]
    assert cli("collect", *MODELS[:2], *more).code == 0
    assert [each.tokens for each in TraceSet(traces)][:30] == [each["tokens"] for each in old]
    assert cli("build", traces, *MODELS, "--states", 3, "--alpha", 0.3, "--out", tmp_path / "bank").code == 0


@pytest.mark.parametrize("name", ["bank", "bank-late"])
def test_a_bank(name):
    bank, old = Bank.load(OLD / name), stored(name, "bank.json")
    arrays = {key: each for fitted in bank.recipes.values() for key, each in (fitted.vectors | fitted.arrays).items()}
    np.testing.assert_equal(arrays, safetensors.numpy.load_file(OLD / name / "vectors.safetensors"))
    assert bank.hash == old["hash"]
    assert holds(asdict(bank), {key: value for key, value in old.items() if key not in ("recipes", "held_out")})
    assert [list(each.tokens) for each in bank.held_out] == [each["tokens"] for each in old["held_out"]]
    for recipe, fitted in old["recipes"].items():
        assert holds(asdict(bank.recipes[recipe]), {key: fitted[key] for key in ("alpha", "settings", "summary")})


@pytest.mark.parametrize("name", ["run", "run-late"])
def test_a_run_keeps_every_response_and_step(name):
    run, old = Run.load(OLD / name), stored(name, "results.json")

    def unnamed(rows):
        return [{key: value for key, value in row.items() if key != "condition"} for row in rows]

    assert holds([asdict(each) for each in run.answers], unnamed(old["answers"]))
    assert len({each.condition for each in run.answers}) == len(old["settings"]["conditions"])
    # Greedy's replays stood once for each alpha of a sweep.
    steps = [asdict(each) for each in run.replays]
    assert all(any(holds(step, row) for step in steps) for row in unnamed(old["replays"]))
    assert run.environment == old["environment"]


def test_a_record_is_its_run():
    record, run = Scores.load(OLD / "record"), Scores.load(OLD / "run")
    assert (record, record.hash) == (run, stored("record", "record.json")["hash"])


@pytest.mark.parametrize("name", ["run", "lm-eval"])
def test_a_report_has_the_figures_that_it_had(cli, name):
    """A paired interval is now the same either way round, so its ends may have moved."""

    def figures(text):
        rows = csv.DictReader(io.StringIO(text))
        ends = {True: ("low", "high"), False: ()}
        return Counter(
            tuple(row[key] for key in ("name", "state", "value", "k", "n", *ends[not row["versus"]])) for row in rows
        )

    old, new = (OLD / f"{name}.csv").read_text(), cli("report", OLD / name, "--format", "csv").out
    assert new.partition("\n")[0] == old.partition("\n")[0]
    assert figures(old).keys() <= figures(new).keys()


def test_lm_evals_launches_are_still_paired():
    assert len(launches.load_one(OLD / "lm-eval").arms) > 1


@pytest.mark.parametrize("comment", ["", "# A comment changes nothing, once the bank is of today's format.\n"])
def test_a_bank_of_a_users_recipe_runs_and_gives_its_old_responses(cli, tmp_path, monkeypatch, comment):
    (tmp_path / "late.py").write_text((OLD / "late.py").read_text())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "late", raising=False)
    old, bank = Run.load(OLD / "run-late"), OLD / "bank-late"
    if comment:
        traces, bank = shutil.copytree(OLD / "traces", tmp_path / "traces"), tmp_path / "bank"
        assert cli("build", traces, *MODELS[:2], "--recipe", "late:Late", "--out", bank).code == 0
        (tmp_path / "late.py").write_text(comment + (OLD / "late.py").read_text())
        del sys.modules["late"]
    arm = next(each for each in old.arms.values() if each.steers)
    flags = ["--dataset", "starter", "--limit", old.answers[-1].index + 1, "--alpha", arm.settings["alpha"]]
    result = cli("run", *MODELS[:2], "--bank", bank, "--recipe", "late:Late", *flags, "--out", tmp_path / "run")
    assert result.code == 0, result.error
    texts = [[each.generation.text for each in run.answers] for run in (Run.load(tmp_path / "run"), old)]
    assert comment or texts[0] == texts[1]
