"""Rows as vLLM requests, stepped one pass at a time. A row that forks or goes back becomes a new request."""

import copy
import uuid
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from sophia_eval.engine.backend import Advance, Row
from sophia_eval.engine.sampling import Ask, Chosen
from sophia_eval.engine.vllm.start import greedy_without_end
from sophia_eval.errors import SophiaError
from sophia_eval.reasoning.states import Array
from sophia_eval.steering.policy import Patch
from sophia_eval.steering.request import Pooled

_NUMBERS = count()


class Driver:
    """A `Batch`. `layers` are the places of those to pool, among those that the worker reads."""

    def __init__(self, llm: Any, layers: list[int]) -> None:
        self._llm, self._layers = llm, layers
        self._calls: list[tuple[Any, ...]] = []
        self._running: dict[str, VllmRow] = {}
        self._settings = greedy_without_end()
        config = llm.llm_engine.vllm_config
        self.block: int = config.cache_config.block_size  # tokens that are cached together
        self._longest: int = config.model_config.max_model_len

    def open(self, tokens: list[int], pooled_from: int, steered: bool, expected: Sequence[int] = ()) -> "VllmRow":
        row = VllmRow(self, tokens, private=steered or bool(self._layers))
        self.tell("open", row.number, pooled_from, self._layers)
        return row

    def step(self, asks: Mapping[Any, Ask], advance: Advance) -> Mapping[Row, Chosen]:
        for row in [row for row in self._running.values() if row not in asks]:  # vLLM would go on with it
            self.withdraw(row)
        for row in asks:
            if row.request is None:
                self._submit(row)
        special = {row.number: ask for row, ask in asks.items() if not ask.is_plain}
        if special:
            self.tell("ask", special)
        self.flush()
        outputs = self._llm.llm_engine.step()
        answers = self.call("chosen") if special else {}
        chosen: dict[Row, Chosen] = {}
        for output in outputs:
            row, [token] = self._running[output.request_id], output.outputs[0].token_ids
            chosen[row] = answers[row.number] if row.number in special else Chosen([token] * len(asks[row].draws))
            advance(row.take(token))
            if output.finished:
                self.withdraw(row)
        return chosen

    def tell(self, *call: Any) -> None:
        """A method of the workers' ledger. Calls wait, and travel together."""
        self._calls.append(call)

    def call(self, *call: Any) -> Any:
        self.tell(*call)
        return self.flush()

    def flush(self) -> Any:
        calls, self._calls = self._calls, []
        return self._llm.collective_rpc("sophia_call", args=(calls,))[0] if calls else None

    def withdraw(self, row: "VllmRow") -> None:
        if row.request:
            ours, theirs = row.request
            self._llm.llm_engine.abort_request([ours])
            self.tell("unbind", theirs)
            del self._running[ours]
            row.request = None

    def close(self) -> None:
        """Also after an error, so that the next batch starts clean."""
        for row in list(self._running.values()):
            row.close()
        self.flush()

    def require_room(self, tokens: int) -> None:
        if tokens > self._longest:
            raise SophiaError(
                f"one sequence of {tokens} tokens does not fit in vLLM's cache of {self._longest}: "
                "lower the token budget, or raise tensor_parallel_size"
            )

    def _submit(self, row: "VllmRow") -> None:
        self.require_room(len(row.tokens) + 1)
        name = uuid.uuid4().hex
        prompt = {"prompt_token_ids": row.tokens[:]} | ({"cache_salt": row.salt} if row.salt else {})
        row.request = name, self._llm.llm_engine.add_request(name, prompt, self._settings)
        self._running[name] = row
        self.tell("bind", row.request[1], row.number)


class VllmRow:
    ready = False  # it is never read ahead

    def __init__(self, driver: Driver, tokens: list[int], private: bool) -> None:
        self.number, self.tokens = next(_NUMBERS), tokens
        # With a salt, vLLM's prefix cache serves a row only its own keys, which have its patches and were pooled.
        self.salt = uuid.uuid4().hex if private else ""
        self.request: tuple[str, str] | None = None  # its id as we gave it, and as the workers know it
        self._driver = driver
        self._patch: Patch | None = None  # of the last token
        self._sampled: int | None = None  # what vLLM goes on with
        self._given = len(tokens)

    def take(self, token: int) -> int:
        """Returns how many more of the given tokens are now read."""
        self._sampled, given, self._given = token, self._given, 0
        return given

    def fork(self) -> Row:
        twin = copy.copy(self)
        twin.number, twin.tokens, twin.request = next(_NUMBERS), self.tokens[:], None
        twin.salt = self.salt and uuid.uuid4().hex
        self._driver.tell("fork", self.number, twin.number)
        return twin

    def extend(self, keep: int, tokens: Sequence[int], patch: Patch | None) -> None:
        if (keep, *tokens) != (len(self.tokens), self._sampled):
            self._driver.withdraw(self)
            self._driver.tell("rewind", self.number, keep)
            self._patch = None
            if len(self.tokens) // self._driver.block > keep // self._driver.block:
                self.salt = self.salt and uuid.uuid4().hex  # a cached block holds tokens that were just dropped
        self.tokens[keep:] = tokens
        if patch is not self._patch:
            self._driver.tell("switch", self.number, len(self.tokens) - 1, patch)
            self._patch = patch

    def cut(self, position: int) -> None:
        self._driver.tell("cut", self.number, position)

    def mean(self, span: int, layer: int) -> Array:
        return self._driver.call("mean", self.number, span, layer)

    def pooled(self, layers: int) -> Pooled:
        return self._driver.call("pooled", self.number, layers)

    def close(self) -> None:
        self._driver.withdraw(self)
        self._driver.tell("close", self.number)
