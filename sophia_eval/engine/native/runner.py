"""Feeding sequences to a model, through the fastest cache that gives the model's own outputs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sophia_eval.engine.model import Model
from sophia_eval.engine.native import gpu
from sophia_eval.engine.native.paged import MOST_TOKENS, Paged, paged_attention, pool_size, survey
from sophia_eval.engine.native.pages import LayerShape, Pool
from sophia_eval.engine.native.sequence import Sequence
from sophia_eval.engine.native.serial import Serial
from sophia_eval.engine.patching import Taps
from sophia_eval.errors import SophiaError, first_line
from sophia_eval.steering.policy import Patch

logger = logging.getLogger(__name__)

# Not cuDNN's, which builds a plan for each new shape. Nearly every pass has one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_LONGEST_SERIAL_PASS = 2**15  # tokens


class Session:
    """A model with its KV cache in place."""

    def __init__(self, cache: Paged | Serial) -> None:
        self.cache = cache
        self.fork = cache.fork
        self.release = cache.release
        self.room_for = cache.room_for
        self.step = cache.step  # one pass over as many unread tokens as fit. The others wait, in their order

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Drop the tokens past this length, if there are any."""
        if length < len(sequence.tokens):
            del sequence.tokens[length:]
            sequence.patches = {at: patch for at, patch in sequence.patches.items() if at < length}
            self.cache.shorten(sequence, length)


