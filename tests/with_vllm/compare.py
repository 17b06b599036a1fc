"""Run in a process of its own: decodes the same requests with both engines, and asserts that they agree."""

import json
import os
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import tiny

from sophia_eval.bank.shelf import Shelf
from sophia_eval.engine.backend import Document
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.steering.arms import CONDITIONS, Arm
from sophia_eval.steering.request import Request

# vLLM's attention on a CPU takes no head smaller than 32.
SHAPES = {
    "llama": {"head_dim": 32},
    "qwen3": {"head_dim": 32},
    "gemma4_text": {"head_dim": 32, "global_head_dim": 32, "num_kv_shared_layers": 0},
}
QUESTIONS = ["Two?", "A longer question. " * 5, "What is 3 + 4?"]


def choose_the_gpus_runner():
    """vLLM takes runner V2 on a CPU only if Triton has a backend for it. Triton's interpreter then runs the kernels."""
    import triton.backends

    idle = types.SimpleNamespace(is_active=lambda: False)
    triton.backends.backends["cpu"] = types.SimpleNamespace(driver=idle, compiler=None)
    import vllm.triton_utils  # noqa: F401

    del triton.backends.backends["cpu"]


def tiny_requests(generator, embedder, thorough):
    bank = tiny.every_recipe(generator.model, embedder)
    arms = [Arm(recipe, condition) for recipe in (bank.recipes if thorough else ["finish"]) for condition in CONDITIONS]
    if thorough:
        arms += [Arm("paper", "cut"), Arm("nowait"), Arm.parse("budget:30"), Arm("deer"), Arm.parse("deer:0.05")]
        arms += [Arm("sampling"), Arm("penalty"), Arm.parse("settle@alpha=0.5@spacing=12@spacing_at_doubts=30@share=1")]
    chat = generator.model.tokenizer.chat
    return [Request(chat(each), 90 if thorough else 50, tuple(arms), bank, each, each) for each in QUESTIONS]


def real_requests(generator):
    bank = Shelf(None, generator.model.name)["starter"]
    arms = tuple(Arm("finish", condition) for condition in CONDITIONS)
    starter, chat = find_benchmark("starter"), generator.model.tokenizer.chat
    return [Request(chat(starter.prompt(each.question)), 160, arms, bank) for each in starter.problems("test")[:2]]


def agree(native, served, requests):
    expected, found = tiny.results(native, requests), tiny.results(served, requests)
    assert [(each.token_ids, each.generation) for each in found] == [(e.token_ids, e.generation) for e in expected]
    return expected, found


def close(found, expected):
    assert found.windows == expected.windows
    np.testing.assert_allclose(found.means, expected.means, atol=1e-3)
    np.testing.assert_allclose(found.firsts, expected.firsts, atol=0.02, rtol=0.01)


def all_else_agrees(native, served, requests, whole):
    """Replays, recorded and pooled residuals, and an unsteered reading of text that was just written steered."""
    job, steered = requests[whole.request], whole.token_ids
    prefixes = [steered[: piece.known_at] for piece in whole.pieces[:-1] if piece.closes]
    assert prefixes
    agree(
        native,
        served,
        [replace(job, arms=job.arms[:4], prefix=each, fires=True, state=0, one_step=True) for each in prefixes],
    )
    agree(native, served, [Request(job.prompt + steered[:-2], 12)] * 2)
    for expected, found in zip(
        *agree(native, served, [replace(each, arms=(Arm(),), record=(1, 2, 3)) for each in requests]), strict=True
    ):
        close(found.residuals, expected.residuals)
    documents = [Document(job.prompt[:9], [steered[:30], [], steered[30:50], steered * 2])]
    close(*(next(each.backend.pool(documents, (1, 3), 64, print)) for each in (served, native)))


def main(kind, folder, arguments, thorough=False):
    if os.environ.get("TRITON_INTERPRET") == "1":
        choose_the_gpus_runner()
    embedder, name = tiny.model(seed=1), kind
    if kind in SHAPES:
        name = tiny.save(tiny.model(kind, **SHAPES[kind]), folder)
    native = SteeredGenerator.from_pretrained(name, embedder=embedder)
    served = SteeredGenerator.from_pretrained(name, LoadOptions(engine="vllm", engine_args=arguments), embedder)
    assert served.model.id == native.model.id
    requests = tiny_requests(native, embedder, thorough) if kind in SHAPES else real_requests(native)
    served.backend.expect((), (1, 2, 3) * thorough)
    expected, _ = agree(native, served, requests)
    assert any(len({tuple(each.token_ids) for each in expected if each.request == at}) >= 4 for at in range(3))
    if thorough:
        all_else_agrees(native, served, requests, max(expected, key=lambda each: each.generation.steered_tokens))
    llm = served.backend.llm
    config = llm.llm_engine.vllm_config
    facts = {
        "preempted": sum(each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions"),
        "compiled": bool(config.compilation_config.mode),
        "second_runner": config.use_v2_model_runner,
        "workers": len(llm.collective_rpc("sophia_call", args=([("chosen",)],))),
        "caches_prefixes": config.cache_config.enable_prefix_caching,
    }
    served.backend.stop()
    print(json.dumps(facts))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
