"""The GPU's path. `scripts/test-gpu` runs it on one. Elsewhere, kernels are interpreted and graphs are recorded."""

import numpy as np
import pytest
import tiny
import torch

pytest.importorskip("triton")

import recorded

from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.native import gpu
from sophia_eval.engine.native.gpu import cuda, graphed, kernels
from sophia_eval.engine.native.pages import PAGE, LayerShape, Pool, pages_for
from sophia_eval.engine.native.runner import Runner
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.request import Request

REAL = torch.cuda.is_available()
COMPILE = torch.compile
DEVICE = torch.device("cuda" if REAL else "cpu")
HEADS = {"qwen3": {}, "llama": {"head_dim": 16}, "gemma4": {"head_dim": 16, "global_head_dim": 32}}


@pytest.fixture
def on_gpu(monkeypatch):
    def move(*models):
        if not REAL:
            monkeypatch.setattr(gpu, "serves", lambda model: True)
            monkeypatch.setattr(cuda, "Capture", recorded.Capture)
            monkeypatch.setattr(torch, "compile", lambda function, **_: function)
            monkeypatch.setattr(graphed, "SIZES", (16, *graphed.SIZES))  # the interpreter pays for each padding token
        for model in models:
            model.network.to(DEVICE)
        return models[0]

    return move


