"""A whole study from lm-eval: a user's own task, all conditions in one launch, and its output read back."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml
from lm_eval import simple_evaluate
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

from sophia_eval.engine import decode
from sophia_eval.errors import SophiaError
from sophia_eval.harness.benchmark import open_task
from sophia_eval.steering.conditions import CONDITIONS
from sophia_eval.store import launches
from sophia_eval.store.files import package_data
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run


def launch(arguments, tasks, out=None, budget=100, **options):
    """As the `lm_eval` command does it."""
    manager = TaskManager(include_path=package_data("tasks"), include_defaults=False, metadata=arguments)
    tracker = EvaluationTracker(output_path=out and str(out))
    options = {"limit": 6, "log_samples": False, "gen_kwargs": {"max_gen_toks": budget}} | options
    results = simple_evaluate(
        "sophia", arguments, list(map(str, tasks)), task_manager=manager, evaluation_tracker=tracker, **options
    )
    if out:
        tracker.save_results_aggregated(results, None)
    return results


def write_task(folder, rows=30, **changes):
    """A random model is "right" when the first a or e that it writes is the one asked for."""
    for split, numbers in (("train", range(rows)), ("test", range(100, 106))):
        lines = (json.dumps({"question": f"Is {number} even or odd?", "vowel": "ae"[number % 2]}) for number in numbers)
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    config = {
        "task": "vowels",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}},
        "training_split": "train",
        "fewshot_split": "train",
        "test_split": "test",
        "num_fewshot": 1,
        "output_type": "generate_until",
        "description": "Be brief.",
        "doc_to_text": "Q: {{question}}",
        "doc_to_target": "vowel",
        "generation_kwargs": {"until": ["? But"], "max_gen_toks": 100},
        "filter_list": [
            {"name": "first", "filter": [{"function": "regex", "regex_pattern": "([ea])"}, {"function": "take_first"}]}
        ],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    path = folder / "vowels.yaml"
    path.write_text(yaml.safe_dump({key: value for key, value in (config | changes).items() if value is not None}))
    return path


@pytest.fixture(scope="module")
def own(pipeline, cli, tmp_path_factory):
    root = tmp_path_factory.mktemp("task")
    made = SimpleNamespace(task=write_task(root), traces=root / "traces", bank=root / "bank", run=root / "run")
    made.flags = ["--model", pipeline.model, "--task", made.task]
    made.evaluate = ["run", *made.flags, "--embedder", pipeline.embedder, "--alpha", 0.3]
    for arguments in (
        ["collect", *made.flags, "--out", made.traces],
        ["build", made.traces, *made.flags, *pipeline.build, "--recipe", "paper", "--out", made.bank],
        [*made.evaluate, "--bank", made.bank, "--prefixes", 1, "--out", made.run],
    ):
        result = cli(*arguments)
        assert result.code == 0, result.error
    return made


def test_all_conditions_in_one_launch_are_the_run_and_fill_lm_evals_table(pipeline, cli, tmp_path):
    results = launch(pipeline.arguments | {"condition": "all"}, ["sophia_starter"], tmp_path)
    rows = launch(pipeline.arguments | {"condition": "all"}, ["sophia_hit_rate"], tmp_path, limit=None)["results"]
    stored, launched = Scores.load(pipeline.run), launches.load_one(tmp_path)
    assert (launched.answers, launched.replays) == (
        stored.answers,
        tuple(each for each in stored.replays if each.condition != "global"),
    )
    assert cli("check", tmp_path, "--baseline", pipeline.run).code == 3  # paired, but too few
    assert "sophia_starter (paper, all conditions, alpha 0.3)" in make_table(results)
    for condition in CONDITIONS:
        tokens = [each.tokens for each in stored.answers if each.condition == condition]
        hits = [each.hit for each in stored.replays if (each.condition, each.state) == (condition, 1)]
        assert results["results"]["sophia_starter"][f"tokens,{condition}"] == pytest.approx(sum(tokens) / 6)
        assert rows["sophia_hit_rate"][f"hit_rate_C1,{condition}"] == pytest.approx(sum(hits) / len(hits))
    assert "samples" not in results


def test_separate_launches_are_paired(pipeline, cli, tmp_path):
    launch({"pretrained": pipeline.model, "condition": "greedy"}, ["sophia_starter"], tmp_path / "out")
    for alpha in (0.3, 0.9):
        launch(pipeline.arguments | {"alpha": alpha}, ["sophia_starter"], tmp_path / "out")
    assert cli("record", tmp_path / "out", "--out", tmp_path / "record").code == 0
    first, second = Scores.load(tmp_path / "record").steps()
    assert first.answers == tuple(a for a in Scores.load(pipeline.run).answers if a.condition in ("greedy", "sophia"))
    assert (second.settings.alpha, second.settings.conditions) == (0.9, ("greedy", "sophia"))
    launch(pipeline.arguments, ["sophia_starter"], tmp_path / "out", budget=9)
    assert "not paired (max_tokens" in cli("report", tmp_path / "out").error


def test_a_users_task_has_lm_evals_own_prompts_stops_and_marks(pipeline, own, cli, tmp_path):
    arguments = pipeline.arguments | {"condition": "all", "bank": str(own.bank)}
    results = launch(arguments, [own.task], tmp_path, apply_chat_template=True, log_samples=True)
    made = Run.load(own.run)
    assert [each["resps"][0][0].generation for each in results["samples"]["vowels"]] == [
        each.generation for each in made.answers
    ]
    assert launches.load_one(tmp_path).answers == Scores.of(made).answers
    assert {each.correct for each in made.answers} == {True, False}
    assert any(each.generation.ending == "stop" for each in made.answers)
    assert made.replays
    assert {"exact_match,first: sophia", "tokens,first: random", "truncated,first: greedy"} < set(
        results["results"]["vowels"]
    )
    assert "6 task:vowels questions" in cli("report", own.run).out


def test_a_mended_filter_marks_the_stored_responses_again(own, cli, tmp_path, monkeypatch):
    out, mended = shutil.copytree(own.run, tmp_path / "run"), tmp_path / "vowels.yaml"
    mended.write_text(own.task.read_text().replace("([ea])", "(never)"))
    monkeypatch.setattr(decode, "_decode", None)
    assert cli(*own.evaluate, "--task", mended, "--bank", own.bank, "--prefixes", 1, "--out", out).code == 0
    assert Run.load(out).answers == tuple(replace(each, correct=False) for each in Run.load(own.run).answers)


@pytest.mark.parametrize("split", ["train", None])
def test_no_training_question_is_its_own_example(tmp_path, split):
    task = open_task(str(write_task(tmp_path, 4, task="few", fewshot_split=split, num_fewshot=3)))
    assert [str(task.prompt(each.question)).count(each.question) for each in task.problems("train")] == [1] * 4


def test_hit_rates_launched_apart_are_paired(pipeline, tmp_path):
    for changes in ({"condition": "greedy"}, {"alpha": 0.9}):
        launch(pipeline.arguments | changes, ["sophia_hit_rate"], tmp_path, limit=3)
    assert launches.load_one(tmp_path).steps()[1].settings.conditions == ("greedy", "sophia")


def test_a_bank_serves_another_task_only_when_asked_and_never_its_own_questions(pipeline, own, cli, tmp_path):
    elsewhere = [*own.evaluate, "--bank", pipeline.bank, "--out", tmp_path / "run"]
    assert "--transfer" in cli(*elsewhere).error
    assert "paper (bank of starter)" in cli(*elsewhere, "--transfer").out
    reworded = ["--bank", own.bank, "--system-instruction", "Think.", "--out", tmp_path / "other"]
    assert "another prompt" in cli(*own.evaluate, *reworded).error
    leaky = write_task(tmp_path, task="leaky", test_split="train", doc_to_text="{{question}} A:")
    assert "were used to build the bank" in cli(*own.evaluate, *reworded, "--task", leaky, "--transfer").error
    with pytest.raises(SophiaError, match="were used to build the bank"):
        launch(pipeline.arguments | {"bank": str(own.bank), "transfer": True}, [leaky])


def test_a_yaml_that_includes_ours_works_under_its_own_name(pipeline, cli, tmp_path):
    head = f"include: {package_data('tasks') / 'sophia_starter.yaml'}\ntask: mine\n"
    (path := tmp_path / "mine.yaml").write_text(head)
    launch(pipeline.arguments | {"condition": "all"}, [path], tmp_path / "out")
    assert launches.load_one(tmp_path / "out", "task:mine").answers == Scores.load(pipeline.run).answers
    run = [word for word in pipeline.evaluate if word not in ("--dataset", "starter")] + ["--task", path]
    assert "task:mine" in cli(*run, "--out", tmp_path / "run").out
    assert Scores.load(tmp_path / "run").answers == Scores.load(pipeline.run).answers
    path.write_text(head + "doc_to_text: 'Quick: {{question}}'")
    assert "another prompt" in cli(*run, "--out", tmp_path / "reworded").error
    assert "bank of starter" in cli(*run, "--transfer", "--out", tmp_path / "reworded").out
    assert Scores.load(tmp_path / "reworded").answers != Scores.load(pipeline.run).answers


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"training_split": None, "fewshot_split": None, "num_fewshot": 0}, "has no split to fit on"),
        ({"output_type": "loglikelihood", "metric_list": [{"metric": "acc"}]}, "scores log-likelihoods"),
        ({"metric_list": [{"metric": "bleu"}]}, "not right or wrong"),
        ({"doc_to_text": "{{missing}}"}, "cannot load the task"),
    ],
)
def test_a_task_that_cannot_work_gets_one_line(pipeline, cli, tmp_path, changes, why):
    task = write_task(tmp_path, 8, task="faulty", **changes)
    result = cli("collect", "--model", pipeline.model, "--task", task, "--out", tmp_path / "traces")
    assert (result.code, why in result.error) == (2, True), result.error
