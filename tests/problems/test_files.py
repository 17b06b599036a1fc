"""Questions and traces in the layouts that people bring. Nothing that belongs to either is dropped in silence."""

import gzip
import json
import lzma
from pathlib import Path

import pandas as pd
import pytest
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from sophia_eval.errors import SophiaError
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.problems.files.columns import Columns
from sophia_eval.store.files import package_data
from sophia_eval.store.traces import TraceSet

CASES = Path(__file__).parents[1] / "cases"
EVEN = [("Which is even?\nA) 3\nB) 5\nC) 8\nD) 9", "C")]


def questions(path, dataset="gsm8k", **columns):
    found = find_benchmark(dataset).problems("test", None, path, Columns(**columns))
    return [(each.question, each.gold) for each in found]


@pytest.fixture
def written(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def imported(cli, tmp_path):
    def run(path, *flags, dataset="gsm8k"):
        result = cli("import", path, "--dataset", dataset, *flags, "--overwrite", "--out", tmp_path / "traces")
        return result.error if result.code else list(TraceSet(tmp_path / "traces"))

    return run


@pytest.mark.parametrize(
    ("name", "dataset", "expected"),
    [
        ("wrapped.json", "gsm8k", [("Anna buys 3 pens at 4 dollars each. What does she pay?", "12")]),
        ("cp1252.csv", "gsm8k", [("Zoë pays €3 twice. Total?", "6")]),
        ("choices_list.jsonl", "aqua", EVEN),
        ("choices_columns.csv", "aqua", EVEN),
        ("context_question.jsonl", "gsm8k", [("Anna has 3 pens and buys 4.\nHow many pens has she?", "7")]),
        ("negatives.csv", "gsm8k", [(f"Ben owes {n} coins. What is his balance?", f"-{n}") for n in (7, 8)]),
        ("prompt.csv", "gsm8k", [("Two and two?", "4")]),
    ],
)
def test_question_files(name, dataset, expected):
    assert questions(CASES / name, dataset) == expected


@pytest.mark.parametrize(
    ("name", "dataset", "message"),
    [
        ("one_based.jsonl", "logiqa", "row 2, column 'correct_option': '4' is not the number of one of 4 options"),
        ("decimal_comma.csv", "gsm8k", "row 2, column 'answer': in this file '1,125' can be read in two ways"),
        ("excel_date.csv", "gsm8k", "row 2, column 'answer': '2-Jan' looks like a spreadsheet's date"),
        ("stray_quote.csv", "gsm8k", "row 3: cannot read it"),
    ],
)
def test_question_files_that_cannot_be_trusted(name, dataset, message):
    with pytest.raises(SophiaError, match=message):
        questions(CASES / name, dataset)


def test_questions_with_one_stem_are_each_their_own():
    assert len({each.hash for each in find_benchmark("aqua").problems("test", None, CASES / "same_stem.csv")}) == 24


@pytest.mark.parametrize(
    "content",
    [
        "My questions\n\nquestion,answer\nCafé?,1234.5\nTotal,1234.5\n",
        "sep=;\nQuestion;Answer\nCafé?;1.234,5\n",
        "Question\tAnswer\r\nCafé?\t1,234.5\r\n".encode("utf-16"),
        "question;answer\nCafé?;1234,5\nquestion;answer\n".encode("cp1252"),
    ],
)
def test_a_table_as_spreadsheets_save_it(written, content):
    [(question, gold)] = questions(written("own [1].csv", content))
    assert (question, gold.replace(",", "")) == ("Café?", "1234.5")


def test_workbooks_and_compressed_files(written, tmp_path):
    table = pd.DataFrame({"Question": ["Half?", "None?"], "Answer": [0.5, 0]})
    table.to_excel(tmp_path / "own.xlsx", startrow=2)
    table.to_csv(tmp_path / "own.csv.zip", index=False)
    text = table.to_json(orient="records", lines=True).encode()
    paths = [
        tmp_path / "own.xlsx",
        written("own.jsonl.gz", gzip.compress(text)),
        written("own.json.xz", lzma.compress(text)),
    ]
    assert [questions(path) for path in paths] == [[("Half?", "0.5"), ("None?", "0")]] * 3
    assert questions(tmp_path / "own.csv.zip") == [("Half?", "0.5"), ("None?", "0.0")]
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        for name in "ab":
            table.to_excel(book, sheet_name=name)
    with pytest.raises(SophiaError, match="each of the sheets a, b"):
        questions(tmp_path / "two.xlsx")


@pytest.mark.parametrize(
    "row",
    [
        {"choices": {"label": list("ABCD"), "text": ["3", "5", "8", "9"]}, "answerKey": "C"},
        {"options": [{"key": key, "value": value} for key, value in zip("DCBA", "9853", strict=True)], "answer": "C"},
        {"option_0": 3, "option_1": 5, "option_2": 8, "option_3": 9, "answer": "C"},
        {"options": {"A": 3, "B": 5, "C": 8, "D": 9}, "answer": "c"},
        {"options": "['A. 3', 'B. 5', 'C. 8', 'D. 9']", "answer": "8"},
        {"Option 1": 3, "Option 2": 5, "Option 3": 8, "Option 4": 9, "correct_option": 2},
    ],
)
def test_options_in_any_layout(written, row):
    assert questions(written("own.jsonl", json.dumps({"question": "Which is even?", **row})), "aqua") == EVEN


def test_any_column_can_be_named_by_its_path_for_run_and_lm_eval(written, cli, pipeline, tmp_path):
    path = written("own.jsonl", json.dumps({"Item": {"turns": ["Why?", "no"]}, "meta": {"key": 4}}))
    columns = {"question_column": "Item.turns[0]", "gold_column": "meta.key"}
    flags = [word for name, value in columns.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert cli(*pipeline.evaluate, "--questions", path, *flags, "--prefixes", 0, "--out", tmp_path / "run").code == 0
    assert "Why?" in (tmp_path / "run" / "results.json").read_text()
    arguments = pipeline.arguments | columns | {"questions": str(path)}
    tasks = TaskManager(include_path=package_data("tasks"), include_defaults=False, metadata=arguments)
    [sample] = simple_evaluate(
        "sophia", arguments, ["sophia_starter"], gen_kwargs={"max_gen_toks": 2}, task_manager=tasks
    )["samples"]["sophia_starter"]
    assert (sample["doc"]["question"], sample["doc"]["gold"]) == ("Why?", "4")


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("reasoning_content.jsonl", ["right"]),
        ("answer_vs_gold_answer.jsonl", ["wrong"]),
        ("stop_reason.jsonl", ["cut off"]),
        ("other_delimiters.jsonl", ["cut off"] * 2),
        ("two_logs_concatenated.jsonl", ["right"] * 2),
        ("lm_eval_repeats.jsonl", ["right", "wrong"]),
        ("messages.jsonl", ["right"]),
        ("openai_choices.jsonl", ["right"]),
        ("inspect_log.json", ["right"]),
        ("traces.jsonl.gz", ["right"] * 6),
    ],
)
def test_trace_files(imported, name, marks):
    assert [
        "cut off" if each.truncated else "right" if each.correct else "wrong" for each in imported(CASES / name)
    ] == marks


