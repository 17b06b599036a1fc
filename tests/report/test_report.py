import csv
import io
import json
from dataclasses import replace

import made_up
import pytest

from sophia_eval.errors import SophiaError
from sophia_eval.report import formats, latex
from sophia_eval.report.findings import findings as all_findings
from sophia_eval.report.standings import standings
from sophia_eval.report.table import Table
from sophia_eval.report.tables import tables as all_tables
from sophia_eval.store.arms import GREEDY
from sophia_eval.store.identity import ModelId
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run

BY_STATE = "Hit rate by state, %"


def tables(runs):
    """By the first words of their titles. Of several models, the last."""
    return {table.title.partition(":")[0]: table for table in all_tables(standings(runs, together=True))}


def findings(runs):
    return all_findings(standings(runs))


def cells(table, name):
    return next(dict(zip(table.headings, row, strict=True)) for row in table.rows if name in row[: table.keys])


def test_the_tables_show_the_records():
    made = tables([made_up.scores()])
    accuracy, tokens, hits, by_state = (made[name] for name in ("Accuracy", "Token count", "Hit rate", BY_STATE))
    assert made["Summary"].rows[::3] == [["greedy", "25.0", "70", "–"], ["paper", "70.0", "40", "43"]]
    assert cells(made["Settings"], "paper")["Settings"] == "min_dwell=2, alpha=0.05, layers=2-3"
    assert cells(accuracy, "greedy")["Accuracy %"] == "25.0 (5/20) [11.2, 46.9]"
    assert cells(accuracy, "paper")["Minus greedy"].startswith("+45.0 [+")
    assert cells(accuracy, "paper/random")["Minus greedy"] == "+0.0 [-13.7, +13.7]"
    greedy, sophia = cells(tokens, "greedy"), cells(tokens, "paper")
    names = ("Tokens", "Median", "If right", "If wrong", "Cut off %", "Repeated steps %")
    assert [greedy[name].split()[0] for name in names] == ["70", "70", "40", "80", "50.0", "25.0"]
    assert (sophia["Minus greedy"].split()[0], sophia["Steered %"]) == ("-30", "12.5")
    assert cells(by_state, "sophia")["gsm8k C1"] == "60.0"
    assert cells(by_state, "Questions")["gsm8k all"] == "5"
    assert cells(hits, "random")["Hit rate %"] == "0.0 (0/10) [0.0, 52.2]"  # as for 0 of its 5 questions
    assert cells(hits, "random")["Overran %"] == "100.0"
    assert cells(made["Paired differences"], "paper − paper/negative")["Cut off %"].startswith("-50.0 [-")


def test_a_hit_rate_shows_where_its_exits_go_and_how_many_open_with_a_doubt():
    run = made_up.run()
    steps = (replace(each, reached=2, doubts=each.step < 2, tokens=7) for each in run.replays)
    row = cells(tables([Scores.of(replace(run, replays=tuple(steps)))])["Hit rate"], "sophia")
    assert (row["To"], row["Hits that doubt %"], row["Step tokens"]) == ("C2 6", "33.3 (2/6)", "7")


def test_every_table_of_a_doubtful_vector_says_so():
    run = made_up.scores()
    arms = {name: replace(arm, cautions=("C1 has 2 crossers",) * bool(arm.control)) for name, arm in run.arms.items()}
    silent = {name for name, each in tables([replace(run, arms=arms)]).items() if "C1 has 2 crossers" not in each.note}
    assert silent == {"Settings"}


def test_no_table_is_empty():
    assert not {"Hit rate", BY_STATE} & tables([replace(made_up.scores(), replays=())]).keys()


def test_it_opens_with_the_finding_and_fits_a_terminal():
    printed = formats.text([made_up.scores(model=ModelId("HuggingFaceTB/SmolLM2-135M-Instruct", "f"))], "markdown")
    finding, summary, *_ = (" ".join(part.split()) for part in printed.split("###"))
    assert finding.startswith("With HuggingFaceTB/SmolLM2-135M-Instruct on 20 gsm8k questions, paper takes 43% fewer")
    assert "raises accuracy (+45.0 points" in finding
    assert finding.endswith("It clearly beats its random and its negative control.")
    assert summary.startswith("Summary")
    assert max(map(len, printed.splitlines())) <= 100
    assert all(cell in printed for table in tables([made_up.scores()]).values() for row in table.rows for cell in row)


def test_a_finding_claims_no_more_than_its_intervals():
    [few] = findings([made_up.scores(4)])
    assert "does not clearly change the tokens" in few
    assert "does not clearly change accuracy" in few
    assert few.endswith("It does not clearly beat its random or negative control.")
    [alone] = findings([replace(made_up.scores(), answers=())])
    assert "on 10 gsm8k prefixes, paper does not clearly change the hit rate (+60.0 points" in alone


