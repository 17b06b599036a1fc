"""Files as people save them."""

import json
from pathlib import Path

import pandas as pd
import pytest

from sophia_eval.store.traces import TraceSet

CASES = Path(__file__).parents[1] / "cases"
CUPS = (
    "A rack holds 6 rows of 7 cups. How many cups are there?",
    "<think>Six sevens make 42.</think>There are \\boxed{42} cups.",
    False,
)
ROWS = [
    {"question": "How many\u2028now, café?", "response": 'Two; "or" so.\nWait.</think>\\boxed{1200}', "gold": 1200},
    {"question": "NA", "response": "Hmm.</think>It is 4.", "gold": 5},
    {"question": "Third?", "response": "It is 7, but", "gold": 7},
]
EXPECTED = [
    (row["question"], row["response"], str(row["gold"]), *marks)
    for row, marks in zip(ROWS, [(True, False), (False, False), (False, True)], strict=True)
]


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


FILES = {
    "clean.jsonl": lines(ROWS),
    "windows.jsonl": "\ufeff\r\n" + lines(ROWS, "\r\n\r\n"),
    "shouting.jsonl": lines({f" {key.upper()}": str(value) for key, value in row.items()} for row in ROWS),
    "floats.jsonl": lines(row | {"gold": float(row["gold"])} for row in ROWS),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "lines.json": lines(ROWS),
    "clean.csv": pd.DataFrame(ROWS).to_csv(index=False),
    "excel.CSV": "\ufeff"
    + (pd.DataFrame(ROWS).rename(columns=str.title).to_csv(sep=";") + ";;;\n\n").replace("\n", "\r\n"),
    "tabs.tsv": pd.DataFrame(ROWS).to_csv(index=False, sep="\t"),
    "table.parquet": pd.DataFrame(ROWS).to_parquet(),
    "samples.jsonl": lines(
        {
            "doc_id": n,
            "doc": {"question": row["question"], "answer": f"1 + 1\n#### {row['gold']}"},
            "resps": [[row["response"]]],
            "filter": name,
        }
        for name in ("strict", "loose")
        for n, row in enumerate(ROWS)
    ),
}


@pytest.fixture
def bring(cli, tmp_path):
    def run(name, content, *options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("import", tmp_path / name, "--dataset", "gsm8k", "--out", tmp_path / "traces", *options)

    return run


def imported(folder):
    return [
        (trace.question, trace.response, trace.gold, trace.correct, trace.truncated)
        for trace in TraceSet(folder / "traces")
    ]


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_traces(bring, tmp_path, name):
    assert bring(name, FILES[name]).error == ""
    assert imported(tmp_path) == EXPECTED


def test_columns_can_be_named(bring, tmp_path):
    rows = [
        {"Q": row["question"], "output": "other", "Text": row["response"], "answer": 0, "Key": row["gold"]}
        for row in ROWS
    ]
    assert (
        bring(
            "named.jsonl", lines(rows), "--question-column", "q", "--response-column", "TEXT", "--gold-column", "Key"
        ).code
        == 0
    )
    assert imported(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lines([ROWS[0], ROWS[1] | {"output": "else"}]), "row 2, column 'response': 'output' could also be"),
        ("a.jsonl", lines([ROWS[0], ROWS[1] | {"gold": "1,5"}]), "row 2, column 'gold'"),
        ("a.jsonl", lines([ROWS[0] | {"question": ["a", "b"]}]), "row 1, column 'question': holds a list"),
        ("a.jsonl", lines([ROWS[0] | {"question": None}]), "row 1, column 'question': the question is empty"),
        ("a.jsonl", lines([{"question": "?", "text": "!"}]), "name the response with --response-column"),
        ("a.jsonl", lines(ROWS) + "\n{", "row 5: cannot read it"),
        ("a.csv", "question,response,Response\n?,a,b\n", "row 2, column 'response': two columns have this name"),
        ("a.csv", "question,response\n?,a\n?,b,c\n", "cannot read it"),
        ("a.json", "[]", "holds no responses"),
        ("a.docx", "", "unknown file type"),
    ],
)
def test_an_ambiguous_file_is_refused_and_nothing_is_written(bring, tmp_path, name, content, message):
    result = bring(name, content)
    assert result.code == 2
    assert message in result.error
    assert not (tmp_path / "traces").exists()


@pytest.mark.parametrize("limit", ["json_rows.LONGEST_ROW", "tabular.LARGEST_FILE"])
def test_the_size_limits(bring, monkeypatch, limit):
    monkeypatch.setattr(f"sophia_eval.problems.files.{limit}", 50)
    assert "than the limit" in bring("a.jsonl", lines(ROWS)).error


def test_a_long_response_survives_csv(bring, tmp_path):
    assert bring("a.csv", f"question,response,gold\n?,{'word ' * 60_000}7,7\n").code == 0
    assert TraceSet(tmp_path / "traces")[0].correct


@pytest.mark.parametrize(
    ("name", "options", "right"),
    [
        ("mip_gsm8k_qwq.json", ["--dataset", "gsm8k"], 20),
        ("mip_math_deepseek-r1.json", ["--dataset", "math", "--response-column", "deepseek-reasoner (question)"], 19),
        ("topology_math500_qwen7b.jsonl", ["--dataset", "math"], 17),
    ],
)
def test_the_sources_own_layouts(cli, data_dir, tmp_path, name, options, right):
    assert (
        f": {right} of 20 correct"
        in cli("import", data_dir / "traces" / "as_found" / name, "--out", tmp_path, *options).out
    )


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("system.jsonl", [], [("Ann has 3 boxes of 4 pens.\nHow many pens?", "\\boxed{12}", False)]),
        ("reference_reasoning.csv", ["--reasoning-column", ""], [("What is 3+4?", "\\boxed{7}", False)]),
        (
            "own_stock_task_log.jsonl",
            [],
            [
                ("How many jars are in 4 crates of 3?", "<think>Three fours.</think>\\boxed{12}", False),
                ("How many jars are in 2 crates of 6?", "<think>Two sixes, or is it", True),
            ],
        ),
        (
            "lighteval_details.jsonl",
            ["--question-column", "doc.query", "--response-column", "model_response.text"],
            [CUPS],
        ),
        ("lm_eval_two_filters_no_filter_key.jsonl", [], [CUPS]),
    ],
)
def test_logs_give_just_the_question_and_the_whole_response(bring, tmp_path, name, flags, expected):
    assert bring(name, (CASES / name).read_bytes(), *flags).code == 0
    assert [(each.question, each.response, each.truncated) for each in TraceSet(tmp_path / "traces")] == expected


def test_equal_repeats_are_kept_and_doubtful_reasoning_is_asked_about(bring):
    assert "--reasoning-column" in bring("a.csv", (CASES / "reference_reasoning.csv").read_bytes()).error
    assert bring("a.jsonl", (CASES / "lm_eval_two_equal_repeats.jsonl").read_bytes()).out.startswith("4 traces")
