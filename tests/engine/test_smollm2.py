"""The real thing: SmolLM2-135M-Instruct with the bank that ships. The first run downloads it."""

from dataclasses import replace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from sophia_eval.bank import hit_rate
from sophia_eval.bank.presets import DEMO_MODEL
from sophia_eval.bank.recipes import Finish
from sophia_eval.bank.shelf import Shelf
from sophia_eval.engine.generator import SteeredGenerator, Steering
from sophia_eval.engine.load import LoadOptions, load
from sophia_eval.engine.native.runner import Runner
from sophia_eval.problems.benchmark import find_benchmark


@pytest.fixture(scope="module")
def generator():
    return SteeredGenerator.from_pretrained(DEMO_MODEL, LoadOptions(device="cpu"))


def test_greedy_equals_generate(generator):
    question, model = find_benchmark("starter").problems("test")[0].question, generator.model
    tokens = model.tokenizer.chat(find_benchmark("starter").prompt(question))
    plain = AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    expected = plain.generate(torch.tensor([tokens]), max_new_tokens=32, do_sample=False)[0, len(tokens) :]
    [made] = generator.generate([question], "starter", condition="greedy", max_tokens=32)
    assert made.text == model.tokenizer.decode(expected.tolist())


def test_finish_ends_held_out_loops_that_greedy_keeps_up(generator):
    bank, steering = Shelf(None, DEMO_MODEL)["starter"], Steering("finish")
    arms = tuple(steering.arm(condition) for condition in ("greedy", "sophia"))
    requests = [
        replace(tiny.replay(generator, bank, prefix, arms), one_step=False, max_tokens=len(prefix.tokens) + 96)
        for prefix in hit_rate.replayable(Finish(bank), 4)
    ]
    results = list(generator.stream(requests))
    greedy, sophia = (sum(each.generation.ending == "end" for each in results if each.arm == arm) for arm in (0, 1))
    assert sophia >= greedy + 2


def test_bfloat16_the_default_on_a_gpu_keeps_the_fast_path():
    assert Runner(load(DEMO_MODEL, LoadOptions(device="cpu", dtype="bfloat16"))).paged
