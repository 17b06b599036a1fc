"""From what is asked for to the responses that answer it. `run` and `lm_eval` both come through `prepare`."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

from sophia_eval import grading
from sophia_eval.bank import hit_rate
from sophia_eval.bank.prefixes import fires_at_all_prefixes
from sophia_eval.bank.shelf import check_delimiters, check_prompt, check_unseen, embedder_source
from sophia_eval.bank.store import Bank, Prefix
from sophia_eval.engine.model import Profile
from sophia_eval.errors import SophiaError
from sophia_eval.hashing import digest
from sophia_eval.method import Signal
from sophia_eval.pipeline.jobs import Job, jobs_for
from sophia_eval.problems.benchmark import BENCHMARKS, Benchmark, Decoding, Posed
from sophia_eval.problems.questions import Problem, commonest_gold
from sophia_eval.steering.arms import SEED, Arm, Sampling
from sophia_eval.steering.request import Request, require_room
from sophia_eval.store import arms as stored_arms
from sophia_eval.store.arms import GREEDY, StoredArm
from sophia_eval.store.runs import Head, Setup
from sophia_eval.store.shards import Shard

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What to run.

    Args:
        benchmark, problems: The questions. With none, only the hit rate is run.
        arms: For the answers. A recipe's conditions among them are also replayed, for its hit rate.
        bank: For the arms that are recipes.
        posed: The questions as lm-eval has already put them. By default the benchmark does so.
        decoding: The user's budget, stop strings and sampling, which go before the benchmark's.
        samples: Responses to each question, under each arm.
        repeats: Responses that an lm-eval task turns into one answer.
        seed: Of sampling.
        cue: The words that prompt for a forced answer, in place of the benchmark's.
        prefixes: For each state. With 0, no hit rate.
        transfer: Allow a bank of another dataset or prompt.
        data_dir, traces: Where the questions and the text of hit-rate prefixes are found.
        embedder: A local copy of the bank's.
        name: What tables call a file of questions.
        shuffle: The seed by which `problems` were drawn, for the record.
    """

    benchmark: Benchmark
    problems: Sequence[Problem]
    arms: Sequence[Arm]
    bank: Bank | None = None
    posed: Sequence[Posed] | None = None
    decoding: Decoding = field(default_factory=Decoding)
    samples: int = 1
    repeats: int = 1
    seed: int | None = None
    cue: str | None = None
    prefixes: int | None = None
    transfer: bool = False
    data_dir: str | None = None
    traces: str | None = None
    embedder: str | None = None
    name: str | None = None
    shuffle: int | None = None


@dataclass(frozen=True)
class Work(Head):
    """A run that has yet to be decoded. Its jobs are in the order of its rows."""

    answers: Sequence[Job]
    replays: Sequence[Job]

    def part(self, shard: Shard) -> "Work":
        def own(jobs: Sequence[Job]) -> list[Job]:
            return [job for job in jobs if job.place % shard.count == shard.number - 1]

        return replace(self, shard=shard, answers=own(self.answers), replays=own(self.replays))


