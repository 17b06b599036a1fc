"""Exact invariants of the decode loop, on tiny random models."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import reference
import tiny
import torch

from sophia_eval.bank.recipes import Finish, Recipe
from sophia_eval.engine import paged
from sophia_eval.engine.controller import Policy
from sophia_eval.engine.load import Model
from sophia_eval.engine.reader import reading
from sophia_eval.engine.request import Arm, Request
from sophia_eval.engine.runner import Runner
from sophia_eval.engine.sampling import Sampling
from sophia_eval.errors import SophiaError
from sophia_eval.records import CONDITIONS
from sophia_eval.steps import StepRules

QUESTIONS = ["Two?", "A longer question. " * 9, "What is 3 + 4?", "x" * 70, "A longer question. " * 8 + "Or not?"]


def prepare(kind, **changes):
    target, embedder = tiny.model(kind, **changes), tiny.model(kind, seed=1, **changes)
    return SimpleNamespace(
        target=target, runner=Runner(target), embedder=Runner(embedder), bank=tiny.bank(target, embedder)
    )


@pytest.fixture(scope="module", params=["llama", "qwen3", "gemma4"])
def setup(request):
    made = prepare(request.param)
    assert made.runner.paged
    return made


@pytest.fixture(scope="module")
def llama():
    return prepare("llama")


def requests(setup, *arms, max_tokens=90, questions=QUESTIONS, rules=tiny.RULES):
    chat = setup.target.tokenizer.chat
    return [
        Request(chat(question), max_tokens, arms or (Arm(),), question, question, rules=rules) for question in questions
    ]


def run(setup, jobs, **options):
    return tiny.results(setup.runner, jobs, embedder=setup.embedder, **options)


def outcomes(results):
    return [(result.token_ids, result.generation) for result in results]


def generate(setup, job, **options):
    output = setup.target.network.generate(
        torch.tensor([job.prompt]), max_new_tokens=job.max_tokens, do_sample=False, **options
    )
    return output[0, len(job.prompt) :].tolist()


def all_arms(bank):
    return [Arm(Policy(recipe(bank), condition)) for recipe in (Recipe, Finish) for condition in CONDITIONS]


def test_greedy_and_alpha_zero_equal_generate(setup):
    jobs = requests(setup, Arm(), Arm(Policy(Recipe(setup.bank), alpha=0)))
    found = run(setup, jobs)
    expected = [generate(setup, job) for job in jobs]
    assert [result.token_ids for result in found[::2]] == expected
    assert [result.token_ids for result in found[1::2]] == expected
    assert sum(result.generation.steered_tokens for result in found[1::2]) > 20
    assert [result.generation.text for result in found[::2]] == [setup.target.tokenizer.decode(ids) for ids in expected]


@pytest.mark.parametrize(("condition", "sign"), [("sophia", 1), ("negative", -1)])
def test_steering_equals_the_naive_reference(setup, condition, sign):
    jobs = requests(
        setup, Arm(Policy(Recipe(setup.bank), condition)), questions=QUESTIONS[:3], rules=StepRules(plain_cap=999)
    )
    found = [(result.token_ids, result.generation.steered_tokens) for result in run(setup, jobs)]
    assert found == [reference.steer(setup.target, setup.embedder.model, setup.bank, job, sign) for job in jobs]
    assert [ids for ids, _ in found] != [generate(setup, job) for job in jobs]


def test_a_batch_of_shared_arms_equals_single_rows(setup):
    arms = all_arms(setup.bank)
    jobs = requests(setup, *arms, questions=QUESTIONS[:2], max_tokens=50)
    together = run(setup, jobs)
    alone = [run(setup, [replace(job, arms=(arm,))])[0] for job in jobs for arm in arms]
    assert [result.token_ids for result in together] == [result.token_ids for result in alone]
    assert outcomes(together[1::8]) == outcomes(alone[1::8])
    assert len({tuple(result.token_ids) for result in together}) > 8


def test_short_and_long_prompts_give_the_same_events_at_any_batch_size(llama):
    jobs = requests(llama, *all_arms(llama.bank)[3::4])
    assert (
        outcomes(run(llama, jobs, batch_size=1))
        == outcomes(run(llama, jobs, batch_size=2))
        == outcomes(run(llama, jobs))
    )


def test_rows_wait_when_memory_runs_short(setup, monkeypatch):
    jobs = requests(setup, *all_arms(setup.bank)[2:7])
    roomy = run(setup, jobs)
    monkeypatch.setattr(paged, "pages_that_fit", lambda layers, share: 13)
    monkeypatch.setattr(paged, "_PREFILL_TOKENS", 50)
    assert outcomes(run(setup, jobs)) == outcomes(roomy)


def test_one_row_that_cannot_fit_is_an_error(llama, monkeypatch):
    monkeypatch.setattr(paged, "pages_that_fit", lambda layers, share: 1)
    with pytest.raises(SophiaError, match="does not fit in free memory"):
        run(llama, requests(llama))


def test_conditions_cost_nothing_until_the_gate_fires(llama):
    counted = []
    with llama.target.blocks[0].register_forward_hook(lambda block, inputs, output: counted.append(output.shape[1])):
        run(llama, requests(llama))
        alone = sum(counted)
        never = replace(llama.bank, threshold=2.0)
        run(llama, requests(llama, *all_arms(never)[4:]))
    assert sum(counted) == 2 * alone


def test_cached_embedding_equals_one_full_pass(setup):
    steps = ["First of all", " Wait, " + "long " * 30, "So", " But then."]
    with reading(setup.embedder, 1) as reader:
        document = reader.document(reader.tokenizer.encode("Why?", special=True))
        for step in steps:
            document.add(reader.tokenizer.encode(step))
            reader.read([document])
    expected = reference.features(setup.embedder.model, "Why?", steps)
    np.testing.assert_allclose(torch.stack(document.tape.means), expected, atol=1e-4)


def test_text_past_the_window_is_read_after_the_question_again(llama):
    steps = ["a" * 30, "b" * 20, "c" * 25, "d" * 130]
    with reading(llama.embedder, 1, window=64) as reader:
        document = reader.document(reader.tokenizer.encode("Why?"))
        for step in steps:
            document.add(reader.tokenizer.encode(step))
        reader.read([document])
    model = llama.embedder.model
    long = (
        2 * 60 * reference.features(model, "Why?", ["d" * 60]) + 10 * reference.features(model, "Why?", ["d" * 10])
    ) / 130
    expected = [reference.features(model, "Why?", steps[:2]), reference.features(model, "Why?", steps[2:3]), long]
    np.testing.assert_allclose(torch.stack(document.tape.means), np.concatenate(expected), atol=1e-4)
    assert document.windows == 5


def test_recorded_residuals_are_the_blocks_outputs(setup):
    job = requests(setup, max_tokens=150, rules=StepRules(plain_cap=80))[1]
    [result] = run(setup, [job], record=(1, 3))
    _, outputs = reference.block_outputs(setup.target, job.prompt + result.token_ids, {})
    rows = torch.stack([outputs[1], outputs[3]], 1)[len(job.prompt) :]
    assert len(result.pieces) > 1
    for piece, first, mean in zip(result.pieces, result.firsts, result.means, strict=True):
        if piece.end > piece.start:
            np.testing.assert_allclose(first, rows[piece.start], atol=2e-3, rtol=1e-3)
            np.testing.assert_allclose(
                mean, torch.nn.functional.normalize(rows[piece.start : piece.end], dim=-1).mean(0), atol=1e-4
            )


def test_greedy_replay_gives_back_the_cached_step(setup):
    jobs = requests(setup, Arm(Policy(Recipe(setup.bank), "greedy")))
    whole = max(run(setup, jobs), key=lambda result: len(result.generation.steps))
    job = jobs[whole.request]
    closed = [piece for piece in whole.pieces[:-1] if piece.closes][:-1]
    replays = [replace(job, prefix=whole.token_ids[: piece.known_at], state=0, one_step=True) for piece in closed]
    assert len(replays) > 1
    for piece, result in zip(closed, run(setup, replays), strict=True):
        step, cached = result.generation.steps[-1], whole.generation.steps[piece.step + 1]
        assert result.token_ids == whole.token_ids[: len(result.token_ids)]
        assert len(result.generation.steps) == piece.step + 2
        assert step.overran == cached.overran
        assert step.overran or (step.start, step.end, step.state) == (cached.start, cached.end, cached.state)


def test_the_patch_comes_off_when_a_step_overruns(llama):
    made = [
        result.generation
        for result in run(
            llama, requests(llama, Arm(Policy(Recipe(llama.bank))), max_tokens=200, rules=StepRules(plain_cap=6))
        )
    ]
    assert any(step.steered and step.tokens > 15 for each in made for step in each.steps)
    assert all(each.steered_tokens <= 7 * sum(step.steered for step in each.steps) for each in made)


def test_the_model_is_as_it_was_after_an_error(setup):
    def state():
        networks = (setup.target.network, setup.embedder.model.network)
        parts = [part for network in networks for part in network.modules()]
        return [
            (len(part._forward_hooks), "forward" in vars(part)) for part in parts
        ], setup.target.decoder.config._attn_implementation

    class Failing(Recipe):
        def fires(self, history, open):
            assert state() != before
            raise KeyError("in the gate")

    before = state()
    with pytest.raises(KeyError, match="in the gate"):
        run(setup, requests(setup, Arm(Policy(Failing(setup.bank)))))
    assert state() == before


def test_repetition_penalty_equals_generate(llama):
    jobs = requests(llama, Arm(sampling=Sampling(repetition_penalty=1.3)))
    assert [result.token_ids for result in run(llama, jobs)] == [
        generate(llama, job, repetition_penalty=1.3) for job in jobs
    ]


def test_sampling_depends_on_the_seed_and_not_on_the_batch(llama):
    jobs = requests(
        llama,
        *(Arm(sampling=Sampling(1.0, top_p=0.9, seed=seed)) for seed in (1, 2)),
        Arm(sampling=Sampling(1.0, top_k=1)),
        max_tokens=30,
    )
    found = run(llama, jobs)
    assert outcomes(found) == outcomes(run(llama, jobs, batch_size=1))
    assert found[0].token_ids != found[1].token_ids
    assert found[2].token_ids == generate(llama, jobs[0])


def test_the_budget_fits_the_context_and_never_cuts_the_question(llama):
    [result] = run(llama, requests(llama, questions=["y" * 1010], max_tokens=5000))
    assert (result.generation.tokens, result.generation.ending) == (12, "budget")
    with pytest.raises(SophiaError, match="1102 tokens of a context of 1024"):
        run(llama, requests(llama, questions=["y" * 1100]))


@pytest.mark.parametrize(
    ("kind", "changes", "fast"),
    [
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 10}, True),
        ("gemma2", {"head_dim": 8, "sliding_window": 10, "attn_implementation": "eager"}, False),
        ("bloom", {}, False),
        ("mamba", {}, False),
    ],
)
def test_other_architectures_are_steered_too(kind, changes, fast):
    other = prepare(kind, **changes)
    jobs = requests(other, Arm(), Arm(Policy(Recipe(other.bank), alpha=3.0)), questions=QUESTIONS[:1], max_tokens=30)
    plain, _ = run(other, jobs)
    assert other.runner.paged == fast
    assert plain.token_ids == generate(other, jobs[0])
    plain, steered = run(other, [replace(jobs[0], prefix=plain.token_ids[:3], state=0)])
    assert plain.token_ids != steered.token_ids


def test_bfloat16_takes_the_fast_path_and_steers():
    half = prepare("qwen3", initializer_range=0.1)
    half.runner = Runner(Model(half.target.network.bfloat16(), half.target.tokenizer, "half"))
    job = replace(requests(half, Arm(), Arm(Policy(Finish(half.bank), alpha=1.0)), max_tokens=20)[0], prefix=[1, 2])
    plain, steered = run(half, [job])
    assert half.runner.paged
    assert plain.token_ids != steered.token_ids


def test_a_model_that_cannot_be_steered_is_refused_by_name():
    with pytest.raises(SophiaError, match=r"cannot steer tiny-bert.*BertLMHeadModel"):
        Runner(tiny.model("bert"))


def test_a_decode_step_is_one_graph(llama, monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda network, **options: compile(
            network, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, **options
        ),
    )
    jobs = requests(llama, Arm(Policy(Recipe(llama.bank))), max_tokens=40)
    compiled = tiny.results(Runner(llama.target, compile=True), jobs, embedder=llama.embedder)
    assert outcomes(compiled) == outcomes(run(llama, jobs))
    assert 0 < len(graphs) < 8
