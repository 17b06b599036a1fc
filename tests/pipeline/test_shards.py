"""Shards, merged, are the whole."""

import shutil
from types import SimpleNamespace

import pytest

from sophia_eval.bank.store import Bank
from sophia_eval.pipeline import activations
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet


@pytest.fixture(scope="module")
def parts(pipeline, cli, tmp_path_factory):
    root, made = tmp_path_factory.mktemp("shards"), SimpleNamespace(runs=[], traces=[], records=[])
    for number in (1, 2, 3):
        for kind in vars(made):
            getattr(made, kind).append(root / f"{kind}-{number}")
        assert "merge" in cli(*pipeline.evaluate, "--shard", f"{number}/3", "--out", made.runs[-1]).out
        assert cli(*pipeline.collect, "--shard", f"{number}/3", "--out", made.traces[-1]).code == 0
        assert cli("record", made.runs[-1], "--out", made.records[-1]).code == 0
    return made


def test_runs_and_records_in_any_order(pipeline, parts, cli, tmp_path):
    assert cli("merge", *parts.runs[::-1], "--out", tmp_path / "run").code == 0
    assert Run.load(tmp_path / "run") == Run.load(pipeline.run)
    assert cli("merge", *parts.records, "--out", tmp_path / "record").code == 0
    assert Scores.load(tmp_path / "record") == Scores.load(pipeline.run)


def test_traces_keep_their_residuals(pipeline, parts, cli, tmp_path, monkeypatch):
    assert cli("merge", *parts.traces, "--out", tmp_path / "traces").code == 0
    whole, merged = TraceSet(pipeline.traces), TraceSet(tmp_path / "traces")
    assert (merged.hash, merged.origin) == (whole.hash, whole.origin)
    monkeypatch.setattr(activations.Corpus, "document", lambda *_: pytest.fail("the residuals were read again"))
    assert cli("build", merged.folder, *pipeline.build, "--out", tmp_path / "bank").code == 0
    expected = Bank.load(pipeline.bank).vectors["global"]
    assert Bank.load(tmp_path / "bank").vectors["global"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["runs", "traces", "records"])
def test_a_missing_or_doubled_part_is_refused(parts, cli, tmp_path, kind):
    first, second, third = getattr(parts, kind)
    assert "shard 2/3 is missing" in cli("merge", first, third, "--out", tmp_path / "out").error
    copy = shutil.copytree(first, tmp_path / "copy")
    assert "both shard 1/3" in cli("merge", first, copy, second, third, "--out", tmp_path / "out").error
    assert not (tmp_path / "out").exists()


def test_a_foreign_part_is_refused(pipeline, parts, cli, tmp_path):
    for command, own, change in (
        (pipeline.evaluate, parts.runs, "questions"),
        (pipeline.collect, parts.traces, "whole"),
    ):
        other = tmp_path / change
        assert cli(*command, "--limit", 4, "--shard", "3/3", "--out", other).code == 0
        error = cli("merge", *own[:2], other, "--out", tmp_path / "out").error
        assert "other work" in error
        assert change in error
    assert "is no shard" in cli("merge", *parts.runs, pipeline.run, "--out", tmp_path / "out").error
    assert "already holds other files" in cli("merge", *parts.runs, "--out", pipeline.traces).error


def test_a_lone_shard_never_passes_for_the_whole(pipeline, parts, cli, tmp_path):
    shutil.copytree(parts.records[0], tmp_path / "board" / "entry")
    for command in (
        ["report", parts.runs[0]],
        ["check", parts.records[0], "--baseline", parts.records[0]],
        ["leaderboard", tmp_path / "board"],
        ["build", parts.traces[0], *pipeline.build, "--out", tmp_path / "bank"],
    ):
        assert "is only shard 1/3" in cli(*command).error
    assert "shard: " in cli(*pipeline.evaluate, "--shard", "2/3", "--out", parts.runs[0]).error
    assert "no shard 0/3" in cli(*pipeline.evaluate, "--shard", "0/3", "--out", tmp_path).error


def test_the_grids_shards_are_its_cells(cli, tmp_path):
    def commands(*shard):
        return cli("grid", "--dry-run", *shard, "--out", tmp_path).out.splitlines()

    parts = [commands("--shard", f"{number}/12") for number in range(1, 13)]
    assert [line for part in parts for line in part] == commands()
    assert all(part[0].startswith("sophia-eval collect") and len(part) == 5 for part in parts)
