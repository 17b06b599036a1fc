"""What vLLM must show when it starts, so that it never steers wrongly, or not at all, in silence."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from sophia_eval.engine.model import Served
from sophia_eval.engine.sampling import Ask
from sophia_eval.engine.vllm.driver import Driver
from sophia_eval.errors import SophiaError
from sophia_eval.steering.arms import Sampling
from sophia_eval.steering.policy import Patch
from sophia_eval.steering.turn import Draw

_WEIGHED = Ask([Draw(Sampling())], weighs=True)


def prove_steering(llm: Any, model: Served, patched: Sequence[int], read: Sequence[int]) -> None:
    """In prefill and in decode, which take different graphs, a patch on any one layer must move its own row."""

    def refuse(why: str) -> SophiaError:
        return SophiaError(f"cannot steer {model.name} under vLLM, since {why}: use the native engine")

    text, width = model.tokenizer.encode("So we add 2 and 3.")[:6], model.config.hidden_size
    offsets = np.random.default_rng(0).standard_normal((1, width), np.float32) * np.float32(4 / width**0.5)
    patches = [None, *(Patch((layer,), offsets) for layer in patched), None]
    for decoding in (False, True):
        with closing(Driver(llm, list(range(len(read))))) as driver:
            rows = {driver.open(text[:], 0, steered=True): patch for patch in patches}
            try:
                plain, *steered, again = _log_probabilities(driver, rows, decoding)
            except KeyError:
                raise refuse("its logits do not pass through our hook") from None
            if any(abs(each - plain) <= 2 * abs(again - plain) for each in steered):
                raise refuse("a patch does not move its output")
            first, *others = llm.collective_rpc("sophia_norms")
            if not all(np.allclose(each, first, rtol=1e-3) for each in others):
                raise refuse("under tensor parallelism each device sees only a part of its residual stream")
            for row in rows:
                if read:
                    row.cut(len(text))
                    row.cut(len(row.tokens))
                    if not np.abs(row.pooled(len(read)).means[int(decoding)]).sum(-1).all():
                        raise refuse("its residuals cannot be read")
                row.close()


def _log_probabilities(driver: Driver, rows: dict[Any, Patch | None], decoding: bool) -> list[float]:
    """Of each row's likeliest token after its patched one, which ends the prompt or is the first that it writes."""
    unpatched, found = set(rows) if decoding else set(), dict[Any, float]()
    for row in rows.keys() - unpatched:
        row.extend(len(row.tokens) - 1, row.tokens[-1:], rows[row])
    while waiting := [row for row in rows if row not in found]:
        stepped: Any = driver.step(dict.fromkeys(waiting, _WEIGHED), lambda tokens: None)
        for row, chosen in stepped.items():
            if row in unpatched:
                unpatched.remove(row)
                row.extend(len(row.tokens), chosen.tokens, rows[row])
            else:
                found[row] = float(np.log(chosen.probability + 1e-30))
    return [found[row] for row in rows]
