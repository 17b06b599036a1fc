"""import, build and run on a model with known directions.

A step is a marker, a comma, one of four letters and a stop, and its letter is its state. In the traces, its marker and
its stop each foretell the next step's letter, and carry that letter's planted direction.
Left alone, the model writes `a`.
"""

import json
import random
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import reference
import tiny

from sophia_eval.bank.recipes import Recipe
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import SteeredGenerator, Steering
from sophia_eval.reasoning.states import unit
from sophia_eval.store.runs import Run

MARKERS = dict(zip("abcd", [" Wait", " But", " Hmm", " Maybe"], strict=True))
STOPS = dict(zip("abcd", [".", "!", "?", "\n"], strict=True))
PLANTED = dict(zip("abcd", np.eye(tiny.WIDTH)[-4:], strict=True))


def trace(rng):
    letters = [rng.choice("abcd")]
    while len(letters) < 20:
        letters.append(letters[-1] if rng.random() < 0.4 else rng.choice("abcd"))
    steps = [f"{MARKERS[after]},{now}{STOPS[after]}" for now, after in pairwise(letters)]
    return "".join(steps).partition(",")[2]


@pytest.fixture(scope="module")
def planted(tmp_path_factory, cli):
    root, words = tmp_path_factory.mktemp("planted"), tiny.tokenizer(phrases=MARKERS.values())
    follows = {"<model>": "a", **dict.fromkeys("abcd", "."), ".": " Wait", " Wait": ",", ",": "a"}
    target, embedder = tiny.scripted(words, follows), tiny.scripted(words, dict.fromkeys("abcd", "."))
    embedding, head = (
        target.network.get_input_embeddings().weight.data,
        target.network.get_output_embeddings().weight.data,
    )
    head *= 10
    head[words.vocab["a"], len(follows) - 1] = 0.1  # the choice of a letter is close, and no other is
    for index, (letter, marker) in enumerate(MARKERS.items()):
        embedding[words.vocab[marker], len(follows) - 2] = 1
        [stop] = words.encode(STOPS[letter])
        embedding[stop, len(follows) - 3] = embedding[stop, index - 4] = 1
        embedding[words.vocab[marker], index - 4] = head[words.vocab[letter], index - 4] = 1
    rng = random.Random(0)
    lines = [json.dumps({"question": f"Q{number}", "response": trace(rng), "gold": 1}) for number in range(60)]
    (root / "traces.jsonl").write_text("\n".join(lines))
    models = ["--model", tiny.save(target, root / "target"), "--embedder", tiny.save(embedder, root / "embedder")]
    assert cli("import", root / "traces.jsonl", "--dataset", "starter", "--out", root / "traces").code == 0
    built = cli(
        "build",
        root / "traces",
        "--out",
        root / "bank",
        *models,
        "--states",
        4,
        "--prefixes",
        4,
        "--alpha",
        0.2,
        "--finish-alpha",
        0.2,
    )
    assert built.code == 0, built.error
    bank = Bank.load(root / "bank")
    state = {
        letter: Recipe(bank).clusters.assign(reference.features(embedder, "Q", [f" Wait,{letter}."]))[0]
        for letter in "abcd"
    }

    def hits(*options):
        out = root / "-".join(map(str, options))
        result = cli(
            "run",
            *models,
            "--bank",
            root / "bank",
            "--dataset",
            "starter",
            "--limit",
            0,
            "--traces",
            root / "traces",
            "--out",
            out,
            *options,
        )
        assert result.code == 0, result.error
        made = Run.load(out)
        return [replace(each, condition=made.arms[each.condition].control) for each in made.replays]

    return SimpleNamespace(bank=bank, state=state, hits=hits, generator=SteeredGenerator(target, embedder))


def cosine(vector, direction):
    return (unit(vector) @ unit(direction)).min()


def test_the_planted_directions_are_recovered(planted):
    assert sorted(planted.state.values()) == [0, 1, 2, 3]
    for letter, state in planted.state.items():
        others = [other for other in "abcd" if other != letter]
        assert (
            cosine(planted.bank.vectors[f"exit.{state}"], sum(PLANTED[other] for other in others) / 3 - PLANTED[letter])
            > 0.97
        )
        odds = dict.fromkeys(others, 0.15) | {letter: 0.55}
        for goal in others:
            expected = PLANTED[goal] - sum(odds[other] * PLANTED[other] for other in "abcd" if other != goal) / 0.85
            assert cosine(planted.bank.vectors[f"goto.{state}.{planted.state[goal]}"], expected) > 0.97
        assert planted.bank.recipes["paper"].summary["vectors"][f"exit.{state}"]["separation"] == 1


def test_the_recovered_direction_steers(planted):
    replays = [replay for replay in planted.hits("--recipe", "paper") if replay.state == planted.state["a"]]
    hits = {
        name: [replay.hit for replay in replays if replay.condition == name]
        for name in ("greedy", "negative", "sophia")
    }
    assert hits == {"greedy": [False] * 4, "negative": [False] * 4, "sophia": [True] * 4}


@pytest.mark.parametrize("letter", "bcd")
def test_goto_reaches_the_state_asked_for(planted, letter):
    replays = planted.hits("--recipe", "goto", "--target", planted.state[letter])
    reached = [replay for replay in replays if replay.condition == "sophia"]
    assert len(reached) == 12
    assert all(replay.hit and replay.text.endswith(f",{letter}.") for replay in reached)
    assert not any(replay.hit for replay in replays if replay.condition in ("greedy", "negative"))


@pytest.mark.parametrize(("min_dwell", "letters"), [(2, "aacaacaac"), (3, "aaacaaaca")])
def test_the_gate_waits_for_min_dwell_and_steers_one_step(planted, min_dwell, letters):
    steering = Steering("goto", target=planted.state["c"], min_dwell=min_dwell)
    [made] = planted.generator.generate(
        ["Why?"], "starter", planted.bank, steering=steering, max_tokens=34 + 2 * letters.count("c")
    )
    assert "".join(made.text[step.end - 2] for step in made.steps) == letters
    assert [step.state for step in made.steps] == [*(planted.state[letter] for letter in letters[:-1]), None]
    assert [step.steered for step in made.steps] == [letter == "c" for letter in letters]
