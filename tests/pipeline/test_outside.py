"""Responses from another system, and what reviewers ask of a table."""

import csv
import io
import json
from dataclasses import replace

import made_up
import pytest

from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.reasoning.generation import Generation, Step
from sophia_eval.report import formats
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Answer, Run

STARTER = find_benchmark("starter")
PROBLEMS = STARTER.problems("test")[:6]


@pytest.fixture
def bring(pipeline, cli, tmp_path):
    def imported(method, rows, *flags):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        source = ["--dataset", "starter", "--model", pipeline.model, "--method", method]
        return cli("import", tmp_path / "rows.jsonl", *source, *flags, "--out", tmp_path / method)

    return imported


def rows(problems=PROBLEMS, right=6, **cells):
    return [
        {"question": each.question, "response": f"\\boxed{{{each.gold if at < right else 'none'}}}"} | cells
        for at, each in enumerate(problems)
    ]


def measures(cli, *arguments):
    return list(csv.DictReader(io.StringIO(cli("report", *arguments, "--format", "csv").out)))


def test_they_are_graded_and_their_tokens_are_taken_or_counted(bring, tmp_path):
    assert bring("given", rows(right=4, length=11), "--tokens-column", "length").code == 0
    assert [(each.correct, each.tokens) for each in Scores.load(tmp_path / "given").answers] == [
        *[(True, 11)] * 4,
        *[(False, 11)] * 2,
    ]
    assert bring("counted", rows()).code == 0  # the tiny tokenizer has a token for each byte
    assert [each.generation.tokens - len(each.generation.text) for each in Run.load(tmp_path / "counted").answers] == [
        1
    ] * 6


def test_they_pair_by_question_in_any_order_and_every_table_says_where_they_are_from(pipeline, bring, cli, tmp_path):
    more = STARTER.problems("test")[:9]
    assert [bring("mine", rows(more[::-1], 9, tokens=10)).code, bring("yours", rows(right=3, tokens=30)).code] == [0, 0]
    folders = pipeline.run, tmp_path / "mine", tmp_path / "yours"
    found = {(each["condition"], each["name"], each["versus"]): each for each in measures(cli, *folders)}
    assert (found["mine", "acc", "greedy"]["value"], found["mine", "acc", "greedy"]["n"]) == ("1.0", "6")
    [tokens] = [each for each in measures(cli, *folders[1:], "--compare", "mine", "yours") if each["name"] == "tokens"]
    assert (tokens["value"], tokens["n"]) == ("-20.0", "6")
    for table in cli("report", *folders).out.split("###")[1:]:
        assert ("mine†" in table) == ("Decoded elsewhere" in " ".join(table.split()))


def test_record_check_and_leaderboard_take_them(pipeline, bring, cli, tmp_path):
    many = STARTER.problems("test")[:30]
    assert bring("mine", rows(many, 30, tokens=10), "--about", "It guesses well.").code == 0
    for name, run in {"mine": tmp_path / "mine", "ours": pipeline.run}.items():
        assert cli("record", run, "--out", tmp_path / "board" / name).code == 0
    assert cli("leaderboard", tmp_path / "board").code == 0
    assert "It guesses well." in (tmp_path / "board" / "README.md").read_text("utf-8")
    assert bring("mine", rows(many, 10, tokens=10), "--overwrite").code == 0
    assert cli("check", tmp_path / "mine", "--baseline", tmp_path / "board" / "mine").code == 1


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (rows() + rows()[:1], "give all as many"),
        (rows(gold="123456"), "has the gold"),
        ([{"question": "New?", "response": "1"}], "has no gold answer"),
        (rows(tokens="many"), "tokens"),
    ],
)
def test_a_doubtful_file_is_refused(bring, tmp_path, given, why):
    assert why in bring("mine", given).error
    assert not (tmp_path / "mine").exists()


def test_a_named_question_file_is_reported_by_a_column(pipeline, cli, tmp_path):
    lines = [f"Own {at}?,{at},{'easy' if at < 2 else 'hard'}" for at in range(5)]
    (tmp_path / "own.csv").write_text("\n".join(["question,answer,Level", *lines]))
    flags = ["--questions", tmp_path / "own.csv", "--name", "my exam", "--max-tokens", 9, "--prefixes", 0]
    assert cli(*pipeline.evaluate, *flags, "--out", tmp_path / "run").code == 0
    found = measures(cli, tmp_path / "run", "--by", "level")
    assert {each["dataset"]: each["n"] for each in found if each["name"] == "acc"} == {
        "my exam, level easy": "2",
        "my exam, level hard": "3",
    }
    assert "use one of theirs" in cli("report", tmp_path / "run", "--by", "topic").error


def test_runs_of_several_seeds_are_samples_of_one(pipeline, cli, tmp_path):
    flags = ["--limit", 2, "--prefixes", 0, "--gen-kwargs", "temperature=1,max_gen_toks=60"]
    for seed in "123":
        assert cli(*pipeline.evaluate, *flags, "--seed", seed, "--out", tmp_path / seed).code == 0
    printed = cli("report", *(tmp_path / seed for seed in "123")).out
    assert "Across seeds" in printed and "pass@3" in printed


def test_cost_counts_what_each_model_read_and_wrote(pipeline, cli):
    found = {
        (each["condition"], each["name"]): float(each["value"])
        for each in measures(cli, pipeline.run)
        if not each["versus"]
    }
    assert found["greedy", "tokens_embedded"] == 0 < found["sophia", "tokens_embedded"]
    assert found["greedy", "tokens_prompt"] == sum(len(STARTER.prompt(each.question)) + 2 for each in PROBLEMS) / 6
    timed = replace(Scores.load(pipeline.run), environment={"seconds": 12})
    assert "starter took 12 s" in " ".join(formats.text([timed], "markdown").split())


def test_thinking_is_told_from_the_answer_and_so_is_thinking_after_the_answer(cli, tmp_path):
    problem, parts = replace(PROBLEMS[0], gold="7"), ["Add them.", " So the answer is 7.", " Wait, is it?"]
    ends = [len("".join(parts[:at])) for at in range(4)]
    steps = tuple(Step(ends[at], ends[at + 1], tokens) for at, tokens in enumerate((10, 20, 50)))
    made = Generation("".join(parts) + "\\boxed{7}", 100, 0, "end", True, steps, ends[-1], thinking_tokens=80)
    replace(made_up.run(), answers=(Answer.marked("greedy", problem, made, STARTER),), replays=()).save(tmp_path)
    found = {each["name"]: float(each["value"]) for each in measures(cli, tmp_path)}
    assert [found[name] for name in ("tokens_thinking", "tokens_answer", "after_answer")] == [80, 20, 50 / 80]
