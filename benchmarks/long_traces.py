"""Where the time goes as traces grow tenfold, on a small random model. See docs/performance.md."""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from synthetic import random_bank, random_model, random_questions
from tabulate import tabulate

from sophia_eval.engine.generator import SteeredGenerator, Steering
from sophia_eval.engine.line import Line
from sophia_eval.engine.native.attention import Pass
from sophia_eval.engine.native.cpu.attention import InPlace

# The controller is all that a row does between passes: text, segmentation, pooling, gate and patch.
PARTS = {
    "attention": [(Pass, "__init__"), (InPlace, "__call__")],
    "controller": [(Line, name) for name in ("ask", "push", "decide", "follow")],
}


def timed(function: Callable, spent: Counter, part: str) -> Callable:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        spent[part] += time.perf_counter() - start
        return result

    return wrapper


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--questions", type=int, default=4)
    options = parser.parse_args()
    target, embedder = random_model("small"), random_model("small", seed=1)
    generator, bank, rows = SteeredGenerator(target, embedder), random_bank(target, embedder), []
    generator.embedder(bank)
    for recipe in ("paper", "finish"):
        for tokens in (options.tokens, 10 * options.tokens):
            spent: Counter = Counter()
            with ExitStack() as scope:
                for part, methods in PARTS.items():
                    for owner, name in methods:
                        scope.enter_context(patch.object(owner, name, timed(getattr(owner, name), spent, part)))
                questions = random_questions(options.questions)
                made = timed(generator.generate, spent, "all")(
                    questions, "gsm8k", bank, "sophia", Steering(recipe), tokens
                )
            parts = [spent["attention"], spent["controller"], spent["all"] - spent["attention"] - spent["controller"]]
            count = sum(each.tokens for each in made)
            rows.append(
                [recipe, tokens, *(1e3 * part / count for part in parts), f"{spent['controller'] / spent['all']:.1%}"]
            )
    columns = ["Recipe", "Tokens", "Attention, ms a token", "Controller", "The rest", "Controller's share"]
    print(tabulate(rows, columns, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
