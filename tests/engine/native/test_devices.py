"""The path of models that our Triton kernels do not serve, such as those that are spread over several GPUs."""

from dataclasses import replace

import pytest
import tiny
import torch

from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.native import attention, pages
from sophia_eval.engine.native.pages import LayerShape, Pool
from sophia_eval.steering.arms import CONDITIONS, Arm
from sophia_eval.steering.request import Request


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize(
    ("dtype", "quantized", "heads", "size", "error"),
    [
        (torch.bfloat16, False, 4, 64, 0.02),
        (torch.float64, False, 2, 8, 1e-6),
        (torch.float32, False, 14, 80, 1e-3),
        (torch.float32, True, 14, 80, 0.03),
    ],
)
def test_decoding_attends_rightly_with_scores_near_500(dtype, quantized, heads, size, error, window):
    """As the Qwen2 family has them. Only float32 takes the CPU's own loop; the others take a GPU's path."""
    torch.manual_seed(0)
    layer = LayerShape(heads, 2, size, size, window, dtype, torch.device("cpu"), quantized=quantized)
    lengths = [1, 64, 65, 200]
    pool, bias = Pool([layer], 12), (500 / size**0.5) ** 0.5
    owned, expected, last = [pool.take(pages.pages_for(length)) for length in lengths], [], []
    for own, length in zip(owned, lengths, strict=True):
        query, key, value = (torch.randn(1, count, length, size) for count in (heads, 2, 2))
        query, key, value = (query / 4 + bias).to(dtype), (key / 4 + bias).to(dtype), value.to(dtype)
        attention.Pass([attention.Span(own, 0, length)], [layer], pool).attend(query, key, value, size**-0.5)
        last.append([each[:, :, -1:] for each in (query, key, value)])
        seen = (each[:, :, -(window or length) :].double() for each in (key, value))
        expected.append(torch.nn.functional.scaled_dot_product_attention(last[-1][0].double(), *seen, enable_gqa=True))
    spans = [attention.Span(own, length - 1, length) for own, length in zip(owned, lengths, strict=True)]
    inputs = (torch.cat(each, dim=2) for each in zip(*last, strict=True))
    found = attention.Pass(spans, [layer], pool).attend(*inputs, size**-0.5)[0]
    expected = torch.cat(expected)[:, :, 0]
    assert (found - expected).norm() / expected.norm() < error


def jobs(target, embedder, count=4, **options):
    bank, arms = tiny.bank(target, embedder), tuple(Arm("paper", condition) for condition in CONDITIONS)
    return [
        replace(Request(target.tokenizer.chat(f"{number}?"), 90, arms, bank, f"{number}?", str(number)), **options)
        for number in range(count)
    ]


def test_no_tensor_indexes_the_last_layer_and_cudnn_is_not_asked():
    """Under `parallelize`, an index on the first GPU cannot index the last one's hidden states."""
    target, embedder, seen = tiny.model(), tiny.model(seed=1), set()
    generator = SteeredGenerator(target, embedder)

    def note(network, arguments, options):
        seen.add((type(options["logits_to_keep"]), torch.backends.cuda.cudnn_sdp_enabled()))

    with target.network.register_forward_pre_hook(note, with_kwargs=True):
        tiny.results(generator, jobs(target, embedder, 1))
    assert seen == {(list, False), (int, False)}


def test_when_memory_is_short_the_embedder_does_not_thrash(monkeypatch):
    target, embedder, read = tiny.model(), tiny.model(seed=1), {"target": 0, "embedder": 0}
    generator, requests = SteeredGenerator(target, embedder), jobs(target, embedder, 16, arms=(Arm("paper"),))
    generator.embedder(requests[0].bank)
    monkeypatch.setattr(pages, "free_memory", lambda device: 24 * pages.PAGE * generator.backend.bytes_a_token)
    for name, model in (("target", target), ("embedder", embedder)):
        model.blocks[0].register_forward_hook(
            lambda _, __, out, name=name: read.update({name: read[name] + out.shape[1]})
        )
    made = tiny.results(generator, requests)
    needed = sum(len(embedder.tokenizer.encode(each.generation.text)) for each in made)
    assert needed < read["embedder"] < 2.5 * needed  # a row that has had to wait is read once more
