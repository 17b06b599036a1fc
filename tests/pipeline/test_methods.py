"""Baselines, recipes and a user's own methods, in any company."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import tiny

from sophia_eval.bank.recipes import RECIPES
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.harness.model import SophiaLM
from sophia_eval.pipeline import run as run_module
from sophia_eval.steering.baselines import BASELINES
from sophia_eval.store.runs import Run

EARLY_EXIT = """
from sophia_eval.method import Action, Method, Signal

class Unsure(Method):
    name, signals, every_token = "unsure", (Signal.PROBABILITY,), True

    class Settings(Method.Settings):
        floor: float = 0.1

    def fires(self, history, open):
        return history.probabilities[-1] < self.settings.floor

    def act(self, history):
        return Action(answer=True)
"""
LOGIT_BIAS = """
from sophia_eval.method import Action, Method

class Favour(Method):
    name, starts_open = "favour", True

    def fires(self, history, open):
        return True

    def act(self, history):
        return Action(bias={"x": 100.0})
"""
OWN = ["early_exit:Unsure", "logit_bias:Favour"]


@pytest.fixture(scope="module", autouse=True)
def own_methods(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    (folder / "early_exit.py").write_text(EARLY_EXIT)
    (folder / "logit_bias.py").write_text(LOGIT_BIAS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield


def texts(folder):
    found = {}
    for each in Run.load(folder).answers:
        found.setdefault(each.condition, []).append(each.generation.text)
    return found


@pytest.fixture(scope="module")
def alone(pipeline, cli, tmp_path_factory):
    """Every baseline, with no bank."""
    out = tmp_path_factory.mktemp("alone")
    command = ["run", "--model", pipeline.model, "--dataset", "starter", "--limit", 2, "--max-tokens", 60]
    command += ["--seed", 1, "--baselines", *(name for name in BASELINES if name != "greedy"), *OWN]
    result = cli(*command, "--conditions", "greedy", "--out", out)
    assert result.code == 0, result.error
    return command, texts(out)


def test_an_early_exit_and_a_logit_bias_need_one_file_each_and_no_bank(alone):
    _, made = alone
    assert all(set(text.lower()) == {"x"} for text in made["favour"])
    for cut, whole in zip(made["unsure"], made["greedy"], strict=True):
        start, cue, _ = cut.partition("\n\nThe final answer is")
        assert cue and whole.startswith(start.rstrip("\ufffd"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_runs_with_every_baseline_and_changes_none(pipeline, alone, cli, tmp_path, recipe):
    command, made = alone
    bank = tiny.every_recipe(tiny.model(), tiny.model(seed=1))
    ids = {name: getattr(Bank.load(pipeline.bank), name) for name in ("target", "embedder")}
    replace(bank, **ids, rules=Bank.load(pipeline.bank).rules).save(tmp_path / "bank")
    flags = ["--bank", tmp_path / "bank", "--embedder", pipeline.embedder, "--recipe", recipe.replace("goto", "goto:1")]
    result = cli(*command, "cut", *flags, "--prefixes", 0, "--out", tmp_path / "run")
    assert result.code == 0, result.error
    together = texts(tmp_path / "run")
    assert {name: together[name] for name in made} == made
    assert len(together) == len(made) + 4


def test_a_setting_is_given_to_one_arm_or_to_all_and_is_swept(pipeline, cli, tmp_path):
    flags = ["--conditions", "sophia", "--recipe", "paper", "--recipe", "advance@min_dwell=4", "--prefixes", 0]
    sweep = ["--baselines", OWN[0], "--set", "floor=0.05", "floor=0.2", "min_dwell=1", "min_dwell=3"]
    assert cli(*pipeline.evaluate, *flags, *sweep, "--limit", 2, "--max-tokens", 60, "--out", tmp_path).code == 0
    made = texts(tmp_path)
    assert list(made) == [
        *("greedy", "paper@min_dwell=1", "paper@min_dwell=3", "advance"),
        *("unsure@floor=0.05", "unsure@floor=0.2"),
    ]
    assert Run.load(tmp_path).arms["advance"].settings["min_dwell"] == 4
    assert made["paper@min_dwell=1"] != made["paper@min_dwell=3"]
    assert "did you mean 'floor'" in cli(*pipeline.evaluate, *sweep, "flor=1", "--out", tmp_path).error
    model = SophiaLM(pipeline.model, condition=OWN[0], floor=0.2)
    assert model.steering.arm(OWN[0]).settings == {"floor": 0.2}


def test_a_recipe_is_added_to_a_bank_and_the_results_of_its_others_hold(pipeline, cli, tmp_path, monkeypatch):
    bank, run = tmp_path / "bank", shutil.copytree(pipeline.run, tmp_path / "run")
    for recipe in ("paper", "advance"):
        assert cli("build", pipeline.traces, *pipeline.build, "--recipe", recipe, "--out", bank).code == 0
    assert list(Bank.load(bank).recipes) == ["paper", "advance"]
    monkeypatch.setattr(SteeredGenerator, "stream", lambda *arguments: pytest.fail("it decoded"))
    assert cli(*pipeline.evaluate, "--bank", bank, "--out", run).code == 0


def test_a_recipe_is_added_to_a_run_in_any_place_and_the_old_hardware_is_kept(pipeline, cli, tmp_path, monkeypatch):
    run = shutil.copytree(pipeline.run, tmp_path / "run")
    monkeypatch.setattr(run_module, "environment", lambda model: {"hardware": "another"})
    assert cli(*pipeline.evaluate, "--recipe", "advance", "--recipe", "paper", "--out", run).code == 0
    assert Run.load(run).environment["hardware"] == f"{Run.load(pipeline.run).environment['hardware']}; another"
    assert texts(run)["paper"] == texts(pipeline.run)["paper"]


def test_concise_and_nothink_change_the_prompt_alone():
    switch = "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
    for template, unthinking in ((switch, "<think></think>"), ("<think>", "<think>\n\n</think>\n\n")):
        model = tiny.model(words=tiny.tokenizer(("<think>", "</think>"), tiny.TEMPLATE + template))
        generator, prompts = SteeredGenerator(model), []
        stream = generator.stream
        generator.stream = lambda requests, seen=prompts, stream=stream: seen.extend(requests) or stream(requests)
        made = [generator.generate("Why?", condition=name, max_tokens=5) for name in ("greedy", "concise", "nothink")]
        assert [model.tokenizer.decode(each.prompt) for each in prompts] == [
            *("Why?<think>", "Why? Be concise.<think>", f"Why?{unthinking}")
        ]
        assert [each.thinking for each in made] == [True, True, False]


def test_nothing_that_only_a_cpu_needs_is_imported_with_the_engine():
    script = (
        "import sys, sophia_eval.harness.model, sophia_eval.pipeline.run, sophia_eval.pipeline.build;"
        "print([name for name in sys.modules if name.startswith(('numba', 'sophia_eval.engine.native.cpu'))])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
