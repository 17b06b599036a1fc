"""The native backend's loop: batched, and refilled as lines finish."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice

import torch

from sophia_eval.bank.recipes import Signal
from sophia_eval.bank.store import Bank
from sophia_eval.engine.backend import POOLED_TOGETHER, Advance, Document
from sophia_eval.engine.model import Model
from sophia_eval.engine.native.line import Line
from sophia_eval.engine.native.reader import Reader, open_reader
from sophia_eval.engine.native.residual import Residuals
from sophia_eval.engine.native.runner import Runner, Session
from sophia_eval.engine.native.sampling import Choice, choose
from sophia_eval.steering.request import Pooled, Request, Result, require_room
from sophia_eval.steering.rollout import Rollout
from sophia_eval.steering.turn import Setup

_MEMORY_SHARE = 0.5
# Past these, linear layers get no faster. Free memory and the rows' real lengths decide how many of them run.
_CPU_ROWS = 128
_GPU_ROWS = 256


class NativeBackend:
    """A `Backend` over the model's own modules. `embedder` gives the backend of a bank's embedder."""

    def __init__(
        self,
        model: Model,
        embedder: Callable[[Bank], "NativeBackend"] | None = None,
        batch_size: int | None = None,
        compile: bool = False,
    ) -> None:
        self.model = model
        self.runner = Runner(model, compile)
        self._embedder = embedder
        self._batch_size = batch_size or (_CPU_ROWS if model.device.type == "cpu" else _GPU_ROWS)

    def generate(self, requests: Sequence[Request], advance: Advance) -> Iterator[Result]:
        model = self.model
        setup = Setup(model.tokenizer, model.end_tokens, model.context)
        groups: dict[NativeBackend | None, dict[int, Request]] = defaultdict(dict)
        for number, request in enumerate(requests):
            require_room(len(request.prompt) + len(request.prefix), model.context, request.sample)
            embeds = Signal.FEATURE in setup.signals(request)
            groups[self._embedder(request.bank) if embeds and request.bank and self._embedder else None][number] = (
                request
            )
        for embedder, group in groups.items():
            yield from self._decode(group, setup, embedder, advance)

    def pool(
        self, documents: Iterable[Document], layers: tuple[int, ...], window: int | None, advance: Advance
    ) -> Iterator[Pooled]:
        waiting = iter(documents)
        with open_reader(self.runner, POOLED_TOGETHER, window, layers) as reader:
            while group := list(islice(waiting, POOLED_TOGETHER)):
                with torch.inference_mode():
                    pooled = reader.pool(group, advance)
                yield from pooled

    def _decode(
        self, requests: dict[int, Request], setup: Setup, embedder: "NativeBackend | None", advance: Advance
    ) -> Iterator[Result]:
        some = requests.values()
        patched = sorted(
            {layer for each in some for policy in setup.policies(each) if policy for layer in policy.layers}
        )
        probes = [each.probe for each in some if Signal.PROBE in setup.signals(each)]
        read = tuple(dict.fromkeys([*next(iter(some)).record, *probes]))
        longest = max(min(len(each.prompt) + each.max_tokens, setup.context) for each in some)
        rows = min(len(some), self._batch_size) * max(len(each.arms) for each in some)

        with ExitStack() as scope:
            reader = scope.enter_context(open_reader(embedder.runner, rows)) if embedder else None
            residuals = Residuals(self.model, patched, read)
            session = scope.enter_context(self.runner.session(residuals, [longest] * rows, _MEMORY_SHARE))
            waiting, lines = deque(requests.items()), list[Line]()
            while waiting or lines:
                with torch.inference_mode():
                    while waiting and len(lines) < self._batch_size:
                        lines.append(Line(Rollout(*waiting.popleft(), setup), session, reader, read))
                    advance(_run_model(lines, session))
                    lines = _choose_tokens(lines, advance)
                    lines = _decide(lines, reader)
                    results = [result for line in lines if line.rollout.ending for result in line.close()]
                lines = [line for line in lines if not line.rollout.ending]
                yield from results


def _run_model(lines: list[Line], session: Session) -> int:
    """One pass, and how many tokens of prompts it read. Lines that have more to read, or wait, get no logits."""
    owners = {line.sequence: line for line in lines}
    return sum(owners[output.sequence].take(output) for output in session.step(list(owners), logits=True))


def _choose_tokens(lines: list[Line], advance: Advance) -> list[Line]:
    """Give each line its next token, forking the arms that disagree."""
    writing = [line for line in lines if line.logits is not None and not line.rollout.replaying]
    choices = [
        Choice(line.logits, line.sequence.tokens, line.rollout.draws()) for line in writing if line.logits is not None
    ]
    tokens = dict(zip(writing, choose(choices), strict=True))
    advance(sum(map(len, tokens.values())))
    successors = []
    for line in lines:
        if line not in tokens:
            successors.append(line)
            continue
        forced = line.rollout.forced[:1] * len(tokens[line])
        for token, part in line.part(forced or tokens[line]):
            part.push(token)
            successors.append(part)
    return successors


def _decide(lines: list[Line], embedder: Reader | None) -> list[Line]:
    """Embed the steps that closed, in one pass, then ask the gates and fork the arms whose decisions differ."""

    def embed(some: list[Line]) -> None:
        if embedder:
            embedder.read([line.text for line in some if line.text])

    embed([line for line in lines if line.logits is not None])
    successors = []
    for line in lines:
        if line.logits is None:
            successors.append(line)
            continue
        for decision, part in line.part(line.decide()):
            part.follow(decision)
            successors.append(part)
            if part.waits:
                embed([part])
                part.decide()
    return successors
