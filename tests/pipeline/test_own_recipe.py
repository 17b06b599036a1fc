"""A whole new method from one file outside the package: the one that the manual shows."""

import re
import sys
from pathlib import Path

import pytest

from sophia_eval.bank.store import Bank
from sophia_eval.store.runs import Run

MANUAL = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text(encoding="utf-8")
[SOURCE] = [code for code in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if "class Late(" in code]


@pytest.fixture
def write_recipe(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(**modules):
        for name, source in modules.items():
            (tmp_path / f"{name}.py").write_text(source)
            sys.modules.pop(name, None)

    return write


def test_it_is_fitted_calibrated_stored_and_run_with_controls_and_a_hit_rate(pipeline, cli, tmp_path, write_recipe):
    write_recipe(late=SOURCE)
    traces, bank = tmp_path / "traces", tmp_path / "bank"
    assert cli(*pipeline.collect, "--limit", 150, "--max-tokens", 70, "--out", traces).code == 0
    built = cli("build", traces, "--model", pipeline.model, "--recipe", "late:Late", "--out", bank)
    assert "late: alpha" in built.out, built
    assert "whole development responses" in built.out
    stored = Bank.load(bank)
    fitted = stored.recipes["late"]
    assert (list(stored.recipes), stored.embedder, list(fitted.vectors), list(fitted.arrays)) == (
        ["late"],
        None,
        ["late"],
        ["late.probe"],
    )
    assert fitted.summary["calibration"]["ladder"][str(fitted.alpha)]["harms"] == []

    arguments = ["run", "--model", pipeline.model, "--bank", bank, "--dataset", "starter", "--limit", 4]
    assert cli(*arguments, "--recipe", "late:Late", "--out", tmp_path / "run").code == 0
    run = Run.load(tmp_path / "run")
    assert {each.condition for each in run.answers if each.generation.steered_tokens} == {
        "late/random",
        "late/negative",
        "late",
    }
    assert len(run.replays) >= 4
    assert "name it to `build --recipe`" in cli(*arguments, "--out", tmp_path / "paper").error
    write_recipe(late=SOURCE.replace("np.median", "np.mean"))
    assert "has changed since it fitted" in cli(*arguments, "--recipe", "late:Late", "--out", tmp_path / "edited").error


def test_an_alpha_given_to_build_replaces_the_recipes_own(pipeline, cli, tmp_path, write_recipe):
    write_recipe(fixed=SOURCE.replace('alpha=chosen["alpha"], summary={"calibration": chosen}', "alpha=0.02"))
    flags = ["--model", pipeline.model, "--recipe", "fixed:Late@alpha=0.03", "--out", tmp_path / "bank"]
    assert "late: alpha 0.03." in cli("build", pipeline.traces, *flags).out
    assert Bank.load(tmp_path / "bank").recipes["late"].alpha == 0.03


GATE = """
from sophia_eval.bank.recipes import Recipe

class Mine(Recipe):
    def fires(self, history, open):
        import strictness

        return len(history.states) >= strictness.STEPS{}
"""


@pytest.mark.parametrize("edit", [{"mine": GATE.format(" + 1")}, {"strictness": "STEPS = 3", "mine": GATE.format("")}])
def test_an_edited_recipe_never_gets_its_old_results(pipeline, cli, tmp_path, write_recipe, edit):
    def run(*more):
        result = cli(
            *pipeline.evaluate, "--recipe", "mine:Mine", "--limit", 2, "--prefixes", 0, "--out", tmp_path / "run", *more
        )
        return result.error if result.code else Run.load(tmp_path / "run").answers

    write_recipe(strictness="STEPS = 2", mine=GATE.format(""))
    first = run()
    write_recipe(**edit)
    assert "has changed" in run()
    assert run("--overwrite") != first
