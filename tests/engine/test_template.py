"""The real chat templates that the `trl` package ships."""

import re
from importlib.metadata import distribution
from pathlib import Path

import pytest
import tiny

from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.errors import SophiaError

TEMPLATES = {path.stem: path for path in Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja")}
WORDS = tiny.tokenizer()
WORDS.bos_token = "<pad>"


def tokenizer(source):
    return Tokenizer(WORDS, {"chat_template": source})


def shipped(name):
    return tokenizer(TEMPLATES[name].read_text(encoding="utf-8"))


def test_every_template_renders_the_question_and_is_delimited_if_it_can_think():
    assert len(TEMPLATES) >= 30
    for name in TEMPLATES:
        words = shipped(name).checked()
        assert words.template.prompt("Is 91 prime?").count("Is 91 prime?") == 1, name
        printed = re.sub(r"\{#.*?#\}", "", words.template.source, flags=re.DOTALL)
        assert bool(words.delimiters) == bool(re.search(r"reasoning_content|think>|THINK\]|<\|channel", printed)), name
        assert not words.opened_by(words.chat("What does <think> mean?")) or words.opened_by(words.chat("?")), name


@pytest.mark.parametrize(
    ("name", "end", "opened"),
    [
        ("qwen3", "</think>", False),
        ("qwen3_thinking_2507", "</think>", True),
        ("deepseek_r1_distill", "</think>", True),
        ("smollm3", "</think>", False),
        ("olmo3_think", "</think>", True),
        ("gemma4", "<channel|>", False),
        ("gptoss", "<|end|><|start|>assistant<|channel|>final<|message|>", False),
        ("mistral_medium_3_5", "[/THINK]", False),
        ("inkling", "<|end_message|><|message_model|><|content_text|>", False),
        ("llama3_2", None, False),
    ],
)
def test_what_a_template_shows_of_thinking(name, end, opened):
    words = shipped(name)
    assert (words.delimiters and words.delimiters.end, bool(words.opened_by(words.chat("?")))) == (end, opened)


@pytest.mark.parametrize(
    ("name", "date"), [("smollm3", "01 January 2025"), ("llama3_2", "01 Jan 2025"), ("gptoss", "2025-01-01")]
)
def test_the_date_is_fixed_and_nothing_else_changes(name, date):
    words = shipped(name)
    source = re.sub(r"strftime_now\([^)]*\)", repr(date), words.template.source)
    assert date in words.template.prompt("?")
    assert words.template.prompt("?") == tokenizer(source).template.prompt("?")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('needs a system turn') }}", "needs a system turn"),
        ("{% if %}", "chat template fails"),
        ("Hello", "leaves the user's message out"),
        (
            tiny.TEMPLATE + "{% if enable_thinking %}Let me think.{% endif %}",
            "pass think_start_token and think_end_token",
        ),
    ],
)
def test_a_template_is_refused_for_a_stated_reason(source, reason):
    with pytest.raises(SophiaError, match=reason):
        tokenizer(source).checked()


def test_magistral_without_a_template_is_not_asked_bare():
    with pytest.raises(SophiaError, match="pip install mistral-common"):
        Tokenizer(tiny.tokenizer(["[THINK]", "[/THINK]"], template=None)).checked()


def test_the_last_token_of_a_long_delimiter_stands_for_all_of_it():
    harmony = {"chat_template": TEMPLATES["gptoss"].read_text(encoding="utf-8")}
    assert Tokenizer(WORDS, harmony, end="<|message|>").delimiters == shipped("gptoss").delimiters
