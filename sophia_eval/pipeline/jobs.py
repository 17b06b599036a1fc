"""A job is one response that is wanted. Its key is made from all that decides it, so a stored one is never stale."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol

from sophia_eval.engine.generator import SteeredGenerator
from sophia_eval.engine.model import Profile
from sophia_eval.hashing import digest
from sophia_eval.method import Signal
from sophia_eval.reasoning.generation import Generation
from sophia_eval.steering.arms import Arm
from sophia_eval.steering.request import Request
from sophia_eval.store.arms import GREEDY


@dataclass(frozen=True)
class Job:
    """`key` has two parts. The first names the response's tokens, and the second how its steps are annotated."""

    key: str
    name: str  # of its arm
    arm: Arm
    request: Request  # without arms
    case: Any  # the problem or the prefix
    place: int = 0  # of that, among its kind
    sample: int = 0


class Store(Protocol):
    def get(self, key: str) -> Generation | None: ...
    def __setitem__(self, key: str, generation: Generation) -> None: ...


def response_in(key: str) -> str:
    return key.partition("-")[0]


def jobs_for(model: Profile, name: str, arm: Arm, requests: Iterable[tuple[int, Any, int, Request]]) -> list[Job]:
    """From each request, with its case's place, that case, and its sample."""
    asked = ((model.asked_by(arm, request), place, case, sample) for place, case, sample, request in requests)
    return [
        Job(_key(model, arm, request), name, arm, request, case, place, sample)
        for request, place, case, sample in asked
    ]


def _key(model: Profile, arm: Arm, request: Request) -> str:
    policy = model.traits.policy(arm, request.bank)
    sampling, stored = policy.sampling(request.sampling, model.traits.recommended), policy.stored
    by_chance = sampling.temperature or stored.control == "random"
    only_watches = not (policy.acts or request.one_step)
    embedded = request.question if Signal.FEATURE in policy.method.reads else None
    gate = (GREEDY.identity, None) if only_watches else (stored.identity, embedded)
    response = digest(
        model.key,
        *(request.prompt, request.limit(model.context), request.stop, request.sample if by_chance else None),
        *(request.prefix, request.fires, request.state, request.one_step),
        *(gate, asdict(sampling), None if gate[0] == GREEDY.identity else request.cue),
    )
    return f"{response}-{digest(asdict(request.rules), stored.identity, embedded)[:8]}"


def decode(
    jobs: Sequence[Job],
    generator: Callable[[], SteeredGenerator],
    store: Store,
    label: str | None,
    known: Mapping[str, Generation] | None = None,
) -> dict[str, Generation]:
    """By key. Only what neither `known` nor the store has is decoded, and each response is stored as it ends."""
    known = known or {}
    made = {job.key: found for job in jobs if (found := known.get(job.key) or store.get(job.key))}
    alike = {response_in(key): found for key, found in {**known, **made}.items()}
    groups: dict[str, dict[str, Job]] = {}  # jobs of one request share their work until their texts differ
    guides: dict[str, Generation] = {}
    for job in jobs:
        request = job.request
        shared = digest(request.prompt, request.prefix, request.sample, request.question, id(request.bank))
        shared = digest(shared, request.max_tokens, request.stop, asdict(request.sampling), request.cue)
        shared += job.arm.method * bool(request.prefix)  # a prefix comes with one recipe's state and readings
        if guide := alike.get(response_in(job.key)):
            guides.setdefault(shared, guide)
        if job.key not in made:
            groups.setdefault(shared, {}).setdefault(job.key, job)
    if not groups:
        return made
    encode, todo = generator().model.tokenizer.encode, [list(group.values()) for group in groups.values()]
    requests = [
        replace(
            some[0].request,
            arms=tuple(job.arm for job in some),
            expected=encode(guides[shared].text) if shared in guides else some[0].request.expected,
        )
        for shared, some in zip(groups, todo, strict=True)
    ]
    for result in generator().stream(requests, label):
        key = todo[result.request][result.arm].key
        store[key] = made[key] = result.generation
    return made
