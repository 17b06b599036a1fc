"""Several settings or samples in one run, and adding to a run that has finished."""

import csv
import io
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

from sophia_eval.bank import control_vectors
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.report.curves import accuracy_within
from sophia_eval.report.entries import remake
from sophia_eval.report.measures import by_condition
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run

SWEEP = ["--recipe", "paper", "--recipe", "global", "--alpha", 0.3, 0.9, "--baselines", "budget:20"]


def responses(folder, name):
    return [answer.generation for answer in Run.load(folder).answers if answer.condition == name]


def measures(cli, *arguments):
    return list(csv.DictReader(io.StringIO(cli("report", *arguments, "--format", "csv").out)))


@pytest.fixture
def decoded(monkeypatch):
    """The arms of every request that reaches the model."""
    arms, stream = [], SteeredGenerator.stream

    def noting(self, requests, label):
        arms.extend(arm.control if arm.is_recipe else arm.method for request in requests for arm in request.arms)
        return stream(self, requests, label)

    monkeypatch.setattr(SteeredGenerator, "stream", noting)
    return arms


@pytest.fixture(scope="module")
def sweep(pipeline, cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    assert cli(*pipeline.evaluate, *SWEEP, "--prefixes", 1, "--out", out).code == 0
    return out


def test_a_step_of_a_sweep_is_the_run_that_it_would_be_alone(pipeline, sweep, cli, tmp_path):
    assert cli(*pipeline.evaluate, "--recipe", "global", "--alpha", 0.9, "--prefixes", 1, "--out", tmp_path).code == 0
    whole, alone = Scores.load(sweep), Scores.load(tmp_path)
    for name, arm in alone.arms.items():
        [twin] = [name for name, each in whole.arms.items() if each == arm]
        for kind in ("answers", "replays"):
            ours, theirs = (by_condition(getattr(run, kind)) for run in (alone, whole))
            assert [replace(row, condition=twin) for row in ours[name]] == theirs[twin]
    assert (
        responses(sweep, "paper@alpha=0.3") == responses(pipeline.run, "paper") != responses(sweep, "paper@alpha=0.9")
    )


def test_rows_are_labelled_by_what_differs_and_greedy_stands_once(sweep, cli):
    rows = [(m["recipe"], m["condition"]) for m in measures(cli, sweep) if m["name"] == "acc" and not m["versus"]]
    assert [row for row in rows if row[1] not in ("random", "negative")] == [
        ("", "greedy"),
        *((f"{recipe}@alpha={alpha}", "sophia") for recipe in ("paper", "global") for alpha in (0.3, 0.9)),
        ("", "budget:20"),
    ]


def test_any_two_arms_are_compared_pairwise(sweep, cli):
    arms = "budget:20", "global/random@alpha=0.3"
    [tokens] = [each for each in measures(cli, sweep, "--compare", *arms) if each["name"] == "tokens"]
    one, other = ([made.tokens for made in responses(sweep, arm)] for arm in arms)
    assert float(tokens["value"]) == pytest.approx(np.mean(one) - np.mean(other))
    assert "choose among greedy" in cli("report", sweep, "--compare", "sophia", "deer").error


def test_figures_and_the_command_that_remakes_a_sweep(pipeline, sweep, cli, tmp_path):
    for plot in ("alpha", "budget"):
        assert cli("report", sweep, "--plot", plot, "--out", tmp_path / "plot.svg").code == 0
        assert "global" in (tmp_path / "plot.svg").read_text()
    assert "no sweep" in cli("report", pipeline.run, "--plot", "alpha", "--out", tmp_path / "plot.png").error
    words = " ".join(remake(Scores.load(sweep)))
    assert (words.count("--recipe paper@"), words.count("@alpha=0.9"), "--limit 6 --prefixes 1" in words) == (
        2,
        2,
        True,
    )


def test_accuracy_at_a_lower_budget_is_that_of_a_run_with_it(pipeline, cli, tmp_path):
    """A random model is never right, so here a response that ends counts as right."""
    for budget in (150, 400):
        arguments = ["--max-tokens", budget, "--prefixes", 0, "--out", tmp_path / str(budget)]
        assert cli(*pipeline.evaluate, *arguments).code == 0
    stored = [replace(each, correct=not each.truncated) for each in Scores.load(tmp_path / "400").answers]
    expected = np.mean([not each.truncated for each in Scores.load(tmp_path / "150").answers])
    assert accuracy_within(stored, [0, 150]) == [0, pytest.approx(expected)]
    assert 0 < expected < accuracy_within(stored, [400])[0]


def test_adding_arms_or_questions_decodes_only_those(pipeline, cli, tmp_path, decoded):
    out = shutil.copytree(pipeline.run, tmp_path / "run")
    assert cli(*pipeline.evaluate, "--baselines", "deer", "--out", out).code == 0
    assert decoded == ["deer"] * 6
    assert Run.load(out).replays == Run.load(pipeline.run).replays
    decoded.clear()
    assert cli(*pipeline.evaluate, "--baselines", "deer", "--limit", 7, "--out", out).code == 0
    assert decoded == ["greedy", "random", "negative", "sophia", "deer"]
    assert responses(out, "paper")[:6] == responses(pipeline.run, "paper")
    assert "pass --overwrite" in cli(*pipeline.evaluate, "--limit", 7, "--out", out).error


def test_samples_share_their_random_numbers_between_conditions(pipeline, cli, tmp_path):
    flags = ["--limit", 3, "--prefixes", 0, "--samples", 3, "--gen-kwargs", "temperature=0.7,max_gen_toks=30"]
    printed = cli(*pipeline.evaluate, *flags, "--alpha", 0, "--out", tmp_path).out
    texts = [[made.text for made in responses(tmp_path, name)] for name in ("greedy", "paper")]
    assert texts[0] == texts[1]
    assert len(set(texts[0])) == 9
    assert "pass@3" in printed
    assert "temperature above 0" in cli(*pipeline.evaluate, *flags[:-1], "temperature=0", "--out", tmp_path).error

    made = Run.load(tmp_path)
    marked = tuple(replace(each, correct=each.index == 0 and each.sample > 0) for each in made.answers)
    replace(made, answers=marked).save(tmp_path)
    found = {m["name"]: m for m in measures(cli, tmp_path) if m["condition"] == "greedy"}
    assert [(found[name]["k"], found[name]["n"], found[name]["questions"]) for name in ("acc", "pass")] == [
        ("2", "9", "3"),
        ("1", "3", "3"),
    ]


def test_a_control_vector_runs_with_our_controls(pipeline, cli, tmp_path):
    vector, out = tmp_path / "global.gguf", tmp_path / "run"
    assert cli("export", pipeline.bank, "--vector", "global", "--out", vector).code == 0
    assert cli(*pipeline.evaluate, "--bank", vector, "--max-tokens", 100, "--alpha", 9, 0, "--out", out).code == 0
    texts = {name: [made.text for made in responses(out, name)] for name in Run.load(out).arms}
    assert texts["greedy"] == texts["gguf@alpha=0.0"] == [made.text for made in responses(pipeline.run, "greedy")]
    assert len({tuple(texts[name]) for name in texts if "9" in name or name == "greedy"}) == 4
    assert Run.load(out).setup.model.same(Bank.load(pipeline.bank).target)
    assert (
        "choose the recipe gguf" in cli(*pipeline.evaluate, "--bank", vector, "--recipe", "global", "--out", out).error
    )
    writer = gguf.GGUFWriter(vector, "controlvector")
    writer.add_tensor("direction.2", np.ones(32, np.float64))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    assert control_vectors.read(vector).vectors["gguf"].sum() == 32
    vector.write_bytes(b"not one")
    assert "is damaged" in cli(*pipeline.evaluate, "--bank", vector, "--out", out).error
