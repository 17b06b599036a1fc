"""A run is a list of arms, and is never served for anything but what was asked."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny

from sophia_eval import grading
from sophia_eval.bank.hit_rate import replayable
from sophia_eval.bank.recipes import Recipe
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.report.entries import remake
from sophia_eval.steering.arms import CONDITIONS, Arm
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet


def responses(made, name):
    return [answer.generation for answer in made.answers if answer.condition == name]


def test_states_from_the_targets_own_layer_need_no_embedder_and_agree_online_and_offline(pipeline, cli, tmp_path):
    flags = ["--model", pipeline.model, "--states", 3, "--alpha", 0.3, "--states-from", "target"]
    assert cli("build", pipeline.traces, *flags, "--out", tmp_path).code == 0
    bank, generator = Bank.load(tmp_path), SteeredGenerator.from_pretrained(pipeline.model)
    questions = [TraceSet(pipeline.traces)[each.number].question for each in bank.held_out]
    made = generator.generate(questions, "starter", bank, "greedy", max_tokens=100)
    stored = [[each.state for each in own if each.state is not None] for own in bank.recipes["paper"].readings]
    assert [[step.state for step in each.steps][: len(own)] for each, own in zip(made, stored, strict=True)] == stored
    assert (bank.embedder, len({state for own in stored for state in own})) == (None, 3)


def test_the_sampling_baseline_uses_the_seed_that_is_recorded(pipeline, cli, tmp_path):
    def sampled(*seed):
        out = tmp_path / f"run{seed}"
        assert (
            cli(*pipeline.evaluate, "--limit", 2, "--prefixes", 0, "--baselines", "sampling", *seed, "--out", out).code
            == 0
        )
        return Run.load(out).arms["sampling"].settings["seed"], responses(Run.load(out), "sampling")

    assert sampled() == sampled("--seed", 42)
    assert sampled()[1] != sampled("--seed", 0)[1]


def test_other_weights_in_a_folder_of_the_same_name(pipeline, cli, tmp_path):
    model, stored = tiny.save(tiny.model(seed=5), tmp_path / "model"), shutil.copytree(pipeline.run, tmp_path / "run")
    assert "weights: " in cli(*pipeline.evaluate, "--model", model, "--out", stored).error
    assert "weights: " in cli("build", pipeline.traces, *pipeline.build, "--model", model, "--out", pipeline.bank).error


@pytest.mark.parametrize("mistake", ["other weights", "a crash"])
def test_overwrite_removes_nothing_until_its_replacement_is_whole(pipeline, cli, tmp_path, monkeypatch, mistake):
    stored, traces = (shutil.copytree(folder, tmp_path / folder.name) for folder in (pipeline.run, pipeline.traces))
    if mistake == "other weights":
        assert (
            "belongs to the model"
            in cli(*pipeline.evaluate, "--model", pipeline.embedder, "--overwrite", "--out", stored).error
        )
    else:
        stream = SteeredGenerator.stream

        def crashing(self, *arguments):
            yield next(stream(self, *arguments))
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(SteeredGenerator, "stream", crashing)
            assert cli(*pipeline.evaluate, "--max-tokens", 9, "--overwrite", "--out", stored).code == 130
            assert cli(*pipeline.collect, "--max-tokens", 9, "--overwrite", "--out", traces).code == 130
        assert TraceSet(traces).hash == TraceSet(pipeline.traces).hash
        assert cli(*pipeline.collect, "--max-tokens", 9, "--overwrite", "--out", traces).code == 0
        assert max(len(trace.tokens) for trace in TraceSet(traces)) == 9
        assert {path.name for path in traces.iterdir()} == {path.name for path in pipeline.traces.iterdir()}
    assert Run.load(stored) == Run.load(pipeline.run)


def test_another_grader_marks_a_stored_run_and_traces_again_without_decoding(pipeline, cli, tmp_path, monkeypatch):
    stored = shutil.copytree(pipeline.run, tmp_path / "run")
    monkeypatch.setattr(SteeredGenerator, "stream", lambda *arguments: pytest.fail("it decoded"))
    monkeypatch.setattr(grading, "VERSION", 99)
    monkeypatch.setattr(grading, "grade", lambda *arguments: True)
    assert "this release has 99" in cli("report", stored).out
    assert "to 99: " in cli("regrade", stored, "--out", tmp_path / "again").out
    assert cli(*pipeline.evaluate, "--out", stored).code == 0
    assert Run.load(stored) == Run.load(tmp_path / "again")
    assert any(answer.correct for answer in Run.load(stored).answers)
    assert all(trace.correct != trace.truncated for trace in TraceSet(pipeline.traces))
    assert "grader: " in cli("build", pipeline.traces, *pipeline.build, "--out", pipeline.bank).error


def test_damage_that_still_parses_is_noticed(pipeline, cli, tmp_path):
    stored, traces = (shutil.copytree(folder, tmp_path / folder.name) for folder in (pipeline.run, pipeline.traces))
    building = ["build", traces, *pipeline.build, "--out", tmp_path / "bank"]
    (stored / "results.json").write_text(
        (stored / "results.json").read_text().replace('"correct": false', '"correct": true', 1)
    )
    assert "do not match its hash" in cli("report", stored).error
    residuals = next(traces.glob("cache/residuals-*/000003.safetensors"))
    data = residuals.read_bytes()
    residuals.write_bytes(data[:-200] + bytes(100) + data[-100:])
    assert f"{residuals} is damaged" in cli(*building).error
    trace = traces / "traces" / "000003.json"
    trace.write_text(json.dumps(json.loads(trace.read_text()) | {"response": "Edited."}))
    assert "do not match their hash" in cli(*building).error
    assert "do not match its hash" in cli(*pipeline.collect, "--out", traces).error


def test_caches_know_the_precision(pipeline, cli, tmp_path):
    traces = shutil.copytree(pipeline.traces, tmp_path / "traces")
    before = {path.name for path in (traces / "cache").iterdir()}
    assert cli("build", traces, *pipeline.build, "--dtype", "bfloat16", "--out", tmp_path / "bank").code == 0
    assert {path.name.split("-")[0] for path in (traces / "cache").iterdir() if path.name not in before} >= {
        "features",
        "residuals",
    }


def test_other_end_tokens_are_another_run(pipeline, cli, tmp_path):
    model, stored = (
        shutil.copytree(folder, tmp_path / name)
        for name, folder in {"model": pipeline.model, "run": pipeline.run}.items()
    )
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    assert "end_tokens: " in cli(*pipeline.evaluate, "--model", model, "--out", stored).error
    assert "stopping: " in cli(*pipeline.collect, "--model", model, "--out", pipeline.traces).error


@pytest.mark.parametrize("context", [1024, 190])
def test_a_replay_is_the_same_whether_or_not_its_prefix_is_embedded_again(pipeline, context):
    bank = Bank.load(pipeline.bank)
    generator = SteeredGenerator.from_pretrained(pipeline.model, embedder=pipeline.embedder)
    generator.embedder(bank).model.context = context
    arms = tuple(Arm("paper", each, {"alpha": 0.3}) for each in CONDITIONS)
    known = [tiny.replay(generator, bank, each, arms) for each in replayable(Recipe(bank))]
    unknown = [replace(each, readings=()) for each in known]
    states = [[each.generation.steps[-1].state for each in tiny.results(generator, some)] for some in (known, unknown)]
    assert max(len(each.readings) for each in known) > 2
    assert states[0] == states[1] and len(set(states[0])) > 1


def test_a_shuffled_sample_is_seeded_grows_with_its_limit_and_is_remade_by_its_command(pipeline, cli, tmp_path):
    def asked(limit, seed):
        out, flags = tmp_path / f"{limit}-{seed}", ["--conditions", "greedy", "--prefixes", 0, "--max-tokens", 2]
        assert cli(*pipeline.evaluate, *flags, "--limit", limit, "--shuffle", seed, "--out", out).code == 0
        assert f"--limit {limit} --shuffle {seed} " in " ".join(remake(Scores.load(out)))
        return [answer.index for answer in Run.load(out).answers]

    few, more, other = asked(3, 0), asked(5, 0), asked(3, 1)
    assert (few == more[:3], few == other, few == [0, 1, 2]) == (True, False, False)