class Runner:
    """Prepares a model once, and opens sessions on it. Each way to run it is checked before it is trusted."""

    def __init__(self, model: Model, compile: bool = False) -> None:
        self.model = model
        self.gpu: Any = None  # a `gpu.graphed.Graphs`, where those work
        self._compiled = torch.compile(model.network, dynamic=True) if compile else None
        self._faster = None
        if model.device.type == "cpu" and not compile:
            from sophia_eval.engine.native.cpu.blocks import FasterParts

            self._faster = FasterParts(model)
        self._layers: list[LayerShape] | None = None
        try:
            with torch.inference_mode(), model.evaluating():
                self._layers = survey(model)
            if not self._try_gpu(self._layers):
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
        """Whether it runs on the CPU's loops in numba."""
        plain = self._compiled is None and self.gpu is None
        return self._layers is not None and all(each.float32_on_cpu for each in self._layers) and plain

    @property
    def drafts(self) -> bool:
        """Whether speculative decoding pays. Only the CPU's own loops take many short spans in one call."""
        return self.on_own_loops

    @property
    def runs_ahead(self) -> bool:
        """Whether a pass is started before the host has looked at the last one's tokens. It pays on a GPU."""
        return self.gpu is not None

    @property
    def bytes_a_token(self) -> int:
        return sum(layer.bytes_a_token for layer in self._layers or ())

    @contextmanager
    def session(
        self,
        lengths: list[int],
        share: float,
        patched: tuple[int, ...] = (),
        read: tuple[int, ...] = (),
        eager: bool = False,
    ) -> Iterator[Session]:
        """`lengths` are the most that may be cached at once, and `share` is the part of free memory to stay within."""
        model, layers = self.model, self._layers

        def taps() -> Taps:
            tokens = MOST_TOKENS if layers else min(max(lengths), _LONGEST_SERIAL_PASS)
            return Taps(patched, read, tokens, model.config.hidden_size, model.network.dtype, model.device)

        with ExitStack() as scope:
            scope.enter_context(model.evaluating())
            scope.enter_context(paged_attention(model) if layers else nullcontext())
            if self.gpu:
                cache = scope.enter_context(self.gpu.cache(lengths, share, (patched, read), taps))
            else:
                scope.enter_context(self._faster.lent(fuse=self.on_own_loops) if self._faster else nullcontext())
                scope.enter_context(sdpa_kernel(_ATTENTION_KERNELS))
                pool = Pool(layers, pool_size(layers, lengths, share)) if layers else None
                cache = Paged(model, layers, taps(), pool) if layers and pool else Serial(model, taps())
                if self._compiled is not None and isinstance(cache, Paged) and not eager:
                    cache.network = self._compiled
                    # Else a graph that was compiled without our hooks would serve a later call, unsteered.
                    scope.enter_context(torch._dynamo.config.patch(skip_nnmodule_hook_guards=False))
            scope.enter_context(cache.taps.hooked(model.blocks))
            yield Session(cache)

    def _try_gpu(self, layers: list[LayerShape]) -> bool:
        """The fastest of the GPU's ways that passes its checks. Each that fails is named."""
        if not gpu.serves(self.model):
            return False
        for ways in gpu.WAYS:
            try:
                from sophia_eval.engine.native.gpu.graphed import Graphs

                self.gpu = Graphs(self.model, layers, **ways)
                self._check()
                self._check_replay()
                return True
            except Exception as error:  # Triton, the compiler and CUDA each have their own kinds
                self.gpu = None
                logger.warning("%s cannot run on %s (%s)", self.model.name, gpu.called(ways), first_line(error))
        logger.warning("it runs on torch's own attention, which is slower, and whose text can depend on the batch")
        return False

    def _texts(self) -> list[list[int]]:
        """Ordinary words: on control tokens, half-precision rounding alone can move the logits past any tolerance."""
        encode = self.model.tokenizer.encode
        return [encode(text)[:size] for text, size in (("So we add 2 and 3.", 5), ("Then it is", 3))]

    def _decoded(self, session: Session, texts: list[list[int]], patch: Patch | None = None) -> list[Tensor]:
        """Each text is prefilled, and its last token is decoded under the patch. Gives the logits after that."""
        sequences, found = [Sequence(text[:-1]) for text in texts], dict[Sequence, Tensor]()
        for _ in range(2):
            while waiting := [sequence for sequence in sequences if sequence.unread]:
                passed = session.step(waiting, logits=True)
                found.update(zip(passed.sequences, passed.values.float().clone(), strict=True))
            for sequence, text in zip(sequences, texts, strict=True):
                sequence.append(text[-1], patch)
        for sequence in sequences:
            session.release(sequence)
        return [found[sequence] for sequence in sequences]

    @torch.inference_mode()
    def _check(self) -> None:
        """Two sequences, prefilled and then decoded, must give the logits of the model's own forward."""
        model, texts, shapes = self.model, self._texts(), set()

        def note(block: object, inputs: object, output: Any) -> None:
            shapes.add((output[0] if isinstance(output, tuple) else output).shape[::2])

        with model.evaluating(), model.blocks[-1].register_forward_hook(note):
            expected = [model.network(torch.tensor([text], device=model.device)).logits[0, -1] for text in texts]
        if shapes != {(1, model.config.hidden_size)}:
            raise NotImplementedError("its blocks do not return one residual stream")
        with self.session([8, 8], 0.5, read=(len(model.blocks) - 1,), eager=True) as session:
            found = self._decoded(session, texts)
        tolerance = 1e-3 if model.network.dtype == torch.float32 and not model.quantize else 0.1
        for ours, theirs in zip(found, expected, strict=True):
            # A shift of all logits changes no probability, so only the spread counts.
            if not (ours - theirs.float()).std() <= tolerance * theirs.float().std():
                raise NotImplementedError("cached decoding does not match its own forward pass")

    @torch.inference_mode()
    def _check_replay(self) -> None:
        """Graphs that were captured on one input, replayed on another with a patch, must match eager passes."""
        texts, width, layers = self._texts(), self.model.config.hidden_size, (len(self.model.blocks) // 2,)
        patch = Patch(layers, np.full((1, width), width**-0.5, np.float32))
        with self.session([8, 8], 0.5, patched=layers) as session:
            plain = self._decoded(session, texts[::-1])[::-1]
            replayed = self._decoded(session, texts, patch)
            with self.gpu.uncaptured():
                eager = self._decoded(session, texts, patch)
        if not all(map(torch.equal, replayed, eager)) or any(map(torch.equal, replayed, plain)):
            raise NotImplementedError("a replayed pass does not match an eager one")