def test_reasoning_and_options_reach_the_trace(imported):
    assert imported(CASES / "reasoning_content.jsonl") == imported(CASES / "messages.jsonl")
    [trace] = imported(CASES / "lm_eval_options.jsonl", dataset="aqua")
    assert (trace.question.endswith("D) 56\nE) 64"), trace.correct) == (True, True)


def test_one_stray_delimiter_cuts_off_no_other_row(imported):
    assert "row 4 closes thinking that it never opened" in imported(CASES / "one_stray_think.jsonl")
    told = imported(CASES / "one_stray_think.jsonl", "--think-end-token", "</think>")
    assert [each.truncated for each in told] == [True, True, True, False]


@pytest.mark.parametrize(
    ("row", "response", "cut_off"),
    [
        ({"response": "4", "stop_reason": "MAX_TOKENS"}, "4", True),
        ({"response": "4", "Truncated": "yes"}, "4", True),
        ({"response": "4", "truncated": "no", "thinking": True}, "4", False),
        ({"response": "4", "details": {"finishReason": {"type": "length"}}}, "4", True),
        ({"response": [{"role": "assistant", "content": "4"}], "context": [128006, 882]}, "4", False),
        ({"choices": [{"text": "4", "finish_reason": "stop"}]}, "4", False),
        ({"response": None, "reasoning": "4?"}, "<think>4?", True),
        (
            {"response": {"choices": [{"message": {"content": "4", "reasoning": "Hm"}, "finish_reason": "length"}]}},
            "<think>Hm</think>4",
            True,
        ),
        (
            {
                "response": {
                    "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "4"}],
                    "stop_reason": "end_turn",
                }
            },
            "<think>Hm</think>4",
            False,
        ),
    ],
)
def test_what_a_row_says_about_its_response(imported, written, row, response, cut_off):
    [trace] = imported(written("own.jsonl", json.dumps({"question": "?", "gold": 4, **row})))
    assert (trace.question, trace.response, trace.truncated, trace.correct) == ("?", response, cut_off, not cut_off)


def test_two_columns_that_could_each_be_the_gold_must_agree(imported, written):
    path = written("own.jsonl", json.dumps({"question": "?", "response": "4", "answer": 4, "target": "5"}))
    assert "column 'answer': 'target' could also be the gold" in imported(path)
    assert imported(path, "--gold-column", "target")[0].correct is False


def test_each_sample_keeps_its_own_ending_and_a_blank_gold_stays_blank(imported, written):
    row = {"question": "?", "responses": ["4", "4"], "finish_reason": ["length", "stop"], "answer": 4, "gold": None}
    assert [(each.truncated, each.correct) for each in imported(written("own.jsonl", json.dumps(row)))] == [
        (True, None),
        (False, None),
    ]


def test_a_topic_named_sum_is_no_total_and_pandas_layouts_are_read(written):
    table = pd.DataFrame(
        {"topic": ["Sum", "Count"], "question": ["Add 2 and 4.", "Sides of a square?"], "answer": [6, 4]}
    )
    layouts = {
        "own.csv": table.to_csv(),
        **{f"{kind}.json": table.to_json(orient=kind) for kind in ("columns", "split", "index")},
    }
    for name, content in layouts.items():
        assert questions(written(name, content)) == [("Add 2 and 4.", "6"), ("Sides of a square?", "4")]


@pytest.mark.parametrize("name", ["text_col.csv", "operands.csv"])
def test_a_column_of_unknown_role_stays_out_of_the_question(name):
    assert [each.question for each in find_benchmark("gsm8k").problems("test", questions=CASES / name)] == [
        "What is 3 plus 4?"
    ]


def test_an_empty_option_is_refused_with_its_row():
    with pytest.raises(SophiaError, match=r"(row|line) 2.*one of its options is empty"):
        find_benchmark("aqua").problems("test", questions=CASES / "options_missing_first.csv")
