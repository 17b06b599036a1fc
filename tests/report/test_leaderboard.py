import base64
import re
import shutil
from dataclasses import replace
from pathlib import Path

import made_up
import pytest
from playwright.sync_api import expect

from sophia_eval.bank.recipes import find_recipe
from sophia_eval.bank.shelf import Shelf
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.reasoning.thinking import STYLES
from sophia_eval.report import leaderboard
from sophia_eval.report.entries import remake
from sophia_eval.report.standings import standings
from sophia_eval.store.arms import GREEDY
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
        for arm in (arm for arm in scores.arms.values() if arm.control):
            bank = Shelf(None, scores.setup.model.name)[scores.setup.dataset]
            part = bank.part_hash(find_recipe(arm.method).fitted_by().name)
            assert arm.fitted in (part, bank.hash, bank.settings.get("rekeyed_from")), name
        assert scores.setup.model.revision or all(arm.outside for arm in scores.arms.values()), name


def test_no_committed_entry_has_a_question_that_its_bank_has_seen(data_dir):
    for name, scores in leaderboard.read_entries(BOARD).items():
        if not any(arm.control for arm in scores.arms.values()):
            continue
        bank = Shelf(None, scores.setup.model.name)[scores.setup.dataset]
        problems = find_benchmark(bank.dataset).problems("test", data_dir)
        assert not any(bank.has_seen(problems[answer.index].question) for answer in scores.answers), name


@pytest.fixture
def board(cli, tmp_path):
    """Two entries of one model and dataset, on different questions."""
    for name, run in {"a": made_up.run(), "b": made_up.run(24, arm={"method": "finish"}, questions="more")}.items():
        run.save(tmp_path / name)
        assert cli("record", tmp_path / name, "--out", tmp_path / "board" / "model" / name).code == 0
    assert cli("leaderboard", tmp_path / "board").code == 0
    return tmp_path / "board"


ARMS = {
    "greedy": GREEDY,
    "paper": made_up.recipe("sophia"),
    "finish": made_up.recipe("sophia", "finish"),
    "budget:10": made_up.baseline("budget", cap=10),
}
METHODS = {"greedy": (80, 90), "paper": (79, 50), "deer": (79, 60), "budget:10": (40, 20), "penalty": (60, 90)}


def with_methods(methods, arms=ARMS, **changes):
    """Each has so many of 100 answers right, in so many tokens each."""
    made = [
        (arms.get(name, made_up.baseline(name)), [(at < right, tokens + at % 3) for at in range(100)])
        for name, (right, tokens) in methods.items()
    ]
    return made_up.of_answers(made, **changes)


def front_page(*runs):
    return " ".join(leaderboard.generated(dict(zip("abcd", runs, strict=False)))["README.md"].decode().split())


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
        with_methods({"greedy": (80, 90), "finish": (80, 30)}),
        with_methods(METHODS, max_tokens=200),
        with_methods(METHODS, model=ModelId("thinker", "t"), delimiters=STYLES[0]),
    ]
    found = standings(runs)
    assert [(each.model, len(each.entrants)) for each in found] == [
        ("maker/model", 6),
        ("maker/model", 5),
        ("thinker", 5),
    ]
    assert [each.name for each in found[0].winners()] == ["finish"]
    opening = "## thinker On gsm8k (100 questions, a budget of 100 tokens), paper takes 44%"
    assert front_page(*runs).index(opening) < front_page(*runs).index("## maker/model")


def test_an_arm_is_measured_against_its_own_greedy():
    runs = [with_methods({"greedy": (40, 90), "deer": (40, 90)}), with_methods({"greedy": (80, 90), "paper": (80, 90)})]
    assert [each.entrants[1].of("acc", each.greedy).value for each in standings(runs)] == [0, 0]


def test_two_versions_of_a_recipe_and_two_checkpoints_of_one_name_are_told_apart():
    edited = ARMS | {"paper": replace(ARMS["paper"], version="1.abc")}
    [standing] = standings([with_methods(METHODS), with_methods(METHODS | {"paper": (80, 40)}, edited)])
    assert {"paper@version=1", "paper@version=1.abc"} < set(standing.run.arms)
    twins = [with_methods(METHODS, model=ModelId("local:model", weights)) for weights in ("aaa", "bbb")]
    assert [each.model for each in standings(twins)] == ["local:model, weights aaa", "local:model, weights bbb"]


