"""Each fault ends in one line that names it, and costs nothing that was stored."""

import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import filelock
import numpy as np
import pytest

from sophia_eval.bank.shelf import embedder_source
from sophia_eval.bank.store import Bank
from sophia_eval.engine import load
from sophia_eval.engine.native.backend import NativeBackend
from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.store.identity import ModelId
from sophia_eval.store.runs import Run


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def refused(result, message):
    assert (result.code, result.error[:13]) == (2, "sophia-eval: ")
    assert message in result.error


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(
        load.AutoModelForCausalLM, "from_pretrained", lambda *args, **kwargs: pytest.fail("a model loaded")
    )


@pytest.fixture
def bank(pipeline, tmp_path):
    return shutil.copytree(pipeline.bank, tmp_path / "bank")


@pytest.fixture
def run(pipeline, cli, tmp_path):
    return lambda *changes: cli(*pipeline.evaluate, "--out", tmp_path / "run", *changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["--dataset", "gsm8k"], "the bank is for starter, not gsm8k"),
        (["--alpha", "inf"], "not a finite number"),
        (["--layers", "0-3"], "layers out of range"),
        (["--limt", 3], "unrecognized arguments: --limt"),
        (["--recipe", "nowhere:Recipe"], "cannot import nowhere:Recipe"),
    ],
)
def test_run_checks_its_arguments_first(run, no_weights, changes, message):
    refused(run(*changes), message)


def test_questions_that_the_bank_has_seen_or_that_pass_the_context(run, no_weights, tmp_path):
    file = tmp_path / "own.jsonl"
    file.write_text(
        json.dumps({"question": "  " + find_benchmark("starter").problems("train")[3].question.upper(), "answer": 1})
    )
    refused(run("--questions", file), "1 of these questions were used to build the bank")
    file.write_text(json.dumps({"question": "x" * 2000, "answer": 1}))
    refused(run("--questions", file), "of a context of 1024")


def test_a_bank_of_another_model_or_embedder(pipeline, run):
    refused(run("--model", pipeline.embedder), "belongs to the model local:model")
    refused(run("--embedder", pipeline.model), "belongs to the embedder local:embedder")


def test_a_bank_of_another_prompt(run, bank, no_weights):
    replace(Bank.load(bank), prompt="other").save(bank)
    refused(run("--bank", bank), "another prompt or chat template")


def edit(bank, **changes):
    (bank / "bank.json").write_text(json.dumps(json.loads((bank / "bank.json").read_text()) | changes))


def with_array(folder, kind, name, array):
    """Past the checks that a bank makes when it is constructed."""
    bank = Bank.load(folder)
    getattr(bank.recipes["paper"], kind)[name] = array
    bank.save(folder)


def link_out(bank):
    (bank / "vectors.safetensors").symlink_to((bank / "vectors.safetensors").rename(bank.parent / "outside"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda bank: edit(bank, format=99), "upgrade sophia-eval"),
        (lambda bank: edit(bank, seed=7), "do not match its hash"),
        (lambda bank: (bank / "bank.json").write_text("{"), "is damaged"),
        (lambda bank: (bank / "vectors.safetensors").write_bytes(b"\x80\x04"), "is damaged"),
        (lambda bank: (bank / "vectors.safetensors").unlink(), "is damaged"),
        (
            lambda bank: with_array(bank, "vectors", "exit.0", np.full((2, 32), np.nan)),
            "exit.0: Value error, it is not finite",
        ),
        (lambda bank: with_array(bank, "vectors", "exit.0", np.ones((3, 32))), "does not match its layers"),
        (lambda bank: with_array(bank, "arrays", "feature.std", np.zeros(32)), "states are damaged"),
        (link_out, "a link out of its bank"),
    ],
)
def test_a_damaged_bank(run, bank, no_weights, damage, message):
    damage(bank)
    refused(run("--bank", bank), message)


@pytest.mark.parametrize("name", ["/somewhere/model", "../model", "~/model", "a/b/c", "C:\\model", "present/model"])
def test_a_bank_cannot_point_at_a_folder(pipeline, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("present/model").mkdir(parents=True)
    with pytest.raises(SophiaError, match="is a local folder"):
        embedder_source(replace(Bank.load(pipeline.bank), embedder=ModelId(name, "0")), None)


def test_trusting_the_target_does_not_extend_to_a_banks_embedder(run, pipeline, monkeypatch):
    calls, original = {}, load.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        load.AutoModelForCausalLM,
        "from_pretrained",
        lambda name, **options: calls.update({name: options}) or original(name, **options),
    )
    assert run("--trust-remote-code", "--limit", 1, "--prefixes", 0, "--max-tokens", 2).code == 0
    assert calls[pipeline.model]["trust_remote_code"] is True
    assert (calls[pipeline.embedder]["trust_remote_code"], calls[pipeline.embedder]["use_safetensors"]) == (False, True)


