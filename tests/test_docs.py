"""Programs that follow the released docs keep working, and today's docs and docstrings tell the truth."""

import doctest
import importlib
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sophia_eval
from sophia_eval.bank.presets import DEMO_MODEL
from sophia_eval.report.leaderboard import read_entries
from sophia_eval.report.standings import standings
from sophia_eval.store.runs import Run

ROOT = Path(__file__).parents[1]
MODULES = [
    each.name
    for each in pkgutil.walk_packages(sophia_eval.__path__, "sophia_eval.")
    if not each.name.endswith(("__main__", "vllm.worker"))
]


def snippets(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


RECIPE, GENERATOR = snippets(ROOT / "tests" / "format1" / "snippets.md")


def test_the_released_recipe_runs_on_a_bank_that_shipped_and_on_a_new_one(pipeline, cli, tmp_path, monkeypatch):
    (tmp_path / "my_recipes.py").write_text(RECIPE)
    monkeypatch.syspath_prepend(tmp_path)
    old = ["run", "--model", DEMO_MODEL, "--dataset", "starter", "--limit", 1, "--prefixes", 1, "--max-tokens", 8]
    for name, arguments in {"old": old, "new": pipeline.evaluate}.items():
        result = cli(*arguments, "--recipe", "my_recipes:PingPong", "--out", tmp_path / name)
        assert result.code == 0, result.error
    fired = 0
    for answer in Run.load(tmp_path / "new").answers:
        states = [step.state for step in answer.generation.steps]
        expected = [at >= 4 and states[at - 2 : at] == states[at - 4 : at - 2] for at in range(len(states))]
        assert [step.fired for step in answer.generation.steps][:-1] == expected[:-1]
        fired += sum(expected)
    assert fired


def run_page(name, folder, after=""):
    """Its shell blocks, as one script."""
    page = (ROOT / "docs" / name).read_text("utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page[page.index(after) :], re.DOTALL))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_the_tutorials_own_task_runs_as_written(tmp_path):
    folder = tmp_path / "examples" / "yes_no"
    shutil.copytree(ROOT / "examples" / "yes_no", folder, ignore=shutil.ignore_patterns("out"))
    assert "Steering check: pass" in run_page("tutorial.md", tmp_path, after="## Build a bank")
    assert any(each.generation.steered_tokens for each in Run.load(folder / "out" / "sweep").answers)
    assert (folder / "out" / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_the_contributors_page_puts_two_rows_beside_ours(tmp_path):
    entry = Path("leaderboards", "SmolLM2-135M-Instruct", "starter")
    shutil.copytree(ROOT / entry, tmp_path / entry)
    for name, page in {"echo": "recipes.md", "guess": "leaderboards.md"}.items():
        (tmp_path / f"{name}.py").write_text(snippets(ROOT / "docs" / page)[0])
    run_page("leaderboards.md", tmp_path)
    assert list(Run.load(tmp_path / "out" / "echo").arms) == ["greedy", "echo"]
    [standing] = standings(list(read_entries(tmp_path / "leaderboards").values()))
    assert {"finish", "echo", "guess†"} < {each.name for each in standing.entrants}


def test_every_link_in_the_manual_leads_to_a_file_and_a_heading():
    def headings(page):
        found = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in found}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists() and (not heading or heading in headings(target)), (page.name, file, heading)


def test_the_released_generator_snippet_runs(capsys):
    names = {}
    exec(GENERATOR, names)
    assert names["made"].text in capsys.readouterr().out
    assert names["made"].tokens > 10


@pytest.mark.parametrize(
    "name",
    [
        "grading:grade",
        "errors:SophiaError",
        "harness.registration:register",
        "engine.generator:SteeredGenerator",
        "engine.generator:Steering",
        "bank.recipes:Recipe",
    ],
)
def test_a_released_name_lives_where_the_docs_said(name):
    assert pkgutil.resolve_name(f"sophia_eval.{name}").__module__.startswith(f"sophia_eval.{name.partition(':')[0]}")


def test_the_examples_in_docstrings_hold():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 10
    assert not sum(result.failed for result in results)


def test_each_equation_is_the_function_that_the_manual_names():
    rows = re.findall(
        r"^\| Eq\. (\d) \|.*\| `([\w.:]+)` \|$", (ROOT / "docs" / "method.md").read_text("utf-8"), re.MULTILINE
    )
    assert [number for number, _ in rows] == list("456789")
    for number, name in rows:
        assert pkgutil.resolve_name(f"sophia_eval.{name}").__doc__.startswith(f"Eq. {number}:")
