"""Thinking delimiters, stop strings and the baselines, on models that recite a script."""

import re
from dataclasses import replace
from itertools import pairwise

import pytest
import tiny
from lm_eval.api.instance import Instance

from sophia_eval.bank.recipes import Finish
from sophia_eval.engine.generator import SteeredGenerator, Steering
from sophia_eval.engine.load import LoadOptions, load
from sophia_eval.errors import SophiaError
from sophia_eval.harness.model import SophiaLM
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.reasoning.thinking import Delimiters
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.request import Request
from sophia_eval.store.traces import TraceSet

QWEN = ["<think>"], ["</think>"]
# The tokens that open and close thinking, whether they are special, and what the template adds after `<model>`.
STYLES = {
    "qwen3": (*QWEN, False, ""),
    "deepseek, opened by the template": (*QWEN, False, "<think>"),
    "smollm3, with a date and a system prompt": (*QWEN, False, ""),
    "gemma 4": (["<|channel>"], ["<channel|>"], True, ""),
    "gpt-oss": (
        ["<|channel|>", "analysis<|message|>"],
        ["<|end|>", "<|start|>", "assistant<|channel|>final", "<|message|>"],
        True,
        "",
    ),
    "magistral": (["[THINK]"], ["[/THINK]"], True, ""),
    "seed": (["<seed:think>"], ["</seed:think>"], True, ""),
    "kimi, in plain tokens that nothing announces": (["◁", "think", "▷"], ["◁/", "think▷"], False, ""),
    "a style that only its template shows": (["<ponder>"], ["<speak>"], True, ""),
}
BEFORE = {
    "smollm3, with a date and a system prompt": "{{ strftime_now('%d %B %Y') }}: use <think> and </think>.",
}
PONDERING = (
    "{% for m in messages %}{% if m.role == 'user' %}<user>{{ m.content }}<model>"
    "{% else %}<ponder>{{ m.reasoning_content }}<speak>{{ m.content }}{% endif %}{% endfor %}"
)
THOUGHT, ANSWER = ["5", "\n\n", "Wait", ",", " STOP", "x"], ["\n \n", "7", ". So ", "y STOP", "z", "<end>"]


class Always(Finish):
    def fires(self, history, open):
        return True


def make_thinker(opener, closer, special, template):
    script = ["<model>", *opener, *THOUGHT, *closer, *ANSWER]
    tags = [word for word in (*opener, *closer) if special]
    tags += [tag for word in tags for tag in re.findall(r"<\|\w+\|>", word) if tag not in tags]
    plain = [word for word in script[1:-1] if len(word.encode()) > 1 and word not in tags]
    return tiny.scripted(tiny.tokenizer(tags, template, plain), dict(pairwise(script)))


@pytest.fixture(scope="module", params=STYLES)
def thinker(request):
    opener, closer, special, opened = STYLES[request.param]
    template = PONDERING if "<ponder>" in opener else BEFORE.get(request.param, "") + tiny.TEMPLATE + opened
    model = make_thinker(opener, closer, special, template)
    model.opening, model.closer = "" if opened else "".join(opener), "".join(closer)
    model.closing_tokens = len(closer)
    return model


def recite(model, max_tokens=50, **options):
    return tiny.results(SteeredGenerator(model), [Request(model.tokenizer.chat("?"), max_tokens, **options)])[
        0
    ].generation


def test_only_thinking_is_cut_into_steps_and_steered(thinker):
    made = recite(
        thinker, arms=(Arm(f"{__name__}:Always", settings={"alpha": 0.01}),), bank=tiny.bank(thinker, thinker)
    )
    assert made.text == f"{thinker.opening}5\n\nWait, STOPx{thinker.closer}\n \n7. So y STOPz"
    assert [(made.text[step.start : step.end], step.steered) for step in made.steps] == [
        ("5\n\n", False),
        ("Wait, STOPx", True),
    ]
    # From the pass that reads the comma to the one that finishes the delimiter.
    assert made.steered_tokens == 2 + thinker.closing_tokens
    assert made.answer == "7. So y STOPz"


def test_stop_strings_wait_for_the_answer(thinker):
    made = recite(thinker, stop=("\n", " STOP", "<", "◁"))
    assert (made.answer, made.ending) == ("7. So y", "stop")


def test_cut_off_thinking_is_wrong(thinker):
    made = recite(thinker, max_tokens=5)
    assert (made.answer, made.truncated, made.tokens) == (None, True, 5)
    assert "5" in made.text
    assert not find_benchmark("gsm8k").grade(replace(made, ending="end"), "5")


def test_nowait_bans_markers_while_reasoning(thinker):
    generator = SteeredGenerator(thinker)
    greedy, nowait = (
        generator.generate(["?"], "starter", None, condition, max_tokens=9)[0] for condition in ("greedy", "nowait")
    )
    assert "Wait" in greedy.text
    assert "Wait" not in nowait.text


def ask(model, context, **arguments):
    [response] = model.generate_until([Instance("generate_until", {}, (context, arguments), 0)])
    return response


