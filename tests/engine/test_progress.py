import tiny

from sophia_eval.engine import decode
from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.progress import Progress
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.request import Request


def test_the_bar_counts_tokens_and_estimates_their_total_from_what_has_ended(capsys):
    with Progress("collect", [1000] * 10) as progress:
        progress.advance(1200)
        progress._bar.refresh()
        for _ in range(4):
            progress.end(unused=900)
    lines = capsys.readouterr().err.split("\r")
    assert any("1.20k of about 10.0k tokens, 0/10 responses" in line for line in lines)
    assert "1.20k of about 3.00k tokens, 4/10 responses" in lines[-1]
    assert "tokens/s" in lines[-1]


def test_every_token_that_is_read_or_written_is_counted_once():
    model, counted = tiny.model(), []
    requests = [Request(model.tokenizer.chat(text), 20, (Arm(), Arm("penalty"))) for text in ("?", "x" * 900)]
    results = list(decode.generate(SteeredGenerator(model).backend, None, requests, counted.append))
    assert sum(counted) == sum(len(each.prompt) for each in requests) + sum(each.generation.tokens for each in results)
