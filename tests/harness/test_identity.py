"""One change at a time to a task, a model or a method. No stored response is ever served for another question."""

import json
import random
import shutil
import sys
from dataclasses import dataclass, field, replace

import pytest
import tiny
from own_task import first, launch, write_task

from sophia_eval.store import launches
from sophia_eval.store.joining import unpaired
from sophia_eval.store.records import Scores
from sophia_eval.store.runs import Run

METHOD = """
from sophia_eval.method import Action, Method

class Stop(Method):
    name, every_token = "stop", True

    class Settings(Method.Settings):
        slack: int = 0

    def fires(self, history, open):
        return history.tokens >= 20 + self.settings.slack

    def act(self, history):
        return Action(stop=True)
"""
METRIC = """
def clean(text):
    return text

def marks(doc, results):
    return {"exact_match": float(clean(results[0]) == doc["vowel"] and doc["at"] > 0)}
"""
DECODING = {"until": ["? But"], "max_gen_toks": 40}


@dataclass(frozen=True)
class Study:
    task: dict = field(default_factory=dict)
    seed: int = 0  # of the weights
    config: dict = field(default_factory=dict)
    generation: dict = field(default_factory=dict)
    template: str = tiny.TEMPLATE
    method: str = METHOD
    metric: str = METRIC
    arm: str = "stopper:Stop"
    options: dict = field(default_factory=dict)

    def write(self, folder):
        """Always to the same paths, as an edit would."""
        model = tiny.model(seed=self.seed, words=tiny.tokenizer(template=self.template), **self.config)
        model.network.generation_config.update(**self.generation)
        (folder / "stopper.py").write_text(self.method)
        (folder / "metric.py").write_text(self.metric)
        sys.modules.pop("stopper", None)
        usual = {"generation_kwargs": DECODING, "process_results": "!function metric.marks"}
        return tiny.save(model, folder / "model"), write_task(folder, 6, **usual | self.task)


def edit_rows(when, **cells):
    return {"edit": lambda row: row | cells if when(row["at"]) else row}


def changes():
    """Each with the word that names it, or with None if it can affect no result."""
    rng = random.Random(0)
    word, number = f"w{rng.random()}", rng.randint(2, 9)

    def decoding(**more):
        return Study({"generation_kwargs": DECODING | more})

    return {
        "few-shot data": (Study(edit_rows(lambda at: at < 100, question=word)), "prompt"),
        "a question": (Study(edit_rows(lambda at: at == 101, question=word)), "questions"),
        "a gold answer": (Study(edit_rows(lambda at: at >= 100, vowel="a")), "questions"),
        "a column that only the metric reads": (Study(edit_rows(lambda at: at >= 100, at=0)), "marking"),
        "the metric's helper": (Study(metric=METRIC.replace("return text", "return 'a'")), "marking"),
        "the filter": (Study({"filter_list": first("(a)")}), "marking"),
        "the description": (Study({"description": word}), "prompt"),
        "the examples' count": (Study({"num_fewshot": 2}), "prompt"),
        "a stop string": (decoding(until=["So"]), "stop"),
        "the budget": (decoding(max_gen_toks=10 + number), "max_tokens"),
        "sampling": (decoding(do_sample=True, temperature=number / 10), "sampling"),
        "a penalty": (decoding(repetition_penalty=1 + number / 10), "sampling"),
        "the weights": (Study(seed=number), "weights"),
        "the end tokens": (Study(generation={"eos_token_id": list(range(number * 9))}), "end_tokens"),
        "a context that is reached": (Study(config={"max_position_embeddings": 70}), "context"),
        "the chat template": (Study(template=f"{word}{tiny.TEMPLATE}"), "prompt"),
        "the dtype": (Study(options={"dtype": "bfloat16"}), "dtype"),
        "a method's code": (Study(method=METHOD.replace("20", str(number))), "code"),
        "a method's setting": (Study(arm=f"stopper:Stop@slack={number}"), "slack"),
        "a method's comment": (Study(method=f"# {word}\n{METHOD}"), None),
        "a default that is spelled out": (Study(arm="stopper:Stop@slack=0"), None),
        "the metric's comment": (Study(metric=f"# {word}\n{METRIC}"), None),
        "a context that is never reached": (Study(config={"max_position_embeddings": 1000 + number}), None),
        "the batch size": (Study(options={"batch_size": number}), None),
        "the task's version": (Study({"metadata": {"version": number}}), None),
    }


