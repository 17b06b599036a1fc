"""Feeding sequences to a model, through the fastest cache that gives the model's own outputs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sophia_eval.engine.model import Model
from sophia_eval.engine.native.paged import Paged, paged_attention, survey
from sophia_eval.engine.native.pages import LayerShape
from sophia_eval.engine.native.residual import Residuals
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.engine.native.serial import Serial
from sophia_eval.errors import SophiaError, first_line

logger = logging.getLogger(__name__)

# Not cuDNN's, which builds a plan for each new shape. Nearly every pass has one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class PassOutput:
    """What one pass gave for one sequence."""

    sequence: Sequence
    start: int  # the first position read
    values: Tensor  # the logits of the last token and of any draft after it, or every token's final hidden state
    residuals: Tensor | None  # [token, layer read, width]


class Session:
    """A model with its cache and hooks in place."""

    def __init__(self, cache: Paged | Serial) -> None:
        self._cache = cache
        self.fork = cache.fork
        self.release = cache.release
        self.room_for = cache.room_for
        self._shorten = cache.shorten

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Drop the tokens past this length, if there are any."""
        if length < len(sequence.tokens):
            del sequence.tokens[length:]
            sequence.patches = {at: patch for at, patch in sequence.patches.items() if at < length}
            self._shorten(sequence, length)

    def step(self, sequences: list[Sequence], logits: bool) -> list[PassOutput]:
        """One pass over as many of the sequences' unread tokens as fit. The others wait, in their order."""
        work, outputs, residuals = self._cache.step(sequences, logits)
        counts = [count for _, count in work]
        layers = [None] * len(work) if residuals is None else residuals.split(counts)
        passed = [
            PassOutput(each, each.cached, out, rows) for (each, _), out, rows in zip(work, outputs, layers, strict=True)
        ]
        for each, count in work:
            each.cached, each.draft = each.cached + count, []
        return passed


class Runner:
    """Prepares a model once, and opens sessions on it."""

    def __init__(self, model: Model, compile: bool = False) -> None:
        self.model = model
        self._compiled = torch.compile(model.network, dynamic=True) if compile else None
        self._faster = None
        if model.device.type == "cpu" and not compile:
            from sophia_eval.engine.native.cpu.blocks import FasterParts

            self._faster = FasterParts(model)
        self._layers: list[LayerShape] | None = None
        try:
            with torch.inference_mode(), model.evaluating():
                self._layers = survey(model)
            self._check()
        except Exception as reason:  # an unknown architecture can fail in any way
            self._layers, self._faster = None, None
            try:
                self._check()
            except Exception as error:
                kind = type(model.network).__name__
                raise SophiaError(
                    f"cannot steer {model.name} ({kind}: {first_line(error)}): use another model"
                ) from error
            logger.warning(
                "%s is decoded one row at a time (%s): engine=vllm is faster", model.name, first_line(reason)
            )

    @property
    def paged(self) -> bool:
        return self._layers is not None

    @property
    def on_own_loops(self) -> bool:
        """Whether it runs on the loops of `fused`. Only they make drafts cheap: many short spans in one call."""
        return self._layers is not None and all(each.float32_on_cpu for each in self._layers) and self._compiled is None

    @property
    def bytes_a_token(self) -> int:
        return sum(layer.bytes_a_token for layer in self._layers or ())

    @contextmanager
    def session(self, residuals: Residuals, lengths: list[int], share: float, eager: bool = False) -> Iterator[Session]:
        """`lengths` are the most that may be cached at once, and `share` is the part of free memory to stay within."""
        with ExitStack() as scope:
            scope.enter_context(self.model.evaluating())
            if self._faster:
                scope.enter_context(self._faster.lent(fuse=self.on_own_loops))
            scope.enter_context(residuals.hooked())
            scope.enter_context(sdpa_kernel(_ATTENTION_KERNELS))
            if self._layers is None:
                yield Session(Serial(self.model, residuals))
                return
            scope.enter_context(paged_attention(self.model))
            paged = Paged(self.model, self._layers, residuals, lengths, share)
            if self._compiled is not None and not eager:
                paged.network = self._compiled
            yield Session(paged)

    def _check(self) -> None:
        """Two sequences, prefilled and then decoded, must give the logits of the model's own forward."""
        model = self.model
        # Ordinary words: on control tokens, half-precision rounding alone can move the logits past the tolerance.
        texts = [model.tokenizer.encode(text)[:size] for text, size in (("So we add 2 and 3.", 5), ("Then it is", 3))]
        with torch.inference_mode(), model.evaluating():
            expected = [
                model.network(torch.tensor([text], device=model.device)).logits[0, -1].float() for text in texts
            ]
        sequences = [Sequence(text[:-1]) for text in texts]
        found: dict[Sequence, PassOutput] = {}
        residuals = Residuals(model, read=[len(model.blocks) - 1])
        with torch.inference_mode(), self.session(residuals, [8, 8], 0.5, eager=True) as session:
            for _ in range(2):
                while waiting := [sequence for sequence in sequences if sequence.unread]:
                    found.update({passed.sequence: passed for passed in session.step(waiting, logits=True)})
                for sequence, text in zip(sequences, texts, strict=True):
                    sequence.append(text[-1], None)
        tolerance = 1e-3 if model.network.dtype == torch.float32 and not model.quantize else 0.1
        for sequence, logits in zip(sequences, expected, strict=True):
            passed = found[sequence]
            if passed.residuals is None or passed.residuals.shape != (1, 1, model.config.hidden_size):
                raise NotImplementedError("its blocks do not return one residual stream")
            # A shift of all logits changes no probability, so only the spread counts.
            if not (passed.values.float() - logits).std() <= tolerance * logits.std():
                raise NotImplementedError("cached decoding does not match its own forward pass")
