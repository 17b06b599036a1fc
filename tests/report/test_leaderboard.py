import base64
import re
import shutil
from dataclasses import replace
from pathlib import Path

import made_up
import pytest

from sophia_eval.bank.shelf import Shelf
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.reasoning.thinking import STYLES
from sophia_eval.report import leaderboard
from sophia_eval.report.entries import remake
from sophia_eval.report.standings import standings
from sophia_eval.store.identity import ModelId
from sophia_eval.store.records import Scores

BOARD = Path(__file__).parents[2] / "leaderboards"


def stale(folder):
    """The files that disagree with the records."""

    def content(data):
        """A figure's bytes depend on matplotlib's version, so it is known by the records that it names."""
        data = re.sub(rb"base64,([\w+/=]+)", lambda found: base64.b64decode(found[1]), data)
        return re.sub(rb"(?s)<\?xml.*?(records-\w+).*</svg>", rb"\1", data)

    made = leaderboard.generated(leaderboard.read_entries(folder))
    return {name for name, data in made.items() if content((folder / name).read_bytes()) != content(data)}


def test_the_committed_tables_and_figure_agree_with_the_records():
    assert not stale(BOARD), "run `sophia-eval leaderboard leaderboards`"


def test_every_committed_entry_names_a_bank_that_ships():
    for name, scores in leaderboard.read_entries(BOARD).items():
        bank = Shelf(None, scores.settings.model.name)[scores.settings.dataset]
        assert scores.settings.bank in (bank.hash, bank.settings.get("rekeyed_from")), name
        assert scores.settings.model.revision, name


def test_no_committed_entry_has_a_question_that_its_bank_has_seen(data_dir):
    for name, scores in leaderboard.read_entries(BOARD).items():
        bank = Shelf(None, scores.settings.model.name)[scores.settings.dataset]
        problems = find_benchmark(bank.dataset).problems("test", data_dir)
        assert not any(bank.has_seen(problems[answer.index].question) for answer in scores.answers), name


@pytest.fixture
def board(cli, tmp_path):
    """Two entries of one model and dataset, on different questions."""
    for name, run in {"a": made_up.run(), "b": made_up.run(24, recipe="finish", questions="more")}.items():
        run.save(tmp_path / name)
        assert cli("record", tmp_path / name, "--out", tmp_path / "board" / "model" / name).code == 0
    assert cli("leaderboard", tmp_path / "board").code == 0
    return tmp_path / "board"


def with_methods(methods, **changes):
    """Each has so many of 100 answers right, in so many tokens each."""
    run = made_up.scores(100, **changes)
    answers = [
        replace(each, condition=name, correct=each.index < right, tokens=tokens + each.index % 3)
        for name, (right, tokens) in methods.items()
        for each in run.answers[:100]
    ]
    return replace(run, answers=tuple(answers), replays=())


METHODS = {"greedy": (80, 90), "sophia": (79, 50), "deer": (79, 60), "budget:10": (40, 20), "penalty": (60, 90)}


def test_methods_are_ranked_and_a_trade_beats_nobody():
    [standing] = standings([with_methods(METHODS)])
    assert {each.name: [rival.name for rival in standing.beaten_by(each)] for each in standing.ranked()} == {
        "paper": [],
        "deer": ["paper"],
        "greedy": [],
        "penalty": ["paper", "deer", "greedy"],
        "budget:10": [],
    }
    assert [each.name for each in standing.ranked()] == ["paper", "deer", "greedy", "penalty", "budget:10"]


def test_paired_entries_share_a_table_and_the_thinking_model_leads():
    runs = [
        with_methods(METHODS),
        with_methods({"greedy": (80, 90), "sophia": (80, 30)}, recipe="finish"),
        with_methods(METHODS, max_tokens=200),
        with_methods(METHODS, model=ModelId("thinker", "t"), delimiters=STYLES[0]),
    ]
    found = standings(runs)
    assert [(each.subject[0], len(each.methods)) for each in found] == [
        ("thinker", 5),
        ("maker/model", 5),
        ("maker/model", 6),
    ]
    page = leaderboard.generated(dict(zip("abcd", runs, strict=True)))["README.md"].decode()
    assert "With thinker on gsm8k (100 questions, 100 tokens, float32), the best method is paper: it takes 44%" in page
    assert found[2].winner().name == "finish"


