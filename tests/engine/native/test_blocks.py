"""Fused blocks against transformers' own."""

import pytest
import tiny
import torch

from sophia_eval.engine.native.cpu import blocks, linear
from sophia_eval.engine.native.runner import Runner
from sophia_eval.engine.native.sequence import Sequence


def read(model, tokens):
    with torch.inference_mode(), Runner(model).session([len(tokens)], 0.1) as session:
        return session.step([Sequence(tokens)], logits=False).values


def count_fused(model):
    return len(blocks.fused_blocks(model, linear.packed_copies(model.network)))


@pytest.mark.parametrize(
    ("kind", "changes", "fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, 4),
        ("llama", {"hidden_act": "gelu"}, 0),
        ("mistral", {"sliding_window": 10}, 4),
        ("qwen2", {}, 4),
        ("qwen3", {}, 4),
        ("smollm3", {}, 4),
        ("gemma4", {}, 0),
    ],
)
def test_a_fused_block_computes_as_the_models_own(kind, changes, fused):
    model, tokens = tiny.model(kind, **changes), list(range(50))
    for weight in model.network.parameters():
        if weight.ndim == 1:  # norms start as ones, and biases as zeros
            weight.data += 0.3 * torch.randn_like(weight)
    assert count_fused(model) == fused
    with torch.no_grad():
        expected = model.decoder(torch.tensor([tokens]))[0][0]
    torch.testing.assert_close(read(model, tokens), expected, atol=1e-3, rtol=1e-3)


def test_a_callers_hook_or_part_inside_a_block_still_runs():
    model, tokens = tiny.model(), list(range(9))
    plain = read(model, tokens)
    model.blocks[1].mlp.register_forward_hook(lambda module, inputs, output: 0 * output)
    model.blocks[2].mlp.act_fn = torch.nn.ReLU()
    assert count_fused(model) == 2
    assert not torch.allclose(read(model, tokens), plain, atol=0.1)
