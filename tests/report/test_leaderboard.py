import shutil
from pathlib import Path

import made_up
import pytest

from sophia_eval.bank.shelf import Shelf
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.report import leaderboard
from sophia_eval.store.identity import ModelId
from sophia_eval.store.records import Scores

BOARD = Path(__file__).parents[2] / "leaderboards"


def stale(folder):
    """The files that disagree with the records."""
    entries = leaderboard.read_entries(folder)
    wrong = {name for name, text in leaderboard.pages(entries).items() if (folder / name).read_text("utf-8") != text}
    current = leaderboard.figure_id(entries) in (folder / leaderboard.FIGURE).read_text("utf-8")
    return wrong if current else wrong | {leaderboard.FIGURE}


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


def test_a_changed_record_or_table_is_noticed(board):
    assert not stale(board)
    page = board / "README.md"
    page.write_text(page.read_text("utf-8").replace("25.0 (5/20)", "26.0 (5/20)"), "utf-8")
    assert stale(board) == {"README.md"}
    made_up.scores(22).save(board / "model" / "a", overwrite=True)
    assert stale(board) == {"README.md", "model/a/README.md", "changes.svg"}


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
    pages = leaderboard.pages({"<i>": made_up.scores(model=ModelId("a\n```\n<b>", "f"))})
    assert "<b>" not in pages["README.md"].replace(r"\<b\>", "")
    assert [line for line in pages["<i>/README.md"].splitlines() if line.startswith("```")] == ["```sh", "```"]


def test_an_entrys_command_remakes_it(cli, pipeline, tmp_path):
    local = ["--model", pipeline.model, "--embedder", pipeline.embedder, "--bank", pipeline.bank]
    odd = ["--limit", 3, "--prefixes", 2, "--max-tokens", 50, "--seed", 7, "--layers", 3, "--baselines", "cut"]
    assert cli(*pipeline.evaluate, *odd, "--out", tmp_path / "first").code == 0
    first = Scores.load(tmp_path / "first")
    assert first.settings.conditions == ("greedy", "random", "negative", "sophia", "cut")
    assert cli(*leaderboard.remake(first), *local, "--out", tmp_path / "second").code == 0
    assert Scores.load(tmp_path / "second") == first
