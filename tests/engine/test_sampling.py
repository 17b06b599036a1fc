import numpy as np
import pytest
import tiny
import torch

from sophia_eval.engine.sampling import Ask, choose
from sophia_eval.steering.arms import Sampling
from sophia_eval.steering.turn import Draw


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.8},
        {"min_p": 0.1},
        {"top_k": 5},
        {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.5},
    ],
)
def test_tokens_are_drawn_with_the_probabilities_of_generate(settings):
    network, context, settings = (
        tiny.model().network,
        list(range(0, 250, 2)),
        {"temperature": 1.0, "top_k": 0} | settings,
    )
    made = network.generate(
        torch.tensor([context]),
        max_new_tokens=1,
        do_sample=True,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    expected = made.scores[0][0].softmax(-1).numpy()
    draws = [Draw(Sampling(**settings), chance=(number + 0.5) / 2000) for number in range(2000)]
    logits = made.logits[0][0]
    tokens = choose([logits, -logits], [Ask(draws, used=np.array(context)), Ask(draws[:1], used=np.array([1]))])[
        0
    ].tokens
    np.testing.assert_allclose(np.bincount(tokens, minlength=len(expected)) / 2000, expected, atol=1 / 2000)
    assert 1 < len(set(tokens)) == (expected > 0).sum() < 100