def test_a_gen_prefix_opens_thinking_and_a_question_does_not(tmp_path):
    model = SophiaLM(tiny.save(make_thinker(*QWEN, False, tiny.TEMPLATE), tmp_path), condition="greedy")
    for context in ("<user>?<model><think>", "<user>?<model><think>Okay, 5", "Q: ?\nA: <think>"):
        assert ask(model, context, until=[" STOP"]) == "7. So y"
        assert ask(model, context, max_gen_toks=3) == ""
    assert ask(model, "<user>What is <think>?<model>5", until=[" STOP"]) == "\n\nWait,"


def test_a_template_that_opens_thinking_and_never_spells_its_end_gets_a_thinkers_budget():
    model = tiny.scripted(tiny.tokenizer(template=tiny.TEMPLATE + "<think>"), dict(pairwise(">abca")))
    stock = SophiaLM(model.network, tokenizer=model.tokenizer.backend, condition="greedy", max_length=400)
    assert ask(stock, "<user>?<model><think>").generation.tokens > 256


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """Its template names a tag for thinking, and nothing shows where that ends."""
    template = "{% if enable_thinking %}<reason_mode>{% endif %}" + tiny.TEMPLATE
    model = make_thinker(["<ponder>"], ["<speak>"], True, template)
    return tiny.save(model, tmp_path_factory.mktemp("stranger")), model.tokenizer.backend.vocab["<speak>"]


def test_thinking_that_cannot_be_delimited_is_refused_with_the_argument_to_pass(stranger):
    for attempt in (lambda: load(stranger[0]), lambda: SophiaLM(stranger[0], condition="greedy")):
        with pytest.raises(SophiaError, match=r"shows thinking \(<reason_mode>\).*think_end_token"):
            attempt()


def test_delimiters_can_be_given_as_text_or_id(stranger):
    folder, end = stranger
    for given in ({"think_end_token": end}, {"think_end_token": str(end), "think_start_token": "<ponder>"}):
        assert ask(SophiaLM(folder, condition="greedy", **given), "<user>?<model>", until=[" STOP"]) == "7. So y"


def test_delimiters_are_stored_with_traces_and_banks(stranger, cli, tmp_path):
    folder, given = stranger[0], ["--think-start-token", "<ponder>", "--think-end-token", "<speak>"]
    questions = ["--model", folder, "--dataset", "starter", "--max-tokens", 30]
    assert cli("collect", *questions, *given, "--limit", 20, "--out", tmp_path / "traces").code == 0
    assert TraceSet(tmp_path / "traces").origin.delimiters == Delimiters("<ponder>", "<speak>")
    fitting = ["--model", folder, "--recipe", "finish", "--finish-alpha", 0.01, "--out", tmp_path / "bank"]
    assert cli("build", tmp_path / "traces", *fitting).code == 0
    running = [*questions, "--bank", tmp_path / "bank", "--recipe", "finish", "--limit", 1, "--out", tmp_path / "run"]
    assert "from '<ponder>' to '<speak>'" in cli("run", *running, "--think-end-token", "</think>").error
    assert cli("run", *running).code == 0
    options = LoadOptions(think_start_token="<ponder>", think_end_token="<speak>")
    [made] = SteeredGenerator.from_pretrained(folder, options).generate(
        ["?"], "starter", tmp_path / "bank", steering=Steering("finish")
    )
    assert made.answer == "7. So y STOPz"


@pytest.fixture(scope="module")
def looper():
    """Writes `abcd` for ever, with no marker, unless the cue's brace or a push along the last dimension stops it."""
    model = tiny.scripted(tiny.tokenizer(), dict(pairwise(["<model>", *"abcda"])) | dict(pairwise([*"{7}", "<end>"])))
    model.network.get_output_embeddings().weight.data[model.tokenizer.backend.eos_token_id, -1] = 3
    generator = SteeredGenerator(model)

    def answer(condition, threshold=0.99):
        bank = tiny.bank(model, model, threshold=threshold)
        bank.vectors["finish"][:] = 0
        bank.vectors["finish"][:, -1] = 1
        return generator.generate(["?"], "starter", bank, condition, Steering("finish"), 200)[0]

    return answer


def test_finish_catches_a_loop_without_a_marker(looper):
    greedy, negative, steered = map(looper, ["greedy", "negative", "sophia"])
    assert (greedy.ending, greedy.steps[0].fired, greedy.steered_tokens) == ("budget", True, 0)
    assert negative.ending == "budget"
    assert (steered.ending, steered.tokens) == ("end", 2 * tiny.RULES.plain_cap + 2)
    assert looper("sophia", threshold=1.5).ending == "budget"


def test_cut_prompts_for_the_answer_where_the_gate_fires_and_pays_for_it(looper):
    made, cue = looper("cut"), "\n\nThe final answer is \\boxed{"
    assert (made.text, made.ending) == ("abcd" * 12 + cue + "7}", "end")
    assert made.tokens == 49 + len(cue) + 3
