"""A whole study from lm-eval: a user's own task, all conditions in one launch, and its output read back."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager, get_task_dict
from lm_eval.utils import make_table
from own_task import first, launch, write_task

from sophia_eval.bank.store import Bank
from sophia_eval.engine import decode
from sophia_eval.errors import SophiaError
from sophia_eval.harness.benchmark import open_task
from sophia_eval.harness.model import SophiaLM
from sophia_eval.steering.arms import CONDITIONS
from sophia_eval.store import launches
from sophia_eval.store.files import package_data
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run
from sophia_eval.store.traces import TraceSet


@pytest.fixture(scope="module")
def own(pipeline, cli, tmp_path_factory):
    root = tmp_path_factory.mktemp("task")
    made = SimpleNamespace(task=write_task(root), traces=root / "traces", bank=root / "bank", run=root / "run")
    made.flags = ["--model", pipeline.model, "--task", made.task]
    made.evaluate = ["run", *made.flags, "--embedder", pipeline.embedder, "--alpha", 0.3]
    for arguments in (
        ["collect", *made.flags, "--out", made.traces],
        ["build", made.traces, *made.flags, *pipeline.build, "--recipe", "paper", "--out", made.bank],
        [*made.evaluate, "--bank", made.bank, "--traces", made.traces, "--prefixes", 1, "--out", made.run],
    ):
        result = cli(*arguments)
        assert result.code == 0, result.error
    return made


def test_all_conditions_in_one_launch_are_the_run_and_fill_lm_evals_table(pipeline, cli, tmp_path):
    results = launch(pipeline.arguments | {"condition": "all"}, ["sophia_starter"], tmp_path)
    rows = launch(pipeline.arguments | {"condition": "all"}, ["sophia_hit_rate"], tmp_path, limit=None)["results"]
    stored, launched = Scores.load(pipeline.run), launches.load_one(tmp_path)
    assert (launched.answers, launched.replays) == (stored.answers, stored.replays)
    assert cli("check", tmp_path, "--baseline", pipeline.run).code == 3  # paired, but too few
    assert "sophia_starter (paper, all conditions, alpha 0.3, some vectors may be noise)" in make_table(results)
    for condition in CONDITIONS:
        own = {name for name, arm in stored.arms.items() if (arm.control or name) == condition}
        tokens = [each.tokens for each in stored.answers if each.condition in own]
        hits = [each.hit for each in stored.replays if each.condition in own and each.state == 1]
        assert results["results"]["sophia_starter"][f"tokens,{condition}"] == pytest.approx(sum(tokens) / 6)
        assert rows["sophia_hit_rate"][f"hit_rate_C1,{condition}"] == pytest.approx(sum(hits) / len(hits))
    assert "samples" not in results


def test_separate_launches_are_paired(pipeline, cli, tmp_path):
    launch({"pretrained": pipeline.model, "condition": "greedy"}, ["sophia_starter"], tmp_path / "out")
    for alpha in (0.3, 0.9):
        launch(pipeline.arguments | {"alpha": alpha}, ["sophia_starter"], tmp_path / "out")
    assert cli("record", tmp_path / "out", "--out", tmp_path / "record").code == 0
    joined, whole = Scores.load(tmp_path / "record"), Scores.load(pipeline.run)
    assert list(joined.arms) == ["greedy", "paper@alpha=0.3", "paper@alpha=0.9"]
    assert [each.result for each in joined.answers[:12]] == [
        each.result for each in whole.answers if each.condition in ("greedy", "paper")
    ]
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
    assert (
        cli(
            *own.evaluate, "--task", mended, "--bank", own.bank, "--traces", own.traces, "--prefixes", 1, "--out", out
        ).code
        == 0
    )
    assert Run.load(out).answers == tuple(replace(each, correct=False) for each in Run.load(own.run).answers)


@pytest.mark.parametrize("split", ["train", None])
def test_no_training_question_is_its_own_example(tmp_path, split):
    task = open_task(str(write_task(tmp_path, 4, task="few", fewshot_split=split, num_fewshot=3)))
    assert [str(task.posed([each])[0].prompt).count(each.question) for each in task.problems("train")] == [1] * 4


def test_hit_rates_launched_apart_are_paired(pipeline, tmp_path):
    for changes in ({"condition": "greedy"}, {"alpha": 0.9}):
        launch(pipeline.arguments | changes, ["sophia_hit_rate"], tmp_path, limit=3)
    assert list(launches.load_one(tmp_path).arms) == ["paper/greedy", "paper"]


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
    run = [word for word in pipeline.evaluate if word not in ("--dataset", "starter")] + [
        "--task",
        path,
        "--max-tokens",
        100,
    ]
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


def test_a_private_tasks_bank_holds_no_response(own):
    assert Bank.load(own.bank).held_out
    assert not any(each.tokens or each.question for each in Bank.load(own.bank).held_out)


def test_lm_eval_runs_the_hit_rate_of_a_tasks_bank(pipeline, own, tmp_path):
    sources = {"bank": str(own.bank), "task": str(own.task), "traces": str(own.traces), "prefixes": 1}
    launch(pipeline.arguments | sources | {"condition": "all"}, ["sophia_hit_rate"], tmp_path, limit=None)
    assert set(launches.load_one(tmp_path).replays) == set(Scores.load(own.run).replays)


@pytest.mark.parametrize("name", ["vowels", "my_starter_copy"])
def test_lm_eval_transfers_no_bank_unasked(pipeline, tmp_path, name):
    with pytest.raises(SophiaError, match="transfer=True"):
        launch(pipeline.arguments, [write_task(tmp_path, task=name)])


def test_traces_follow_an_edited_task(own, cli, tmp_path):
    traces, edited = shutil.copytree(own.traces, tmp_path / "traces"), tmp_path / "vowels.yaml"
    edited.write_text(own.task.read_text().replace("([ea])", "(never)"))
    assert any(each.correct for each in TraceSet(traces))
    assert cli("collect", *own.flags, "--task", edited, "--out", traces).code == 0
    assert not any(each.correct for each in TraceSet(traces))
    edited.write_text(own.task.read_text().replace("? But", "So"))
    assert "--overwrite" in cli("collect", *own.flags, "--task", edited, "--out", traces).error
    assert cli("collect", *own.flags, "--task", edited, "--out", traces, "--overwrite").code == 0
    assert not any("So" in each.response for each in TraceSet(traces))
    building = ["build", traces, *own.flags, "--task", edited, "--recipe", "advance", "--states", 2, "--alpha", 0.1]
    assert cli(*building, "--out", tmp_path / "bank").code == 0  # though its stop string is a marker


def test_repeats_are_sampled_apart_cold_or_warm_and_all_their_tokens_count(pipeline, tmp_path):
    decoding = {"until": [], "max_gen_toks": 60, "do_sample": True, "temperature": 1.0}
    task = write_task(tmp_path, repeats=5, filter_list=first("([ea])", "majority_vote"), generation_kwargs=decoding)
    arguments, options = {"pretrained": pipeline.model, "condition": "greedy"}, {"use_cache": str(tmp_path / "db")}
    cold, warm = (launch(arguments, [task], tmp_path / out, None, log_samples=True, **options) for out in "ab")
    texts = [[list(each["resps"][0]) for each in found["samples"]["vowels"]] for found in (cold, warm)]
    assert texts[0] == texts[1]
    assert all(len(set(some)) == 5 for some in texts[0])
    answers = launches.load_one(tmp_path / "b").answers
    assert [each.tokens for each in answers] == [sum(each.generation.tokens for each in some) for some in texts[0]]
    ended = [any(not each.generation.truncated for each in some) for some in texts[0]]
    marks = [bool(each["exact_match"]) for each in cold["samples"]["vowels"]]
    assert [each.correct for each in answers] == [one and other for one, other in zip(ended, marks, strict=True)]


def test_a_dictionary_of_tasks_and_a_groups_filters(pipeline, tmp_path):
    write_task(tmp_path)
    metric = {"metric": "exact_match", "filter_list": "first"}
    group = {"group": "both", "task": ["vowels"], "aggregate_metric_list": [metric]}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    tasks = get_task_dict(["both"], TaskManager(include_path=str(tmp_path), include_defaults=False))
    results = evaluate(SophiaLM(**pipeline.arguments, condition="all", transfer=True), tasks, limit=2)
    assert {f"exact_match,first: {each}" for each in CONDITIONS} <= results["results"]["both"].keys()


@pytest.mark.parametrize(
    ("pattern", "cue"), [(r"#### (\w)", "\n#### "), (r"answer is (\w)\.", "\n\nThe answer is "), (r"<<(\w)>>", None)]
)
def test_a_forced_answer_gets_a_cue_that_the_task_can_read(pipeline, cli, tmp_path, pattern, cue):
    task = write_task(tmp_path, filter_list=first(pattern))
    run = ["run", "--model", pipeline.model, "--task", task, "--conditions", "greedy", "--baselines", "budget:3"]
    if cue is None:
        assert "--answer-cue" in cli(*run, "--out", tmp_path / "run").error
        run, cue = [*run, "--answer-cue", "<<"], "\n\n<<"
    assert cli(*run, "--out", tmp_path / "run").code == 0
    assert all(
        cue in each.generation.text for each in Run.load(tmp_path / "run").answers[6:] if each.generation.tokens > 3
    )


def test_a_cut_off_setting_alone_means_sampling(pipeline, cli, tmp_path):
    def sampling(given):
        out = tmp_path / given
        assert cli(*pipeline.evaluate, "--limit", 1, "--prefixes", 0, "--gen-kwargs", given, "--out", out).code == 0
        return Run.load(out).setup.sampling

    assert (sampling("top_p=0.9")["top_p"], sampling("temperature=0.5,top_k=-1")["top_k"]) == (0.9, 0)
