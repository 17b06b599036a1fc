"""Exact invariants of the decode loop, on tiny random models."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import reference
import tiny
import torch

from sophia_eval.bank.recipes import Recipe
from sophia_eval.bank.store import Fitted
from sophia_eval.engine.backend import Document
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.native import paged
from sophia_eval.engine.native.reader import open_reader
from sophia_eval.errors import SophiaError
from sophia_eval.reasoning.steps import StepRules
from sophia_eval.steering.arms import CONDITIONS, Arm, Sampling
from sophia_eval.steering.request import Request

QUESTIONS = ["Two?", "A longer question. " * 9, "What is 3 + 4?", "x" * 70, "A longer question. " * 8 + "Or not?"]


def prepare(kind, **changes):
    target, embedder = tiny.model(kind, **changes), tiny.model(kind, seed=1, **changes)
    generator = SteeredGenerator(target, embedder)
    return SimpleNamespace(target=target, embedder=embedder, generator=generator, bank=tiny.bank(target, embedder))


@pytest.fixture(scope="module", params=["llama", "qwen3", "gemma4"])
def setup(request):
    made = prepare(request.param)
    assert made.generator.backend.runner.paged
    return made


@pytest.fixture(scope="module")
def llama():
    return prepare("llama")


def requests(setup, *arms, max_tokens=90, questions=QUESTIONS, bank=None, **rules):
    bank = replace(bank or setup.bank, rules=StepRules(**rules) if rules else tiny.RULES)
    chat = setup.target.tokenizer.chat
    return [Request(chat(question), max_tokens, arms or (Arm(),), bank, question, question) for question in questions]


def run(setup, jobs, **options):
    return tiny.results(SteeredGenerator(setup.target, setup.embedder, **options) if options else setup.generator, jobs)


def outcomes(results):
    return [(result.token_ids, result.generation) for result in results]


def generate(setup, job, **options):
    tokens = torch.tensor([job.prompt])
    output = setup.target.network.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=job.max_tokens, do_sample=False, **options
    )
    return output[0, len(job.prompt) :].tolist()


def all_arms(recipes=("paper", "finish")):
    return [Arm(recipe, condition) for recipe in recipes for condition in CONDITIONS]


def test_greedy_and_alpha_zero_equal_generate(setup):
    jobs = requests(setup, Arm(), Arm("paper", settings={"alpha": 0}))
    found = run(setup, jobs)
    expected = [generate(setup, job) for job in jobs]
    assert [result.token_ids for result in found[::2]] == expected
    assert [result.token_ids for result in found[1::2]] == expected
    assert sum(result.generation.steered_tokens for result in found[1::2]) > 20
    assert [result.generation.text for result in found[::2]] == [setup.target.tokenizer.decode(ids) for ids in expected]


@pytest.mark.parametrize("recipe", ["paper", "finish"])
@pytest.mark.parametrize(("condition", "sign"), [("sophia", 1), ("negative", -1)])
def test_steering_equals_the_naive_reference(setup, recipe, condition, sign):
    rules = {"plain_piece": 9, "plain_cap": 9, "fewest_distinct": 0}
    jobs = requests(setup, Arm(recipe, condition), questions=QUESTIONS[:3], max_tokens=70, **rules)
    found = [(result.token_ids, result.generation.steered_tokens) for result in run(setup, jobs)]
    expected = [reference.steer(setup.target, setup.embedder, job.bank, job, recipe, sign) for job in jobs]
    assert found == [each[:2] for each in expected]
    assert sum(overruns for *_, overruns in expected)
    assert [ids for ids, _ in found] != [generate(setup, job) for job in jobs]


@pytest.mark.parametrize("recipe", ["paper", "finish"])
def test_a_batch_of_shared_arms_equals_single_rows(setup, recipe):
    arms = [*all_arms([recipe]), Arm(recipe, "cut")]
    jobs = requests(setup, *arms, questions=QUESTIONS[:2], max_tokens=70)
    together = run(setup, jobs)
    alone = [run(setup, [replace(job, arms=(arm,))])[0] for job in jobs for arm in arms]
    assert outcomes(together) == outcomes(alone)
    assert len({tuple(result.token_ids) for result in together}) > 4


def test_two_recipes_on_one_line_keep_their_own_gates(llama):
    def gates(results):
        return [(each.token_ids, [(step.fired, step.steered) for step in each.generation.steps]) for each in results]

    [job] = requests(llama, *all_arms(), questions=QUESTIONS[:1])
    assert gates(run(llama, [job])) == gates(run(llama, [replace(job, arms=(arm,)) for arm in job.arms]))


def test_cut_goes_on_from_the_kept_text_as_a_fresh_prompt_would(setup):
    jobs = requests(setup, Arm("finish", "cut"), Arm(), max_tokens=140)
    cue, compared = setup.target.tokenizer.encode("\n\nThe final answer is \\boxed{"), 0
    for result in run(setup, jobs)[::2]:
        end = result.pieces[-1].end + len(cue)
        if result.token_ids[end - len(cue) : end] == cue:
            fresh = replace(jobs[0], prompt=jobs[result.request].prompt + result.token_ids[:end], max_tokens=32)
            assert result.token_ids[end:] == generate(setup, fresh)[: len(result.token_ids) - end]
            compared += 1
    assert compared


def test_short_and_long_prompts_give_the_same_events_at_any_batch_size(llama):
    jobs = requests(llama, *all_arms()[3::4])
    assert (
        outcomes(run(llama, jobs, batch_size=1))
        == outcomes(run(llama, jobs, batch_size=2))
        == outcomes(run(llama, jobs))
    )


def test_rows_wait_when_memory_runs_short(setup, monkeypatch):
    jobs = requests(setup, *all_arms()[2:7])
    roomy = run(setup, jobs)
    monkeypatch.setattr(paged, "pages_that_fit", lambda layers, share: 13)
    monkeypatch.setattr(paged, "PREFILL_TOKENS", 50)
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
        never = tiny.bank(llama.target, llama.embedder, threshold=2.0)
        run(llama, requests(llama, *all_arms(["finish"]), bank=never))
    assert sum(counted) == 2 * alone


def test_cached_embedding_equals_one_full_pass(setup):
    steps = ["First of all", " Wait, " + "long " * 30, "So", " But then."]
    with torch.inference_mode(), open_reader(setup.generator.embedder(setup.bank).runner, 1, 0.25) as reader:
        text = reader.begin(reader.tokenizer.encode("Why?", special=True))
        for step in steps:
            text.add(reader.tokenizer.encode(step))
            reader.read([text])
    np.testing.assert_allclose(text.pooler.pooled().means, reference.features(setup.embedder, "Why?", steps), atol=1e-4)


def test_text_past_the_window_is_read_after_the_question_again(llama):
    steps, model, counted = ["a" * 30, "b" * 20, "c" * 25, "d" * 130], llama.embedder, []
    document = Document(model.tokenizer.encode("Why?"), list(map(model.tokenizer.encode, steps)))
    [pooled] = llama.generator.embedder(llama.bank).pool([document], (), 64, counted.append)
    long = (
        2 * 60 * reference.features(model, "Why?", ["d" * 60]) + 10 * reference.features(model, "Why?", ["d" * 10])
    ) / 130
    expected = [reference.features(model, "Why?", steps[:2]), reference.features(model, "Why?", steps[2:3]), long]
    np.testing.assert_allclose(pooled.means, np.concatenate(expected), atol=1e-4)
    assert (pooled.windows, sum(counted)) == (5, 205)


def test_recorded_residuals_are_the_blocks_outputs(setup):
    job = requests(setup, max_tokens=150, plain_piece=80)[1]
    [result] = run(setup, [replace(job, record=(1, 3))])
    _, outputs = reference.block_outputs(setup.target, job.prompt + result.token_ids, {})
    rows = torch.stack([outputs[1], outputs[3]], 1)[len(job.prompt) :]
    assert len(result.pieces) > 1
    pooled = result.residuals
    for piece, first, last, mean in zip(result.pieces, pooled.firsts, pooled.lasts, pooled.means, strict=True):
        if piece.end > piece.start:
            np.testing.assert_allclose(last, rows[piece.end - 1], atol=2e-3, rtol=1e-3)
            np.testing.assert_allclose(first, rows[piece.start], atol=2e-3, rtol=1e-3)
            np.testing.assert_allclose(
                mean, torch.nn.functional.normalize(rows[piece.start : piece.end], dim=-1).mean(0), atol=1e-4
            )


def test_greedy_replay_gives_back_the_cached_step(setup):
    jobs = requests(setup, Arm("paper", "greedy"))
    whole = max(run(setup, jobs), key=lambda result: len(result.generation.steps))
    job = replace(jobs[whole.request], max_tokens=200)
    closed = [piece for piece in whole.pieces[:-1] if piece.closes][:-1]
    replays = [
        replace(job, prefix=whole.token_ids[: piece.known_at], fires=True, state=0, one_step=True) for piece in closed
    ]
    assert len(replays) > 1
    for piece, result in zip(closed, run(setup, replays), strict=True):
        step, cached = result.generation.steps[-1], whole.generation.steps[piece.step + 1]
        assert result.token_ids == whole.token_ids[: len(result.token_ids)]
        assert len(result.generation.steps) == piece.step + 2
        assert step.overran == cached.overran
        assert step.overran or (step.end, step.tokens) == (cached.end, cached.tokens)


def test_the_patch_comes_off_when_a_step_overruns(llama):
    made = [
        result.generation
        for result in run(llama, requests(llama, Arm("paper"), max_tokens=200, plain_piece=6, plain_cap=6))
    ]
    assert any(step.steered and step.tokens > 15 for each in made for step in each.steps)
    assert all(each.steered_tokens <= 7 * sum(step.steered for step in each.steps) for each in made)


class Failing(Recipe):
    def fires(self, history, open):
        raise KeyError(state_of(*Failing.watched))


def state_of(*models):
    parts = [part for model in models for part in model.network.modules()]
    layers = [(len(part._forward_hooks), "forward" in vars(part), part.training) for part in parts]
    return layers, [model.decoder.config._attn_implementation for model in models]


def test_the_model_is_as_it_was_after_an_error(setup):
    Failing.watched = setup.target, setup.embedder
    setup.target.network.train()
    before = state_of(*Failing.watched)
    with pytest.raises(KeyError) as caught:
        run(setup, requests(setup, Arm(f"{__name__}:Failing")))
    after = state_of(*Failing.watched)
    setup.target.network.eval()
    assert caught.value.args[0] != before == after


def test_repetition_penalty_equals_generate(llama):
    jobs = requests(llama, Arm.parse("penalty:1.3"))
    assert [result.token_ids for result in run(llama, jobs)] == [
        generate(llama, job, repetition_penalty=1.3) for job in jobs
    ]


def test_sampling_depends_on_the_seed_and_not_on_the_batch(llama):
    ways = [*(Sampling(1.0, top_p=0.9, seed=seed) for seed in (1, 2)), Sampling(1.0, top_k=1)]
    jobs = [replace(job, sampling=each) for job in requests(llama, max_tokens=30) for each in ways]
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
    jobs = requests(other, Arm(), Arm("paper", settings={"alpha": 3.0}), questions=QUESTIONS[:1], max_tokens=30)
    plain, _ = run(other, jobs)
    assert other.generator.backend.runner.paged == fast
    assert plain.token_ids == generate(other, jobs[0])
    plain, steered = run(other, [replace(jobs[0], prefix=plain.token_ids[:3], fires=True, state=0)])
    assert plain.token_ids != steered.token_ids


def test_trial_answers_that_deer_drops_leave_no_trace_but_their_cost(setup):
    greedy, tried = (
        run(setup, requests(setup, arm, max_tokens=budget, questions=QUESTIONS[:3]))
        for arm, budget in ((Arm(), 60), (Arm("deer"), 560))
    )
    assert [each.token_ids[:60] for each in tried] == [each.token_ids for each in greedy]
    assert any(each.generation.tokens > len(each.token_ids) + 20 for each in tried)


def test_an_unscaled_patch_is_added_as_it_is(llama):
    vector = np.random.default_rng(0).standard_normal((1, tiny.WIDTH), np.float32)
    bank = replace(llama.bank, layers=(2,), recipes={"gguf": Fitted(3.0, {"gguf": vector})})
    [job] = requests(llama, Arm("gguf"), bank=bank, questions=QUESTIONS[:1], max_tokens=30)
    [found], plain = run(llama, [job]), generate(llama, job)

    def add(block, inputs, hidden):
        return hidden + 3 * torch.from_numpy(vector) * (hidden.shape[1] == 1)

    with llama.target.blocks[2].register_forward_hook(add):
        assert found.token_ids == generate(llama, job) != plain


def test_bfloat16_takes_the_fast_path_and_steers():
    half = prepare("qwen3", initializer_range=0.1)
    half.target.network.bfloat16()
    half.generator = SteeredGenerator(half.target)
    job = replace(
        requests(half, Arm(), Arm("finish", settings={"alpha": 1.0}), max_tokens=20)[0], prefix=[1, 2], fires=True
    )
    plain, steered = run(half, [job])
    assert half.generator.backend.runner.paged
    assert plain.token_ids != steered.token_ids


def test_a_model_that_cannot_be_steered_is_refused_by_name():
    with pytest.raises(SophiaError, match=r"cannot steer tiny-bert.*BertLMHeadModel"):
        SteeredGenerator(tiny.model("bert"))


def test_a_decode_step_is_one_graph(llama, monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda network, **options: compile(
            network, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, **options
        ),
    )
    jobs = requests(llama, Arm("paper"), max_tokens=40)
    generator = SteeredGenerator(llama.target, llama.embedder, compile=True)
    tiny.results(generator, requests(llama, max_tokens=5))  # first with no hook
    compiled = tiny.results(generator, jobs)
    assert outcomes(compiled) == outcomes(run(llama, jobs))
    assert 0 < len(graphs) < 8


def test_prompts_that_start_alike_read_their_common_start_once():
    model, read = tiny.model(), []
    generator = SteeredGenerator(model)
    model.blocks[0].register_forward_hook(lambda _, __, out: read.append(out.shape[1]))
    text = [3 + at % 200 for at in range(700)]
    tiny.results(generator, [Request(text[:length], 8) for length in (100, 300, 500, 700)])
    assert 700 < sum(read) < 800
