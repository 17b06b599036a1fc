"""The general path: one sequence a pass, in the model's own cache. For models that the paged one cannot serve."""

import inspect

import torch

from sophia_eval.engine.model import Model
from sophia_eval.engine.native.sequence import Passed, Sequence
from sophia_eval.engine.patching import Taps

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Serial:
    def __init__(self, model: Model, taps: Taps) -> None:
        self._model = model
        self.taps = taps

    def release(self, sequence: Sequence) -> None:
        sequence.memory, sequence.cached = None, 0

    def shorten(self, sequence: Sequence, length: int) -> None:
        self.release(sequence)  # a recurrent cache cannot go back

    def room_for(self, sequences: list[Sequence]) -> int:
        return len(sequences)

    def fork(self, sequence: Sequence) -> Sequence:
        return sequence.twin()

    def step(self, sequences: list[Sequence], logits: bool) -> Passed:
        """Only the oldest sequence runs, so only its cache takes memory."""
        sequence = sequences[0]
        count = (
            1 if sequence.cached else min(sequence.unread, self.taps.tokens)
        )  # recurrent caches go on one token at a time
        positions = range(sequence.cached, sequence.cached + count)
        network = self._model.network if logits else self._model.decoder
        parameters = inspect.signature(network.forward).parameters
        inputs = {next(name for name in _CACHE_NAMES if name in parameters): sequence.memory}
        if logits and "logits_to_keep" in parameters:  # as an index, because with a count some layers skip tokens
            inputs["logits_to_keep"] = [count - 1]
        self.taps.stage([sequence.patches.get(at) for at in positions])
        tokens = torch.tensor([[sequence.tokens[at] for at in positions]], device=self._model.device)
        with self.taps.active():
            output = network(input_ids=tokens, use_cache=True, **inputs)
        sequence.memory = next(output[name] for name in _CACHE_NAMES if name in output)
        sequence.cached += count
        values = output.logits[:, -1] if logits else output[0][0]
        return Passed(
            [sequence], [count], values, [len(values)], self.taps.residuals(count) if self.taps.read else None
        )
