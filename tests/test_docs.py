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


def test_the_walk_through_runs_as_written(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "yes_no", tmp_path / "yes_no", ignore=shutil.ignore_patterns("out"))
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "study.md").read_text("utf-8"), re.DOTALL))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert "Steering check: pass" in done.stdout
    assert any(each.generation.steered_tokens for each in Run.load(folder / "out" / "sweep").answers)
    assert (folder / "out" / "sweep.png").read_bytes().startswith(b"\x89PNG")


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