def test_level_methods_are_named_together_and_none_wins_that_loses_to_a_constant_answer():
    level = with_methods(METHODS | {"deer": (79, 50)})
    assert "It is level with deer." in front_page(level)
    assert "none: a constant answer scores 85%" in front_page(with_methods(METHODS, commonest_gold=0.85))


@pytest.fixture
def site(open_page):
    entries = {
        "a": with_methods(METHODS),
        "b": with_methods(METHODS, dataset="math"),
        "c": made_up.scores(dataset="aqua"),
    }
    return open_page(leaderboard.generated(entries))


def test_a_sort_can_be_undone_and_survives_a_reload(site):
    table = site.locator(".rankings .table", has_text="gsm8k")
    names, button = table.locator("tbody tr:visible th"), table.get_by_role("button", name="Tokens saved %")
    own = ["paper", "deer", "greedy", "penalty", "budget:10"]
    for order in (["greedy", "penalty", "deer", "paper", "budget:10"], ["budget:10", *own[:4]], own):
        button.click()
        expect(names).to_have_text(order)
        site.reload()
        expect(names).to_have_text(order)


def test_the_filter_covers_every_table_and_is_applied_again_after_back(site):
    site.fill("#words", "MATH deer")
    visible = site.locator("tbody tr:visible th:first-child")
    assert set(visible.all_inner_texts()) == {"deer"}
    site.locator(".rankings").get_by_role("link", name="deer").filter(visible=True).click()
    expect(site.locator("h1")).to_have_text("b")
    assert "sophia-eval run --model maker/model" in site.inner_text("pre")
    site.go_back()
    expect(site.locator("#words")).to_have_value("MATH deer")
    assert set(visible.all_inner_texts()) == {"deer"}
    site.fill("#words", "math")
    site.check("#unbeaten")
    expect(site.locator(".rankings tbody tr:visible th")).to_have_text(["paper", "greedy", "budget:10"])


def test_each_method_has_a_sentence_and_its_paper(site):
    assert "arXiv:2501.19393" in site.locator(".prose tr", has_text="budget:CAP").inner_text()
    assert "random direction" in site.locator(".prose tr", has_text="RECIPE/random").inner_text()


def test_on_a_phone_nothing_overflows_and_each_heading_stands_over_its_column(site):
    site.set_viewport_size({"width": 390, "height": 800})
    assert site.evaluate("document.documentElement.scrollWidth") <= 390
    winner = site.locator(".winners tbody td").first.bounding_box()
    assert winner["x"] + winner["width"] <= 390
    table = site.locator(".rankings .table").first
    table.locator(".scroll").evaluate("each => each.scrollLeft = 200")
    heads, cells = (
        [each.bounding_box()["x"] for each in table.locator(f"{part} tr:first-child > *").all()]
        for part in ("thead", "tbody")
    )
    assert heads == cells


def test_a_changed_record_or_table_is_noticed(board):
    assert not stale(board)
    page = board / "README.md"
    page.write_text(page.read_text("utf-8").replace("25.0 (5/20)", "26.0 (5/20)"), "utf-8")
    assert stale(board) == {"README.md"}
    made_up.scores(22).save(board / "model" / "a", overwrite=True)
    assert stale(board) == {"README.md", "model/a/README.md", "model/a/index.html", "accuracy.svg", "index.html"}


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
    (board / "README.md").rename(board / "accuracy.svg")
    assert "accuracy.svg was not generated" in cli("leaderboard", board).error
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
    assert list(first.arms)[:5] == ["greedy", "paper/random", "paper/negative", "paper", "paper/cut"]
    assert cli(*remake(first), *local, "--out", tmp_path / "second").code == 0
    assert Scores.load(tmp_path / "second") == first


def test_the_thinking_model_has_a_bank_for_each_dataset_and_transfers_that_of_gsm8k():
    shelf = Shelf(None, "SmolLM3-3B")
    assert list(shelf.banks) == ["gsm8k", "aqua", "logiqa", "math"]
    assert shelf.find(find_benchmark("starter"), transfer=True).dataset == "gsm8k"