def prepare(plan: Plan, model: Profile) -> Work:
    """Look up and check all that can be, before any weights load."""
    bank = plan.bank
    at_home = _check_bank(bank, plan, model) if bank else False
    requests = list(_requests(plan, model, at_home))
    answering = _answering(plan) if requests else []
    replaying = _replaying(plan, model) if at_home else {}
    if not (requests or any(replaying.values())):
        raise SophiaError("there is no question and no prefix to run: raise --limit or --prefixes")

    def stored(arm: Arm, replays: bool) -> StoredArm:
        policy = model.traits.policy(arm, bank)
        if not (bank and policy.recipe):
            return policy.stored
        if Signal.FEATURE in policy.method.reads:
            embedder_source(bank, plan.embedder)
        if not (policy.acts or replays):
            return GREEDY  # a recipe may watch it, and that changes no token
        prefixes = digest([prefix.id for prefix in replaying[arm]]) if replaying.get(arm) else ""
        elsewhere = None if at_home or bank.portable else bank.dataset
        return replace(policy.stored, prefixes=prefixes, transferred_from=elsewhere)

    rows = (
        [(arm, stored(arm, False)) for arm in answering],
        [(arm, stored(arm, True)) for arm in replaying if replaying[arm]],
    )
    distinct = {each.identity: each for _, each in (*rows[0], *rows[1])}
    names = dict(zip(distinct, stored_arms.names(list(distinct.values())), strict=True))
    answers, replays = ({names[each.identity]: arm for arm, each in reversed(some)} for some in rows)
    order = list(names.values())
    return Work(
        _setup(plan, model, [request for *_, request in requests]),
        {names[identity]: arm for identity, arm in distinct.items()},
        None,
        [job for name in order if name in answers for job in jobs_for(model, name, answers[name], requests)],
        [
            job
            for name in order
            if (arm := replays.get(name))
            for job in jobs_for(model, name, arm, _replay_requests(plan, model, arm, replaying[arm]))
        ],
    )


def _check_bank(bank: Bank, plan: Plan, model: Profile) -> bool:
    """Returns whether it was built for this dataset and prompt."""
    prompt = model.tokenizer.prompt_hash(plan.benchmark)
    if not plan.transfer:
        check_prompt(bank, prompt)
    check_delimiters(bank, model.tokenizer.delimiters)
    check_unseen(bank, map(plan.benchmark.bare, plan.problems))
    return (bank.dataset, bank.prompt) == (plan.benchmark.dataset, prompt)


def _answering(plan: Plan) -> list[Arm]:
    """Greedy stands once, and first. The first recipe's gate watches it."""
    greedy = [arm for arm in plan.arms if arm.method == "greedy" or (arm.is_recipe and arm.control == "greedy")]
    return [
        *greedy[:1],
        *(arm if arm.is_recipe else arm.given(seed=_seed(plan)) for arm in plan.arms if arm not in greedy),
    ]


def _seed(plan: Plan) -> int:
    return next(
        each for each in (plan.seed, plan.benchmark.seed, plan.bank.seed if plan.bank else SEED) if each is not None
    )


def _requests(plan: Plan, model: Profile, at_home: bool) -> Iterator[tuple[int, Problem, int, Request]]:
    """For each sample of each question, with no arm yet."""
    benchmark, tokenizer, bank = plan.benchmark, model.tokenizer, plan.bank
    posed = benchmark.posed(plan.problems, bool(tokenizer.template)) if plan.posed is None else plan.posed
    of_traces = bank.max_tokens if bank and at_home and benchmark.name in BENCHMARKS else 0
    cue = benchmark.cue if plan.cue is None else f"\n\n{plan.cue}"
    for place, (problem, each) in enumerate(zip(plan.problems, posed, strict=True)):
        prompt, decoding = tokenizer.chat(each.prompt, benchmark.thinking), plan.decoding.over(each.decoding)
        require_room(len(prompt), model.context, f"{problem.split}/{problem.index}")
        thinks = bool(tokenizer.delimiters or tokenizer.opened_by(prompt))
        request = Request(
            prompt,
            decoding.budget or of_traces or benchmark.budget_for(thinks),
            bank=bank,
            question=problem.question,
            sample=f"{problem.hash}#{problem.copy}" if problem.copy else problem.hash,
            stop=decoding.stop or (),
            sampling=replace(_sampling(plan, decoding, model.traits.recommended), seed=_seed(plan)),
            cue=cue,
            posed=each.prompt,
            thinking=benchmark.thinking,
        )
        yield from ((place, problem, turn, request.again(turn)) for turn in range(plan.samples * plan.repeats))


def _sampling(plan: Plan, decoding: Decoding, recommended: Sampling) -> Sampling:
    samples = plan.decoding.samples if plan.decoding.samples is not None else plan.samples > 1 or decoding.samples
    sampling = replace(recommended, **decoding.sampling)
    if samples and sampling.temperature:
        return sampling
    if plan.samples > 1:
        raise SophiaError("greedy decoding gives every sample the same text: pass a temperature above 0")
    return Sampling(repetition_penalty=sampling.repetition_penalty)


