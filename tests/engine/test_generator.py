"""The Python interface."""

import pytest
import tiny

from sophia_eval.engine.generator import SteeredGenerator, Steering
from sophia_eval.engine.vllm import options
from sophia_eval.errors import SophiaError
from sophia_eval.steering.arms import Sampling


@pytest.fixture(scope="module")
def ask():
    model = tiny.model()
    generator = SteeredGenerator(model.network, tokenizer=model.tokenizer.backend)
    settings = {"bank": tiny.bank(model, model), "steering": Steering("finish"), "max_tokens": 40}
    return lambda *arguments, **options: generator.generate(*arguments, **settings | options)


def test_a_string_a_chat_and_lists_of_them_are_the_same_question(ask):
    chat = [{"role": "user", "content": "Why?"}]
    assert [ask("Why?")] * 2 == [ask(chat)] * 2 == ask(["Why?", chat])
    assert ask("Why?") != ask("Why?", "starter")
    assert ask([{"role": "system", "content": "Be brief."}, *chat]) != ask(chat)
    with pytest.raises(SophiaError, match="one from the user"):
        ask([{"text": "Why?"}])


def test_sampling_is_seeded_and_a_repeated_question_gets_another_sample(ask):
    first, second = ask(["Why?"] * 2, sampling=Sampling(1.0))
    assert first == ask("Why?", sampling=Sampling(1.0)) != second
    assert first != ask("Why?", sampling=Sampling(1.0, seed=1))


def test_a_bank_of_another_dataset_needs_transfer(ask):
    with pytest.raises(SophiaError, match="transfer=True"):
        ask("Why?", "aqua")
    assert ask("Why?", "aqua", transfer=True).tokens


@pytest.mark.parametrize("version", ["0.31.2", "0.37.0rc1", "1.0.0"])
def test_a_release_of_vllm_that_we_do_not_know_is_refused_by_name(version):
    options.check_release("0.36.1+cu130")
    with pytest.raises(SophiaError, match=f"under vLLM {version}"):
        options.check_release(version)
