import json
import random
import re
from itertools import pairwise

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from sophia_eval.engine.tokenizer import Tokenizer
from sophia_eval.reasoning.steps import THINKING_MARKERS, Segmenter, StepRules, repeats, segment
from sophia_eval.reasoning.thinking import final_text
from sophia_eval.reasoning.transcript import Transcript

RULES = StepRules()
FRAGMENTS = [
    "So",
    "Wait",
    "Let me check",
    "lve",
    ". ",
    "\n",
    " ",
    "<think>",
    "</think>",
    "<|channel>",
    "<channel|>",
    "[THINK]",
    "◁/think▷",
    "é",
    "🙂",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5), max_size=30).map("".join)
BYTES = Tokenizer(tiny.tokenizer())


def steps(text, thinking=False):
    return [text[start:end] for start, end in segment(text, RULES, thinking)]


@pytest.mark.parametrize(
    ("text", "thinking", "expected"),
    [
        ("Add. So, 3. Solve it.\nNow stop", False, ["Add.", " So, 3. Solve it.\n", "Now stop"]),
        ("Add. So, 3! Wait? wait. Butter", True, ["Add.", " So, 3!", " Wait? wait. Butter"]),
        ("Add. Since 3. To do", True, ["Add. Since 3. To do"]),
        ("A. Let me see. Let me check it", True, ["A.", " Let me see.", " Let me check it"]),
        ("3.But no, But", False, ["3.But no, But"]),
        ("\nOkay, go. Hmm.</think>Done. Wait, no", True, ["\nOkay, go.", " Hmm."]),
        ("<think>\nOkay. So. Hmm.</think>7", False, ["\nOkay.", " So.", " Hmm."]),
        ("<|channel>thought\nBut why.<channel|>7", False, ["thought\n", "But why."]),
        ("", False, [""]),
    ],
)
def test_steps(text, thinking, expected):
    assert steps(text, thinking) == expected


def test_a_marker_is_confirmed_by_the_character_after_it():
    segmenter = Segmenter(RULES, thinking=False)
    assert [segmenter.feed(text) for text in ("One. So", "lve. So", ",")] == [[], [], [(11, 12)]]


@given(TEXTS, st.booleans())
def test_any_text_is_cut_alike_whole_and_token_by_token(text, thinking):
    tokens = [*BYTES.encode(text), BYTES.backend.eos_token_id]
    transcript = Transcript(BYTES.decode, StepRules(thinking_piece=5, plain_piece=5), thinking).extend(tokens)
    transcript.finish()
    assert transcript.text == text
    assert transcript.spans == segment(text, RULES, thinking)
    assert transcript.step_texts == steps(text, thinking)
    assert all(before.end == after.start for before, after in pairwise(transcript.pieces))
    assert sum(piece.closes for piece in transcript.pieces) == len(transcript.spans)


def test_online_equals_offline_on_real_traces(data_dir):
    """Offline here is an independent regular expression, so the segmenter is not only compared with itself."""
    marker = re.compile(rf"(?:[.!?]\s+|\n\s*)(?=({'|'.join(THINKING_MARKERS)})\W)")
    rng, count = random.Random(0), 0
    for path in sorted((data_dir / "traces").glob("*.jsonl")):
        for line in path.read_bytes().splitlines():
            text = json.loads(line)["response"]
            segmenter, found, at = Segmenter(RULES, thinking=True), [], 0
            while at < len(text):
                size = rng.randint(1, 9)
                found += segmenter.feed(text[at : at + size])
                at += size
            thinking = "".join(text.partition("</think>")[:2])
            assert [letter for _, letter in found] == [
                m.start(1) for m in marker.finditer(thinking) if thinking[: m.start(1)].strip()
            ]
            assert [start for start, _ in found] == [start for start, _ in segment(text, RULES, True)][1:]
            count += len(found)
    assert count > 30_000


def test_work_per_token_does_not_grow_with_the_trace():
    sizes = []
    transcript = Transcript(lambda ids: sizes.append(len(ids)) or BYTES.decode(ids), RULES, True)
    transcript.extend(BYTES.encode("On and on. Wait, é " * 200))
    assert max(sizes) <= 4


@pytest.mark.parametrize(
    ("response", "thinking", "expected"),
    [
        ("a</think> b", False, "b"),
        ("<think>a", False, None),
        ("a", True, None),
        ("a", False, "a"),
        ("<|channel>a<channel|>b", False, "b"),
    ],
)
def test_final_text(response, thinking, expected):
    assert final_text(response, opened=thinking) == expected


def overruns(text, **rules):
    transcript = Transcript(BYTES.decode, StepRules(**rules), True).extend(BYTES.encode(text))
    return [piece.overran for piece in transcript.pieces]


VARIED = " ".join(str(number**3) for number in range(170))[:1000]


def test_a_long_step_overruns_only_past_its_cap():
    assert overruns(f"{VARIED}. Wait,") == [False] * 4
    assert overruns(f"{VARIED}. Wait,", thinking_cap=768) == [False, False, True, False]


def test_collapsed_text_overruns_under_any_cap():
    assert overruns("Yes. Correct. " * 8 + "Wait,") == [True]
    assert overruns(VARIED[:256] + "Yes. Correct. " * 19 + VARIED[:300]) == [False, True, True]
    assert overruns("Hmm.\n" * 9) == [False] * 6 + [True] * 2  # each step is too short to show it
    assert overruns(VARIED[:150] * 7) == [False, False, True, True]  # a loop too long for one piece to show


def test_repeats_ignore_digits():
    assert repeats(["Step 1: add 3.", "Step 2: halve it.", " Step 3: Add 41"]) == [False, False, True]