@pytest.fixture(scope="module")
def bench(cli, tmp_path_factory):
    """The unchanged study, through both roads."""
    folder = tmp_path_factory.mktemp("study")

    def run(study, out, *more):
        model, task = study.write(folder)
        flags = [word for name, value in study.options.items() for word in (f"--{name.replace('_', '-')}", value)]
        arms = ["--conditions", "greedy", "--baselines", study.arm]
        return cli("run", "--model", model, "--task", task, *arms, *flags, "--out", out, *more)

    def evaluate(study, out, cache):
        model, task = study.write(folder)
        arguments = {"pretrained": model, "condition": study.arm} | study.options
        launch(arguments, [task], out, None, apply_chat_template=True, use_cache=str(cache / "db"))
        return launches.load_one(out)

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        assert run(Study(), folder / "run").code == 0
        evaluate(Study(), folder / "launch", folder / "cache")
        yield folder, run, evaluate


@pytest.mark.parametrize(("study", "named"), changes().values(), ids=changes())
def test_a_change_is_never_missed_and_never_invented(bench, tmp_path, study, named):
    folder, run, evaluate = bench
    assert run(study, tmp_path / "fresh").code == 0
    before, fresh = Run.load(folder / "run"), Run.load(tmp_path / "fresh")

    reused = shutil.copytree(folder / "run", tmp_path / "reused")
    if (result := run(study, reused)).code:
        assert named and named in result.error
        assert Run.load(reused) == before
        assert run(study, reused, "--overwrite").code == 0
    assert Run.load(reused) == fresh

    warm = evaluate(study, tmp_path / "launch", shutil.copytree(folder / "cache", tmp_path / "cache"))
    assert warm.answers == tuple(each for each in Scores.of(fresh).answers if each.condition != "greedy")

    differences = before.differences(fresh)
    assert named in differences if named else (differences, before.answers) == ("", fresh.answers)
    assert bool(unpaired(Scores.of(before), Scores.of(fresh))) == (named not in (None, "code", "slack"))


TASKS = {
    "plain": {},
    "zero-shot": {"num_fewshot": 0, "description": None},
    "three examples": {"num_fewshot": 3, "fewshot_delimiter": "\n--\n", "target_delimiter": " => "},
    "its own examples": {"fewshot_config": {"sampler": "first_n", "samples": [{"question": "1?", "vowel": "e"}]}},
    "a begun answer": {"gen_prefix": "The vowel is"},
    "a description by document": {"description": "Case {{at}}."},
    "one text for all documents": {"doc_to_text": "Which vowel?", "description": "{{question}}"},
    "sampling": {"generation_kwargs": DECODING | {"do_sample": True, "temperature": 0.7, "top_p": 0.9}},
    "a penalty": {"generation_kwargs": DECODING | {"repetition_penalty": 1.4}},
    "no stop string, and another name for the budget": {"generation_kwargs": {"until": [], "max_new_tokens": 33}},
    "two filters": {"filter_list": [*first("([ea])"), {"name": "raw", "filter": [{"function": "take_first"}]}]},
    "a validation split": {"test_split": None, "validation_split": "test"},
    "copied rows, sampled": {
        **edit_rows(lambda at: at >= 100, question="Same?"),
        **{"num_fewshot": 0, "generation_kwargs": DECODING | {"do_sample": True, "temperature": 1.0}},
    },
    "a template that can think": {"template": tiny.TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"},
}


@pytest.mark.parametrize("config", TASKS.values(), ids=TASKS)
def test_a_task_is_the_same_through_run_and_through_lm_eval(pipeline, cli, tmp_path, config):
    config = {"generation_kwargs": DECODING} | config
    words = tiny.tokenizer(template=config.pop("template", tiny.TEMPLATE))
    model, task = tiny.save(tiny.model(words=words), tmp_path / "model"), write_task(tmp_path, 6, **config)
    flags = ["--bank", pipeline.bank, "--transfer", "--recipe", "advance", "--alpha", 0.3]
    assert cli("run", "--model", model, "--task", task, *flags, "--out", tmp_path / "run").code == 0
    arguments = {"pretrained": model, "bank": str(pipeline.bank), "transfer": True, "recipe": "advance", "alpha": 0.3}
    results = launch(
        arguments | {"condition": "all"}, [task], tmp_path / "out", None, apply_chat_template=True, log_samples=True
    )
    made = [each.generation for each in Run.load(tmp_path / "run").answers]
    assert [each["resps"][0][0].generation for each in results["samples"]["vowels"]][: len(made)] == made
    assert len({each.text for each in made[:6]}) > 1

    def report(*folders):
        return json.loads(cli("report", *folders, "--format", "json").out)["measures"]

    assert report(tmp_path / "run") == report(tmp_path / "out") == report(tmp_path / "run", tmp_path / "out")
    assert replace(Scores.load(tmp_path / "run"), environment={}) == launches.load_one(tmp_path / "out")
