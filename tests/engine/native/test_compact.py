"""One copy of the weights, in 16 bits or in int8."""

import os
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
from lm_eval.api.instance import Instance

from sophia_eval.bank.presets import DEMO_MODEL
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.load import LoadOptions, load
from sophia_eval.engine.native import paged
from sophia_eval.engine.native.cpu import kernels
from sophia_eval.engine.native.cpu.lanes import HAS_AVX2
from sophia_eval.errors import SophiaError
from sophia_eval.harness.model import SophiaLM
from sophia_eval.problems.benchmark import find_benchmark
from sophia_eval.steering.request import Request

needs_int8 = pytest.mark.skipif(
    torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="int8 needs an x86 CPU"
)
TOKENS = torch.arange(40)[None]


def narrow_checkpoint(folder, kind="llama", dtype=torch.bfloat16, **changes):
    model = tiny.model(kind, **changes)
    model.network.to(dtype)
    return tiny.save(model, folder)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("count", [1, 6, 13])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 1e-9), (torch.bfloat16, 0.02), (torch.bfloat16, 1e7), (torch.float16, 1e4)]
)
def test_sixteen_bit_weights_of_any_size_give_float32s_product(count, dtype, size):
    torch.manual_seed(0)
    weight, rows = (size * torch.randn(70, 96)).to(dtype), torch.randn(count, 96)
    assert error(kernels.sixteen_bit(weight)(rows), rows @ weight.float().T) < 1e-6


@needs_int8
@pytest.mark.parametrize("instructions", ["ALL", "AVX2"])
def test_int8_bears_outliers_and_never_overflows(instructions):
    script = """
import scipy.linalg, torch
from sophia_eval.engine.native.cpu.kernels import int8
torch.manual_seed(0)
weight, rows = torch.randn(64, 512), torch.randn(8, 512)
rows[:, 5] *= 100
weight[0] = rows[0] = (torch.arange(512) % 64 == 0).float()  # rotated, every value of theirs is the largest
exact = rows @ weight.T
print(float(((int8(weight)(rows) - exact).norm(dim=1) / exact.norm(dim=1)).max()))
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    assert (
        float(subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout)
        < 0.04
    )


@pytest.mark.skipif(not HAS_AVX2, reason="this kernel needs AVX2")
@pytest.mark.parametrize(("count", "outputs", "inputs"), [(1, 16, 4), (4, 70, 96), (7, 37, 11008)])
def test_the_int8_kernel_for_avx2_is_exact_and_has_onednns_bits(count, outputs, inputs):
    torch.manual_seed(0)
    weight, scales = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8), torch.rand(outputs)
    values = torch.randint(1, 128, (count, inputs), dtype=torch.uint8)
    weight[0], weight[1], values[0] = 127, -127, 127
    found = kernels._avx2_product(weight, scales, 64)(values)
    assert torch.equal(found, ((values.long() - 64) @ weight.long().T).float() * scales)
    assert torch.equal(found, kernels._onednn_product(weight, scales, 64)(values))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {}),
        ("smollm3", {}),
        ("gemma4", {}),
        ("gpt2", {}),
        ("mamba", {}),
    ],
)
def test_a_sixteen_bit_checkpoint_computes_as_in_float32(tmp_path, kind, changes):
    folder = narrow_checkpoint(tmp_path, kind, **changes)
    ours, plain = load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        assert error(ours.network(TOKENS).logits, plain(TOKENS).logits) < 1e-4
    still_plain = any(type(part) is torch.nn.Linear for part in ours.network.modules())
    assert (ours.dtype, still_plain) == ("float32", kind == "mamba")  # Mamba reads its layers' weights itself


def test_log_likelihoods_and_a_callers_model_are_as_they_were(tmp_path):
    folder, request = narrow_checkpoint(tmp_path), [Instance("loglikelihood", {}, ("One", " two"), 0)]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    before = {name: each.clone() for name, each in theirs.state_dict().items()}, list(theirs.modules())
    lent = SophiaLM(theirs, condition="greedy")
    assert (
        lent.generate_until([Instance("generate_until", {}, ("One", {"max_gen_toks": 9}), 0)])[0].generation.tokens == 9
    )
    assert SophiaLM(folder, condition="greedy").loglikelihood(request)[0] == pytest.approx(
        lent.loglikelihood(request)[0]
    )
    torch.testing.assert_close(theirs.state_dict(), before[0], rtol=0, atol=0)
    assert (list(theirs.modules()), theirs.training) == (before[1], True)
    with pytest.raises(SophiaError, match="cannot use a model that you loaded"):
        SophiaLM(theirs, condition="greedy", quantize="int8")


@needs_int8
@pytest.mark.parametrize("threads", [1, 3])
def test_under_int8_a_row_has_the_same_bits_in_any_batch(monkeypatch, threads):
    model, before = load(DEMO_MODEL, LoadOptions(quantize="int8")), torch.get_num_threads()
    starter = find_benchmark("starter")
    prompts = [model.tokenizer.chat(starter.prompt(each.question)) for each in starter.problems("test")[:3]]
    requests = [Request(prompt, 12, record=(29,)) for prompt in prompts]

    def bits(batch_size):
        return [
            (each.token_ids, each.residuals.means.tobytes())
            for each in tiny.results(SteeredGenerator(model, None, batch_size), requests)
        ]

    torch.set_num_threads(threads)
    try:
        together, alone = bits(3), bits(1)
        monkeypatch.setattr(paged, "PREFILL_TOKENS", 23)
        assert together == alone == bits(2)
    finally:
        torch.set_num_threads(before)


@needs_int8
def test_one_bank_serves_int8_which_is_recorded(pipeline, cli, tmp_path):
    result = cli(*pipeline.evaluate, "--quantize", "int8", "--limit", 2, "--prefixes", 1, "--out", tmp_path)
    assert "Accuracy: local:model (int8)" in result.out
    assert (
        "quantize: 'int8' against none"
        in cli(*pipeline.evaluate, "--limit", 2, "--prefixes", 1, "--out", tmp_path).error
    )
    assert SophiaLM(**pipeline.arguments, quantize="int8").get_model_info()["sophia"]["quantize"] == "int8"
