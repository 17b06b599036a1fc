"""The decode loop of every backend: batched, and refilled as lines finish."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch

from sophia_eval.bank.store import Bank
from sophia_eval.engine.backend import Advance, Backend, Batch, Load
from sophia_eval.engine.line import Line
from sophia_eval.engine.native.backend import NativeBackend
from sophia_eval.engine.native.reader import Reader, open_reader
from sophia_eval.method import Signal
from sophia_eval.steering.request import Request, Result, require_room
from sophia_eval.steering.rollout import Rollout
from sophia_eval.steering.turn import Traits

_MEMORY_SHARE = 0.5  # of free memory, for the target's cache
_JOINT_SHARE = 0.7  # for that and the embedder's together


def generate(
    backend: Backend, embedders: Callable[[Bank], NativeBackend], requests: Sequence[Request], advance: Advance
) -> Iterator[Result]:
    """Drive a `Rollout` for each request, and give every arm's result as it ends."""
    model = backend.model
    traits = model.traits
    groups: dict[NativeBackend | None, dict[int, Request]] = defaultdict(dict)
    for number, request in enumerate(requests):
        require_room(len(request.prompt) + len(request.prefix), model.context, request.sample)
        embeds = Signal.FEATURE in traits.signals(request)
        groups[embedders(request.bank) if embeds and request.bank else None][number] = request
    if len(groups) > 1 and None in groups:  # these can join any batch, and share its prompts and prefixes
        plain = groups.pop(None)
        next(iter(groups.values())).update(plain)
    for embedder, group in groups.items():
        yield from _decode(backend, embedder, group, traits, advance)


def _decode(
    backend: Backend, embedder: NativeBackend | None, requests: dict[int, Request], traits: Traits, advance: Advance
) -> Iterator[Result]:
    load = _load(list(requests.values()), traits, backend.batch_size)
    with ExitStack() as scope:
        target_share, embedder_share = _shares(backend, embedder)
        batch = scope.enter_context(backend.batch(load, target_share))
        reader = scope.enter_context(open_reader(embedder.runner, load.rows, embedder_share)) if embedder else None
        waiting, lines = deque(_with_prefixes_together(requests)), list[Line]()
        while waiting or lines:
            with torch.inference_mode():
                while waiting and len(lines) < backend.batch_size:
                    lines.append(Line(Rollout(*waiting.popleft(), traits), batch, reader, load.read))
                running = _as_many_as_fit(lines, reader)
                lines = _decide(_write(lines[:running], batch, advance), reader) + lines[running:]
                results = [result for line in lines if line.rollout.ending for result in line.close()]
            lines = [line for line in lines if not line.rollout.ending]
            yield from results


def _with_prefixes_together(requests: dict[int, Request]) -> list[tuple[int, Request]]:
    """Prefixes of one response follow each other, so that the later ones find its keys and values in the cache."""
    return sorted(requests.items(), key=lambda each: each[1].prompt + each[1].prefix if each[1].prefix else [])


def _load(requests: list[Request], traits: Traits, batch_size: int) -> Load:
    patched = {layer for each in requests for policy in traits.policies(each) for layer in policy.layers}
    probes = [each.probe for each in requests if Signal.PROBE in traits.signals(each)]
    return Load(
        patched=tuple(sorted(patched)),
        read=tuple(dict.fromkeys([*requests[0].record, *probes])),
        rows=min(len(requests), batch_size) * max(len(each.arms) for each in requests),
        longest=max(len(each.prompt) + each.limit(traits.context) for each in requests),
    )


def _shares(target: Backend, embedder: Backend | None) -> tuple[float, float]:
    """The two caches hold the same text, so each gets room for as many tokens."""
    if not (embedder and target.bytes_a_token):
        return _MEMORY_SHARE, _MEMORY_SHARE
    part = _JOINT_SHARE / (target.bytes_a_token + embedder.bytes_a_token)
    first, second = part * target.bytes_a_token, part * embedder.bytes_a_token
    # A CPU commits memory only as it is used. On a GPU the target's cache has left free memory by then.
    return first, second if embedder.model.device.type == "cpu" else second / (1 - first)


def _as_many_as_fit(lines: list[Line], embedder: Reader | None) -> int:
    """The youngest wait while the embedder has no room for their text. It would else read that again at each step."""
    count = embedder.room_for([line.text for line in lines if line.text]) if embedder else len(lines)
    for line in lines[count:]:
        line.release_text()
    return count


def _write(lines: list[Line], batch: Batch, advance: Advance) -> list[Line]:
    """Each line that the model has read to its end gets a token, and forks where its arms disagree.

    Lines whose drafts are holding go on by themselves, and the next pass waits for them.
    """
    due = [line for line in lines if line.row.ready] or lines
    chosen = batch.step({line.row: line.ask() for line in due}, advance)
    successors, written = [], 0
    for line in lines:
        if (found := chosen.get(line.row)) is None or line.rollout.replaying:
            line.undecided = found is not None
            successors.append(line)
            continue
        tokens, probability = found
        written += len(tokens)
        for token, part in ((tokens[0], line),) if tokens.count(tokens[0]) == len(tokens) else line.part(tokens):
            part.push(token, probability)
            successors.append(part)
    advance(written)
    return successors


def _decide(lines: list[Line], embedder: Reader | None) -> list[Line]:
    """Embed the steps that closed, in one pass, then ask the gates and fork the arms whose decisions differ."""

    def embed(some: list[Line]) -> None:
        if embedder:
            embedder.read([line.text for line in some if line.text and line.undecided | line.waits])

    embed(lines)
    successors = []
    for line in lines:
        if not line.undecided:
            successors.append(line)
            continue
        for decision, part in line.part(line.decide()):
            part.follow(decision)
            successors.append(part)
            if part.waits:
                embed([part])
                part.decide()
    return successors