def _replaying(plan: Plan, model: Profile) -> dict[Arm, list[Prefix]]:
    """Each condition of each recipe with its prefixes. Beside `sophia` stands `global`, where the recipe has one."""
    found: dict[Arm, list[Prefix]] = {}
    by_gate: dict[Arm, list[Prefix]] = {}
    for arm in (arm for arm in plan.arms if arm.is_recipe and arm.control != "cut" and plan.prefixes != 0):
        recipe = model.traits.policy(arm, plan.bank).recipe
        assert recipe
        if (gate := arm.under("greedy")) not in by_gate:
            sources = plan.prefixes, plan.data_dir, plan.traces, model.tokenizer.encode, plan.benchmark
            try:
                by_gate[gate] = hit_rate.replayable(recipe, *sources)
            except hit_rate.TextWithheld as reason:
                if plan.prefixes or not plan.problems:
                    raise
                logger.warning("no hit rate: %s", reason)
                return {}
        beside = (
            ["global"]
            if arm.control == "sophia" and gate in plan.arms and recipe.global_direction() is not None
            else []
        )
        found |= {arm.under(control): by_gate[gate] for control in (*beside, arm.control)}
    return found


def _replay_requests(
    plan: Plan, model: Profile, arm: Arm, prefixes: Sequence[Prefix]
) -> list[tuple[int, Prefix, int, Request]]:
    bank, recipe, tokenizer = plan.bank, model.traits.policy(arm, plan.bank).recipe, model.tokenizer
    assert bank and recipe
    asked = [Problem(plan.benchmark.name, each.split, each.index, each.question or "", "") for each in prefixes]
    return [
        (
            place,
            prefix,
            0,
            Request.after(
                prefix, tokenizer.chat(posed.prompt, plan.benchmark.thinking), bank, fires_at_all_prefixes(recipe)
            ),
        )
        for place, (prefix, posed) in enumerate(
            zip(prefixes, plan.benchmark.posed(asked, bool(tokenizer.template)), strict=True)
        )
    ]


def _setup(plan: Plan, model: Profile, requests: Sequence[Request]) -> Setup:
    benchmark, tokenizer = plan.benchmark, model.tokenizer
    first = requests[0] if requests else Request([], (plan.bank and plan.bank.max_tokens) or benchmark.budget_for(True))
    prompt = tokenizer.prompt_hash(benchmark)
    if benchmark.metric:  # as lm-eval's own sample logs hash them
        texts = (
            tokenizer.rendered(each.posed, benchmark.thinking) for each in requests[:: plan.samples * plan.repeats]
        )
        prompt = digest([hashlib.sha256(text.encode()).hexdigest() for text in texts])
    decodings = [(each.max_tokens, each.stop, asdict(each.sampling)) for each in requests]
    if any(each != decodings[0] for each in decodings) or tokenizer.add_bos is not None:
        prompt = digest(prompt, decodings, tokenizer.add_bos)
    sampled = first.sampling if first.sampling.temperature else replace(first.sampling, seed=0)
    return Setup(
        model=model.id,
        dtype=model.dtype,
        quantize=model.quantize,
        dataset=benchmark.name,
        questions=digest([(problem.question, problem.gold) for problem in plan.problems]),
        prompt=prompt,
        max_tokens=first.max_tokens,
        delimiters=tokenizer.delimiters,
        end_tokens=tuple(sorted(model.end_tokens)),
        context=model.context,
        longest_prompt=max((len(each.prompt) for each in requests), default=0),
        stop=first.stop,
        cue=plan.cue or "",
        sampling=None if sampled == Sampling() else asdict(sampled),
        samples=plan.samples,
        repeats=plan.repeats,
        grader=grading.VERSION,
        metric=benchmark.metric,
        marking=benchmark.marking(plan.problems),
        name=plan.name or "",
        shuffle=plan.shuffle,
        commonest_gold=commonest_gold(plan.problems),
    )
