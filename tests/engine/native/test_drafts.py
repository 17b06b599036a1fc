"""Drafts save passes, running ahead hides the host's work, and neither changes anything else."""

from dataclasses import replace

import numpy as np
import pytest
import tiny

from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.native import drafts, paged
from sophia_eval.engine.native.runner import Runner
from sophia_eval.steering.arms import CONDITIONS, Arm
from sophia_eval.steering.request import Request
from sophia_eval.steering.rollout import Rollout

RECIPES = ("paper", "advance", "global", "finish", "conclude", "seal", "gguf")
OTHERS = (
    *(Arm("finish", "cut"), Arm("nowait"), Arm.parse("budget:30"), Arm("goto", settings={"target": 1})),
    *(Arm("sampling"), Arm("penalty")),
)
TRIALS = (Arm("deer"), Arm.parse("deer:0.05"), Arm.parse("settle@alpha=0.5@spacing=12@spacing_at_doubts=30@share=1"))


def decoded(generator, requests):
    """The results, and how many passes they took."""
    passes = []
    with generator.model.blocks[0].register_forward_hook(lambda *_: passes.append(1)):
        return tiny.results(generator, requests), len(passes)


def run_ahead(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(Runner, "drafts", False)
    monkeypatch.setattr(Runner, "runs_ahead", True)


@pytest.mark.parametrize(
    ("kind", "pages", "record"), [("llama", 999, ()), ("llama", 12, (1, 3)), ("gemma4", 999, (2,))]
)
def test_drafting_and_running_ahead_change_no_token_step_or_event_under_any_recipe(monkeypatch, kind, pages, record):
    words = tiny.tokenizer(phrases=[*tiny.PHRASES, *(f"{stop}\n\n" for stop in "abcdefghijklmnop")])
    target, embedder = tiny.model(kind, words=words), tiny.model(kind, seed=1, words=words)
    generator, bank = SteeredGenerator(target, embedder), tiny.every_recipe(target, embedder)
    groups = [tuple(Arm(recipe, condition) for condition in CONDITIONS) for recipe in RECIPES] + [
        OTHERS if record else OTHERS + TRIALS
    ]
    requests = [
        Request(target.tokenizer.chat("Two? " * 8), 100, (arm,), bank, "Two?", "two", record=record)
        for arms in groups
        for arm in arms
    ]
    monkeypatch.setattr(paged, "pages_that_fit", lambda layers, share: pages)
    monkeypatch.setattr(drafts, "LONGEST", 0)
    plain, slow = decoded(generator, requests)
    assert all(any(each.generation.steered_tokens for each in plain[4 * at : 4 * at + 4]) for at in range(len(RECIPES)))

    # Every guess is drafted, right or wrong. Alone, an arm expects its own text; in a group, that of its last arm.
    monkeypatch.setattr(drafts.Odds, "worth_drafting", lambda *_: 9)
    alone = [replace(request, expected=each.token_ids) for request, each in zip(requests, plain, strict=True)]
    by_arm = {request.arms[0]: request for request in alone}
    together = [replace(by_arm[arms[-1]], arms=arms) for arms in groups]
    (first, fast), (second, _) = (decoded(generator, jobs) for jobs in (alone, together))
    assert fast < 0.7 * slow
    run_ahead(monkeypatch)
    ahead = [tiny.results(generator, jobs) for jobs in (requests, together)]
    for expected, *found in zip(plain, first, second, *ahead, strict=True):
        for each in found:
            assert (each.token_ids, each.pieces, each.generation) == (
                expected.token_ids,
                expected.pieces,
                expected.generation,
            )
            if record:
                np.testing.assert_allclose(each.residuals.means, expected.residuals.means, atol=1e-4)


def test_a_loop_takes_few_passes_and_ends_at_its_budget():
    target = tiny.scripted(tiny.tokenizer(), {"<model>": "a", "a": "b", "b": "c", "c": "a"})
    [made], passes = decoded(SteeredGenerator(target), [Request(target.tokenizer.chat("?"), 5000)])
    assert made.generation.text == ("abc" * 400)[:1021]
    assert passes < 60


def test_a_token_is_on_its_way_through_the_model_before_the_host_looks_at_it(monkeypatch):
    target = tiny.scripted(tiny.tokenizer(), {"<model>": "a", "a": "b", "b": "c", "c": "a"})
    generator, events, push = SteeredGenerator(target), [], Rollout.push
    run_ahead(monkeypatch)
    monkeypatch.setattr(Rollout, "push", lambda *arguments: events.append("look") or push(*arguments))
    with target.blocks[0].register_forward_hook(lambda *_: events.append("pass")):
        [made] = tiny.results(generator, [Request(target.tokenizer.chat("?"), 4)])
    assert made.generation.text == "abca"
    assert events == ["pass", *["pass", "look"] * 3, "look"]


def followed(tokens, **options):
    drafter = drafts.Drafter(drafts.Odds(), [], **options)
    drafter.extend(0, tokens)
    return drafter


def test_a_draft_comes_from_the_past_a_sibling_or_the_expected_text():
    text = list(range(100))
    assert followed(text + text[:50]).draft(rows=1, room=3) == [50, 51, 52]
    assert followed(text[:50], expected=text).draft(rows=1, room=3) == [50, 51, 52]
    behind = followed(text[:10])
    behind.fork().extend(10, text[10:])
    behind.extend(10, text[10:50])
    assert behind.draft(rows=1, room=3) == [50, 51, 52]


def test_a_doubtful_guess_is_drafted_only_among_few_rows():
    drafter = followed([*np.random.default_rng(0).integers(3, size=600).tolist(), 7, 8, 9, 7, 8])
    assert drafter.draft(rows=1, room=50)[0] == 9
    assert not drafter.draft(rows=32, room=50)


def test_trials_that_are_taken_back_leave_the_text_and_its_states_as_they_were():
    target = tiny.model()
    generator, bank = SteeredGenerator(target), tiny.every_recipe(target, target)
    unsure = Arm.parse("settle@alpha=0@confidence=1@spacing=8@share=1")
    request = Request(target.tokenizer.chat("x y z"), 400, (unsure.under("greedy"), unsure), bank)
    plain, tried = tiny.results(generator, [request])
    steps = len(tried.generation.steps) - 2
    assert (steps > 3, tried.generation.tokens > len(tried.token_ids) + 50) == (True, True)
    assert tried.pieces[:steps] == plain.pieces[:steps]
    assert tried.token_ids[: tried.pieces[steps].start] == plain.token_ids[: plain.pieces[steps].start]
    assert [each.state for each in tried.generation.steps[:steps]] == [
        each.state for each in plain.generation.steps[:steps]
    ]
