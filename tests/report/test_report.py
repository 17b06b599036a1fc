import csv
import io
import json
from dataclasses import replace

import made_up
import pytest

from sophia_eval.errors import SophiaError
from sophia_eval.report import formats
from sophia_eval.report.findings import findings
from sophia_eval.report.tables import tables
from sophia_eval.store.identity import ModelId
from sophia_eval.store.runs import Run


def cells(table, condition):
    return next(dict(zip(table.columns, row, strict=True)) for row in table.rows if condition in row)


def test_the_tables_show_the_records():
    settings, accuracy, tokens, hits, controls = tables([made_up.scores()])
    assert settings.rows == [["gsm8k", "paper", "0.05", "2-3", "100", "42", "float32", "b"]]
    assert cells(accuracy, "greedy")["Accuracy %"] == "25.0 (5/20) [11.2, 46.9]"
    assert cells(accuracy, "sophia")["Minus greedy"].startswith("+45.0 [+")
    assert cells(accuracy, "random")["Minus greedy"] == "+0.0 [-13.7, +13.7]"
    greedy, sophia = cells(tokens, "greedy"), cells(tokens, "sophia")
    assert [
        greedy[name].split()[0] for name in ("Tokens", "Correct", "Incorrect", "Cut off %", "Repeated steps %")
    ] == ["70", "40", "80", "50.0", "25.0"]
    assert (sophia["Minus greedy"].split()[0], sophia["Steered %"]) == ("-30", "12.5")
    assert cells(hits, "sophia")["gsm8k C1"] == "60.0 [23, 88]"
    assert cells(hits, "random")["gsm8k all"] == "0.0 (0/10) [0.0, 52.2]"  # as for 0 of its 5 questions
    assert cells(hits, "random")["gsm8k overran"] == "100.0 (10/10)"
    assert cells(hits, "Questions")["gsm8k all"] == "5"
    assert cells(hits, "sophia")["gsm8k C2"] == "–"
    assert cells(controls, "negative")["Cut off %"].startswith("-50.0 [-")


def test_it_opens_with_the_finding_and_fits_a_terminal():
    printed = formats.text([made_up.scores(model=ModelId("HuggingFaceTB/SmolLM2-135M-Instruct", "f"))], "markdown")
    finding, settings, *_ = (" ".join(part.split()) for part in printed.split("###"))
    assert finding.startswith("With HuggingFaceTB/SmolLM2-135M-Instruct on 20 gsm8k questions, paper takes 43% fewer")
    assert "raises accuracy (+45.0 points" in finding
    assert finding.endswith("It clearly beats its random and its negative control.")
    assert settings.startswith("Settings")
    assert max(map(len, printed.splitlines())) <= 100
    assert all(cell in printed for table in tables([made_up.scores()]) for row in table.rows for cell in row)


def test_a_finding_claims_no_more_than_its_intervals():
    [few] = findings([made_up.scores(4)])
    assert "does not clearly change the tokens" in few
    assert "does not clearly change accuracy" in few
    assert few.endswith("It does not clearly beat its random or negative control.")
    [alone] = findings([replace(made_up.scores(), answers=())])
    assert "on 10 gsm8k prefixes, paper does not clearly change the hit rate (+60.0 points" in alone


def test_datasets_stand_side_by_side_as_in_the_paper():
    hits = tables([made_up.scores(), made_up.scores(dataset="aqua", questions="other")])[3]
    assert [row[0] for row in hits.rows] == ["greedy", "random", "negative", "sophia", "Prefixes", "Questions"]
    assert {"gsm8k C0", "aqua C0"} <= set(hits.columns)


def test_a_condition_that_only_the_second_dataset_has_is_shown():
    first = made_up.scores(dataset="aqua", questions="other")
    hits = tables([replace(first, replays=first.replays[:10]), made_up.scores()])[3]
    assert (cells(hits, "sophia")["aqua C1"], cells(hits, "sophia")["gsm8k C1"]) == ("–", "60.0 [23, 88]")


def test_runs_that_differ_in_a_setting_keep_their_own_rows():
    accuracy = tables([made_up.scores(), made_up.scores(alpha=0.1), made_up.scores(recipe="finish")])[1]
    assert [row[1] for row in accuracy.rows[::4]] == ["paper (alpha 0.05)", "paper (alpha 0.1)", "finish"]


@pytest.mark.parametrize(
    "change",
    [
        {"questions": "other"},
        {"max_tokens": 200},
        {"prompt": "other"},
        {"grader": 0},
        {"model": ModelId("maker/model", "retrained")},
    ],
)
def test_unpaired_runs_are_refused(change):
    with pytest.raises(SophiaError, match="not paired"):
        tables([made_up.scores(), made_up.scores(**change)])


def test_another_model_gets_tables_of_its_own():
    titles = [table.title for table in tables([made_up.scores(), made_up.scores(model=ModelId("maker/other", "g"))])]
    assert [title for title in titles if title.startswith("Accuracy")] == [
        "Accuracy: maker/model",
        "Accuracy: maker/other",
    ]


def test_tables_say_when_the_model_was_quantized():
    runs = [made_up.scores(), made_up.scores(quantize="int8")]
    assert {"Accuracy: maker/model", "Accuracy: maker/model (int8)"} <= {table.title for table in tables(runs)}
    assert all(
        "maker/model (int8)" in formats.text(runs[1:], form) for form in ("markdown", "latex", "csv", "json", "html")
    )


def test_a_missing_sample_is_not_paired_with_its_neighbour():
    run = made_up.scores()
    with pytest.raises(SophiaError, match="cover different samples"):
        tables([replace(run, answers=run.answers[:-1])])


def test_names_stay_text_in_every_format():
    runs = [made_up.scores(model=ModelId("=1+1", "f"), recipe="<b>|a_b&\\input{x}")]
    assert {row["model"] for row in csv.DictReader(io.StringIO(formats.text(runs, "csv")))} == {"'=1+1"}
    assert r"\<b\>\|a_b\&\\input{x}" in formats.text(runs, "markdown")
    assert "\\input" not in formats.text(runs, "latex")
    assert "<b>" not in formats.text(runs, "html")
    assert json.loads(formats.text(runs, "json"))["measures"][0]["model"] == "=1+1"


def test_a_run_opens_as_it_was_stored(tmp_path):
    made_up.run(text="\u2028 🙂 \x00").save(tmp_path)
    assert Run.load(tmp_path) == made_up.run(text="\u2028 🙂 \x00")