def test_the_web_page_sorts_and_filters(open_page):
    entries = {"a": with_methods(METHODS), "b": with_methods(METHODS, dataset="math")}
    page = open_page(leaderboard.generated(entries)["index.html"].decode())
    first = page.locator(".ranking").first
    names = first.locator("tbody tr:visible td:first-child")
    first.get_by_role("button", name="Tokens saved %").click()
    assert names.all_inner_texts() == ["greedy", "penalty", "deer", "paper", "budget:10"]
    first.get_by_role("button", name="Tokens saved %").click()
    assert names.all_inner_texts()[:3] == ["budget:10", "paper", "deer"]
    page.check("#unbeaten")
    assert names.all_inner_texts() == ["budget:10", "paper", "greedy"]
    page.fill("#words", "MATH paper")
    assert (page.inner_text("#count"), first.is_visible()) == ("1 shown", False)


def test_a_changed_record_or_table_is_noticed(board):
    assert not stale(board)
    page = board / "README.md"
    page.write_text(page.read_text("utf-8").replace("25.0 (5/20)", "26.0 (5/20)"), "utf-8")
    assert stale(board) == {"README.md"}
    made_up.scores(22).save(board / "model" / "a", overwrite=True)
    assert stale(board) == {"README.md", "model/a/README.md", "accuracy.svg", "index.html"}


def test_a_record_gives_the_runs_tables_and_holds_no_text(cli, board):
    run, record = board.parent / "a", board / "model" / "a"
    for form in ("markdown", "json"):
        assert cli("report", record, "--format", form).out == cli("report", run, "--format", form).out != ""
    assert "Accuracy against tokens" in cli("report", record, "--format", "html").out
    assert "So, two" in (run / "results.json").read_text()
    assert not any(b"So, two" in path.read_bytes() for path in record.iterdir())


def test_a_record_survives_a_spreadsheets_line_ends_but_no_edit(cli, board):
    record = board / "model" / "a"
    rows = (record / "answers.csv").read_bytes()
    (record / "answers.csv").write_bytes(b"\xef\xbb\xbf" + rows.replace(b"\n", b"\r\n"))
    assert Scores.load(record) == made_up.scores()
    (record / "answers.csv").write_bytes(rows.replace(b",100,", b",10,", 1))
    assert "do not match its hash" in cli("report", record).error


def test_nothing_is_replaced_unasked(cli, board):
    runs, entry = board.parent, board / "model" / "a"
    assert cli("record", runs / "a", "--out", entry).code == 0
    assert "holds another record" in cli("record", runs / "b", "--out", entry).error
    assert "holds a run" in cli("record", runs / "b", "--out", runs / "a", "--overwrite").error
    assert Scores.load(entry) == made_up.scores()
    (board / "README.md").write_text("Mine")
    assert "would be lost" in cli("leaderboard", board).error
    assert (board / "README.md").read_text() == "Mine"
    shutil.rmtree(board / "model")
    assert "has no record" in cli("leaderboard", board).error


def test_names_stay_text():
    made = leaderboard.generated({"<i>": made_up.scores(model=ModelId("a\n```\n<b>", "f"))})
    pages = {name: data.decode() for name, data in made.items()}
    assert "<b>" not in pages["index.html"]
    assert "<b>" not in pages["README.md"].replace(r"\<b\>", "")
    assert [line for line in pages["<i>/README.md"].splitlines() if line.startswith("```")] == ["```sh", "```"]


def test_an_entrys_command_remakes_it(cli, pipeline, tmp_path):
    local = ["--model", pipeline.model, "--embedder", pipeline.embedder, "--bank", pipeline.bank]
    odd = ["--limit", 3, "--prefixes", 2, "--max-tokens", 50, "--seed", 7, "--layers", 3, "--baselines", "cut"]
    assert cli(*pipeline.evaluate, *odd, "--out", tmp_path / "first").code == 0
    first = Scores.load(tmp_path / "first")
    assert first.settings.conditions == ("greedy", "random", "negative", "sophia", "cut")
    assert cli(*remake(first), *local, "--out", tmp_path / "second").code == 0
    assert Scores.load(tmp_path / "second") == first
