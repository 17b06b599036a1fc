"""Which questions a bank is made from, in any copy of a dataset."""

import json
import random

import pytest

from sophia_eval.bank import hit_rate
from sophia_eval.bank.presets import DEMO_MODEL
from sophia_eval.bank.recipes import Finish, Recipe
from sophia_eval.bank.shelf import Shelf
from sophia_eval.pipeline.collect import questions_to_fit
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.files.columns import Columns
from sophia_eval.store.traces import TraceSet


def test_questions_of_the_test_split_are_left_out(tmp_path):
    (tmp_path / "gsm8k").mkdir()
    for split, questions in {"train": ["One?", "Two, or so?", "Three?"], "test": ["two or so ?"]}.items():
        rows = [json.dumps({"question": question, "answer": 1}) for question in questions]
        (tmp_path / "gsm8k" / f"{split}.jsonl").write_text("\n".join(rows))
    assert [each.index for each in questions_to_fit(find_benchmark("gsm8k"), tmp_path, None, Columns())] == [0, 2]


@pytest.mark.parametrize("dataset", ["gsm8k", "aqua", "logiqa", "math"])
def test_a_shipped_bank_finds_its_questions_in_a_copy_like_the_hubs(data_dir, tmp_path, dataset):
    """That copy has other wording, another order, and for AQuA and LogiQA a train split."""
    bank, benchmark = Shelf(None, DEMO_MODEL)[dataset], find_benchmark(dataset)
    source = data_dir / "hub-like" / dataset if dataset == "logiqa" else data_dir / dataset
    (tmp_path / dataset).mkdir()
    (tmp_path / dataset / "train.jsonl").write_bytes((source / "test.jsonl").read_bytes())
    for path in source.iterdir():
        rows = path.read_bytes().splitlines()
        random.Random(0).shuffle(rows)
        (tmp_path / dataset / path.name).write_bytes(b"\n".join(rows))

    def golds(folder):
        return [each.gold for each in questions_to_fit(benchmark, folder, None, Columns(), bank)]

    assert golds(tmp_path) == golds(data_dir)
    assert len(golds(tmp_path)) >= 240
    for recipe in (Recipe(bank), Finish(bank)):
        ours, theirs = (hit_rate.replayable(recipe, None, folder) for folder in (data_dir, tmp_path))
        assert (
            [each.question[:20].split(".")[0] for each in ours]
            == [each.question[:20].split(".")[0] for each in theirs]
            != []
        )


def test_a_corrected_gold_answer_reaches_the_traces(pipeline, cli, tmp_path):
    (tmp_path / "gsm8k").mkdir()
    for gold in ("1", "2"):
        (tmp_path / "gsm8k" / "train.jsonl").write_text(json.dumps({"question": "One?", "answer": gold}))
        assert (
            cli(*pipeline.collect, "--dataset", "gsm8k", "--data-dir", tmp_path, "--out", tmp_path / "traces").code == 0
        )
        assert TraceSet(tmp_path / "traces")[0].gold == gold