def attended(layer, rows, spans):
    """Each row is queries, keys and values. Those before its span are cached by an earlier call."""
    pool = Pool([layer], sum(pages_for(len(row[0])) for row in rows), zeroed=False)
    for store in pool.layers[0]:
        store.fill_(torch.nan)
    tables = [pool.take(pages_for(len(row[0])))[::-1] for row in rows]

    def inputs(spans):
        positions, slots, tiles, table = [], [], [], 0
        for pages, span in zip(tables, spans, strict=True):
            tiles += [[len(positions) + at, len(span[at : at + 32]), table, span[at]] for at in range(0, len(span), 32)]
            positions, table = [*positions, *span], table + len(pages)
            slots += [pages[at // PAGE] * PAGE + at % PAGE for at in span]
        more = -len(slots) % 16
        lists = positions + [0] * more, slots + [-1] * more, tiles + [[0] * 4] * len(slots) * 16, sum(tables, [])  # noqa: RUF017
        parts = (torch.cat([row[part][span] for row, span in zip(rows, spans, strict=True)]) for part in range(3))
        indices = kernels.Indices(*(torch.tensor(each, dtype=torch.int32, device=DEVICE) for each in lists))
        return *(torch.cat([part, part[:1].expand(more, -1, -1)]) for part in parts), indices

    _, key, value, indices = inputs([range(span.stop) for span in spans])
    kernels.store(key, value, *pool.layers[0], indices)
    query, *_, indices = inputs(spans)
    return kernels.attend(query, *pool.layers[0], indices, 0.25, layer.window, 3)[: sum(map(len, spans))]


@pytest.mark.parametrize("window", [None, 70])
def test_attention_is_right_and_gives_a_token_the_same_bits_in_any_batch(window, monkeypatch):
    monkeypatch.setattr(kernels, "CHUNK", 2)
    # The interpreter's products are NumPy's, which round a row by its place. A GPU's do not.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[:, :, None] * b).sum(1, dtype))
    torch.manual_seed(0)
    layer = LayerShape(2, 1, 16, 16, window, torch.float32, DEVICE)
    rows = [[torch.randn(length, heads, 16, device=DEVICE) for heads in (2, 1, 1)] for length in (1, 140, 300)]
    found = attended(layer, rows, [range(1), range(100, 140), range(299, 300)])

    def expected(query, key, value):
        at = torch.arange(len(query), device=DEVICE)
        seen = (at <= at[:, None]) & (at > at[:, None] - (window or 999))
        parts = (each.transpose(0, 1) for each in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*parts, seen, enable_gqa=True).transpose(0, 1)

    torch.testing.assert_close(
        found, torch.cat([expected(*rows[0]), expected(*rows[1])[100:], expected(*rows[2])[-1:]])
    )
    for at in (101, 127, 128, 139):  # decoded alone, where it was prefilled among others
        assert torch.equal(attended(layer, rows[1:2], [range(at, at + 1)])[0], found[at - 99])


@pytest.mark.parametrize("kind", HEADS if REAL else ["qwen3"])
def test_every_recipe_gives_the_cpus_tokens(kind, on_gpu):
    target, embedder = tiny.model(kind, **HEADS[kind]), tiny.model(kind, seed=1, **HEADS[kind])
    bank = tiny.every_recipe(target, embedder)
    arms = (Arm(), *(Arm(name) for name in (*bank.recipes, "global")), Arm("paper", "random"), Arm("penalty"))
    prompts = [target.tokenizer.chat(f"{number}?" * (1 + 9 * number)) for number in range(6 if REAL else 1)]
    requests = [Request(prompt, 150 if REAL else 30, arms, bank, "Why?", str(prompt)) for prompt in prompts]
    expected = tiny.results(SteeredGenerator(target, embedder), requests)
    generator = SteeredGenerator(on_gpu(target, embedder), embedder)
    assert generator.backend.runner.gpu.blocks and generator.embedder(bank).runner.gpu.captures
    assert [each.generation for each in tiny.results(generator, requests)] == [each.generation for each in expected]
    assert len({tuple(each.token_ids) for each in expected}) >= 6


def test_windows_and_shared_keys_give_the_models_own_logits_and_graphs_outlive_a_call(on_gpu):
    model = on_gpu(tiny.model("gemma4", **HEADS["gemma4"]))
    runner, caches = Runner(model), []
    for text in (list(range(3, 33)), list(range(70, 45, -1))):
        with torch.inference_mode(), runner.session([40], 0.5) as session:
            found = session.step([Sequence(text)], logits=True).values[0].clone()
            caches.append(session.cache)
        expected = model.network(torch.tensor([text], device=DEVICE)).logits[0, -1]
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    assert runner.gpu.captures and caches[0] is caches[1]


def test_a_pass_that_reads_outside_its_static_buffers_is_caught_at_the_start(on_gpu, monkeypatch, caplog):
    fill = graphed.Graphed._fill

    def fill_anew(self, *arguments):
        fill(self, *arguments)
        self._ids = self._static[: len(self._ids)].clone()

    model = on_gpu(tiny.model("qwen3", num_hidden_layers=1))
    assert Runner(model).gpu.captures
    monkeypatch.setattr(graphed.Graphed, "_fill", fill_anew)
    assert not Runner(model).gpu.captures
    assert "cannot run on CUDA graphs" in caplog.text


def test_heads_that_the_kernels_cannot_take_keep_torchs_attention(on_gpu, caplog):
    runner = Runner(on_gpu(tiny.model(head_dim=24)))
    assert runner.paged and runner.gpu is None
    assert "heads of size 24" in caplog.text


def test_a_compiled_block_is_one_graph_that_serves_every_layer_and_size(on_gpu, monkeypatch):
    model, graphs = on_gpu(tiny.model("qwen3", num_hidden_layers=2)), []

    def counted(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(gpu, "WAYS", [{"captures": False, "compiles": True}])
    monkeypatch.setattr(
        torch, "compile", lambda each, **_: COMPILE(each, dynamic=True, fullgraph=True, backend=counted)
    )
    runner = Runner(model)
    with torch.inference_mode(), runner.session([80], 0.5) as session:
        session.step([Sequence(list(range(40)))], logits=True)
    assert runner.gpu.blocks
    assert sum("paged_attention" in graph.code for graph in graphs) == 1


def test_a_callers_settings_of_cublas_come_back(on_gpu, monkeypatch):
    matmul = torch.backends.cuda.matmul
    if not REAL:
        monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
        monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda library=None: None)
    before = matmul.allow_bf16_reduced_precision_reduction, torch.backends.cuda.preferred_blas_library()
    with cuda.unsplit_products(DEVICE):
        assert not matmul.allow_bf16_reduced_precision_reduction_split_k
    assert (matmul.allow_bf16_reduced_precision_reduction, torch.backends.cuda.preferred_blas_library()) == before
    assert matmul.allow_bf16_reduced_precision_reduction_split_k