def test_an_arm_that_never_fired_and_a_rival_are_not_its_settings():
    def answers(right, tokens):
        return [(at < right, tokens + at % 3) for at in range(40)]

    idle = made_up.of_answers([(GREEDY, answers(30, 90)), (made_up.baseline("deer"), answers(30, 90))])
    assert findings([idle])[0].endswith("deer changed the length or the verdict of no response.")
    arms = [made_up.recipe("sophia", alpha=0.1), made_up.recipe("sophia", alpha=0.2), made_up.baseline("deer")]
    run = made_up.of_answers([(GREEDY, answers(0, 90)), *zip(arms, (answers(0, n) for n in (60, 50, 20)), strict=True)])
    [said] = findings([run])
    assert "paper@alpha=0.2 takes 44% fewer" in said
    assert "like greedy gets no answer right: the best of its 2 settings" in said
    assert said.endswith("It is clearly beaten by deer.")


def test_a_report_never_replaces_a_run(cli, tmp_path):
    made_up.run().save(tmp_path)
    for name in ("results.json", "run.json"):
        assert "would be lost" in cli("report", tmp_path, "--out", tmp_path / name).error
    assert Run.load(tmp_path) == made_up.run()
    (tmp_path / "rows.jsonl").write_text("{}\n{}")
    assert "import --method" in cli("report", tmp_path / "rows.jsonl").error


def test_datasets_stand_side_by_side_as_in_the_paper():
    hits = tables([made_up.scores(), made_up.scores(dataset="aqua", questions="other")])[BY_STATE]
    assert [row[0] for row in hits.rows] == ["greedy", "random", "negative", "sophia", "Prefixes", "Questions"]
    assert {"gsm8k C0", "aqua C0"} <= set(hits.headings)


def test_a_condition_that_only_the_second_dataset_has_is_shown():
    first = made_up.scores(dataset="aqua", questions="other")
    hits = tables([replace(first, replays=first.replays[:10]), made_up.scores()])[BY_STATE]
    assert (cells(hits, "sophia")["aqua C1"], cells(hits, "sophia")["gsm8k C1"]) == ("–", "60.0")


def test_runs_that_differ_in_a_setting_keep_their_own_rows():
    runs = [made_up.scores(arm=arm) for arm in ({}, {"alpha": 0.1}, {"method": "finish"})]
    names = ["greedy", "paper@alpha=0.05", "paper@alpha=0.1", "finish"]
    assert [row[0] for row in tables(runs)["Summary"].rows[::3]] == names
    assert "| finish − paper@alpha=0.1" in formats.text(runs, "markdown", ["finish", "paper@alpha=0.1"])


@pytest.mark.parametrize(
    "change",
    [
        {"questions": "other"},
        {"max_tokens": 200},
        {"prompt": "other"},
        {"grader": 0},
        {"model": ModelId("maker/model", "retrained")},
        {"repeats": 3},
    ],
)
def test_unpaired_runs_are_refused(change):
    with pytest.raises(
        SophiaError, match=rf"not paired \({next(iter(change)).replace('model', 'weights')}: .* against "
    ):
        tables([made_up.scores(), made_up.scores(**change)])


def test_another_model_gets_tables_of_its_own():
    titles = [
        each.title
        for each in all_tables(standings([made_up.scores(), made_up.scores(model=ModelId("maker/other", "g"))]))
    ]
    assert [title for title in titles if title.startswith("Accuracy")] == [
        "Accuracy: maker/model",
        "Accuracy: maker/other",
    ]


def test_tables_say_when_the_model_was_quantized():
    runs = [made_up.scores(), made_up.scores(quantize="int8")]
    assert {"Accuracy: maker/model", "Accuracy: maker/model (int8)"} <= {
        table.title for table in all_tables(standings(runs))
    }
    assert all(
        "maker/model (int8)" in formats.text(runs[1:], form) for form in ("markdown", "latex", "csv", "json", "html")
    )


def test_a_missing_sample_is_not_paired_with_its_neighbour():
    run = made_up.scores()
    with pytest.raises(SophiaError, match="cover different samples"):
        tables([replace(run, answers=run.answers[:-1])])


def test_names_stay_text_in_every_format():
    runs = [made_up.scores(model=ModelId("=1+1", "f"), arm={"method": "<b>|a_b&\\input{x}"})]
    assert {row["model"] for row in csv.DictReader(io.StringIO(formats.text(runs, "csv")))} == {"'=1+1"}
    assert r"\<b\>\|a_b\&\\input{x}" in formats.text(runs, "markdown")
    assert "\\input" not in formats.text(runs, "latex")
    assert "<b>" not in formats.text(runs, "html")
    assert json.loads(formats.text(runs, "json"))["measures"][0]["model"] == "=1+1"


def test_a_run_opens_as_it_was_stored(tmp_path):
    made_up.run(text="\u2028 🙂 \x00").save(tmp_path)
    assert Run.load(tmp_path) == made_up.run(text="\u2028 🙂 \x00")


def test_a_long_latex_table_goes_on_in_another_float_and_keeps_every_row():
    made = latex.table(Table("Long", ["Row", "Value"], [[f"row{at}", "1"] for at in range(100)]))
    assert (made.count(r"\begin{table}"), made.count("continued"), made.count("row")) == (3, 2, 100)