def test_stored_files_hold_no_path(pipeline):
    stored = b"".join(data for folder in (pipeline.bank, pipeline.run) for data in contents(folder).values())
    assert b"local:model" in stored
    assert str(pipeline.bank.parent).encode() not in stored


def test_too_few_traces_or_no_supported_state(pipeline, cli, tmp_path):
    for count, message in ((4, "too few traces"), (20, "no state has both a crosser and a stayer")):
        file, traces = tmp_path / "short.jsonl", tmp_path / f"traces{count}"
        file.write_text("\n".join(json.dumps({"question": f"Q{n}", "response": f"It is {n}."}) for n in range(count)))
        assert cli("import", file, "--dataset", "starter", "--out", traces).code == 0
        refused(cli("build", traces, *pipeline.build, "--out", tmp_path / "bank"), message)


def test_an_unreachable_hub(pipeline, cli, tmp_path, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.delenv("SOPHIA_DATA_DIR", raising=False)
    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    monkeypatch.setattr(load.AutoConfig, "from_pretrained", unreachable)
    refused(cli(*pipeline.collect, "--dataset", "gsm8k", "--out", tmp_path), "set SOPHIA_DATA_DIR")
    refused(cli(*pipeline.collect, "--model", "maker/one", "--out", tmp_path), "cannot load maker/one (no route)")


def test_other_settings_overwrite_nothing_unasked(pipeline, cli, run, bank, tmp_path):
    stored = shutil.copytree(pipeline.run, tmp_path / "run")
    before = [contents(folder) for folder in (pipeline.traces, bank, stored)]
    refused(cli(*pipeline.collect, "--max-tokens", 9, "--out", pipeline.traces), "max_tokens: 100 against 9")
    refused(cli("build", pipeline.traces, *pipeline.build, "--seed", 1, "--out", bank), "seed: 42 against 1")
    refused(run("--limit", 1), "has other settings")
    refused(run("--model", pipeline.embedder), "has other settings")
    refused(cli("build", pipeline.traces, *pipeline.build, "--out", stored), "already holds other files")
    refused(run("--out", bank, "--overwrite"), "already holds other files")
    assert [contents(folder) for folder in (pipeline.traces, bank, stored)] == before
    assert run("--limit", 1, "--prefixes", 0, "--overwrite").code == 0
    assert contents(stored) != before[2]


def test_a_finished_run_is_not_repeated(pipeline, cli, no_weights):
    assert cli(*pipeline.evaluate, "--out", pipeline.run).out.strip() == cli("report", pipeline.run).out.strip()


def test_another_k_or_alpha_repeats_neither_pass(pipeline, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(NativeBackend, "pool", lambda *args, **kwargs: pytest.fail("a pass was repeated"))
    built = cli("build", pipeline.traces, *pipeline.build, "--states", 2, "--alpha", 0.07, "--out", tmp_path)
    assert "Crossers" in built.out
    assert "gate would fire at" in built.out
    fitted = Bank.load(tmp_path).recipes["paper"]
    assert (len(fitted.arrays["centroids"]), fitted.alpha) == (2, 0.07)


def test_residuals_read_again_give_the_vectors_that_were_recorded(pipeline, cli, tmp_path):
    traces = shutil.copytree(pipeline.traces, tmp_path / "traces")
    shutil.rmtree(next((traces / "cache").glob("residuals-*")))
    assert cli("build", traces, *pipeline.build, "--out", tmp_path / "bank").code == 0
    again = Bank.load(tmp_path / "bank")
    for name, vector in Bank.load(pipeline.bank).vectors.items():
        np.testing.assert_allclose(again.vectors[name], vector, atol=2e-3)


def test_a_second_process_is_turned_away(run, tmp_path):
    (tmp_path / "run").mkdir()
    with filelock.FileLock(tmp_path / "run" / ".lock"):
        refused(run(), "another process is writing")
    assert contents(tmp_path / "run") == {}


def fill_disk(monkeypatch, after):
    room = iter(range(after))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("writes", [0, 7])
def test_a_full_disk_damages_nothing(pipeline, run, tmp_path, monkeypatch, writes):
    with monkeypatch.context() as patch:
        fill_disk(patch, writes)
        refused(run(), "No space left on device")
    assert len(contents(tmp_path / "run")) == writes
    assert run().code == 0
    assert Run.load(tmp_path / "run") == Run.load(pipeline.run)
    assert contents(tmp_path / "run").keys() == contents(pipeline.run).keys()


def test_a_full_disk_keeps_the_bank_that_was_to_be_replaced(pipeline, bank, monkeypatch):
    other = replace(Bank.load(bank), recipes={})
    fill_disk(monkeypatch, after=1)
    with pytest.raises(SophiaError, match="No space left"):
        other.save(bank)
    assert contents(bank) == contents(pipeline.bank)
