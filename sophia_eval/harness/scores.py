"""lm-eval's logged samples as our scores, which `report`, `record` and `check` read."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from sophia_eval import grading
from sophia_eval.bank.store import Bank
from sophia_eval.engine.generator import environment
from sophia_eval.harness.model import SophiaLM
from sophia_eval.harness.tasks import AnswerTask
from sophia_eval.hashing import digest
from sophia_eval.pipeline.plan import steering_settings
from sophia_eval.problems.benchmark import TASK_PREFIX, find_benchmark
from sophia_eval.problems.identity import question_hash
from sophia_eval.steering.arms import Sampling
from sophia_eval.steering.controller import Policy
from sophia_eval.store.records import AnswerScore, ReplayScore, Scores
from sophia_eval.store.runs import Answer, RunSettings

Samples = Mapping[str, list[dict[str, Any]]]  # by condition

_UNSTEERED: dict[str, Any] = {
    "recipe": "none",
    "alpha": None,
    "layers": (),
    "seed": 0,
    "target": None,
    "min_dwell": 2,
    "states": 0,
    "prefixes": digest([]),
}


def answer_scores(model: SophiaLM, task: Any, samples: Samples, metric: str, filter: str) -> Scores:
    ours, name, first = isinstance(task, AnswerTask), task.config.task, next(iter(samples.values()))
    asked = [
        (doc["question"], doc["gold"]) if ours else (str(task.doc_to_text(doc)), str(task.doc_to_target(doc)))
        for doc in (sample["doc"] for sample in first)
    ]

    def answer(condition: str, sample: dict[str, Any], question: str, gold: str) -> Answer:
        made = sample["resps"][0][0].generation
        split, index = (sample["doc"]["split"], sample["doc"]["index"]) if ours else ("test", sample["doc_id"])
        correct = bool(sample[metric]) and not made.truncated
        return Answer(condition, question_hash(question), split, index, question, gold, correct, made)

    answers = [
        answer(condition, sample, *pair)
        for condition, own in samples.items()
        for sample, pair in zip(own, asked, strict=True)
    ]
    context, arguments = first[0]["arguments"][0]
    budget, stop, sampling = model.generation_settings(context, arguments, ours)
    bank, dataset = model.bank_for(name, first[0]["doc"]), task.benchmark.name if ours else TASK_PREFIX + name
    prompt = model.loaded.tokenizer.prompt_hash(task.benchmark) if ours else None
    at_home = not bank or bank.portable or (bank.prompt == prompt if ours else bank.dataset == dataset)
    settings = _settings(
        model,
        bank,
        dataset=dataset,
        questions=digest(asked),
        prompt=prompt or digest([sample["prompt_hash"] for sample in first]),
        max_tokens=budget,
        stop=stop,
        sampling=None if sampling == Sampling() else asdict(sampling),
        metric="" if ours else f"{metric},{filter}",
        transferred_from=bank.dataset if bank and not (at_home and _same_questions(bank, task)) else None,
    )
    return Scores(settings, environment(model.loaded), tuple(map(AnswerScore.of, answers)), ())


def replay_scores(model: SophiaLM, task: Any, samples: Samples) -> list[Scores]:
    """For each bank."""
    first, found = next(iter(samples.values())), []
    for dataset in dict.fromkeys(sample["doc"]["dataset"] for sample in first):
        replays = tuple(
            replace(ReplayScore.of(task.outcome(doc, each["resps"][0][0])), condition=condition)
            for condition, own in samples.items()
            for each in own
            if (doc := each["doc"])["dataset"] == dataset and "hit_rate" in each
        )
        bank = model.shelf[dataset]
        settings = _settings(
            model,
            bank,
            [sample["doc"]["prefix"] for sample in first if sample["doc"]["dataset"] == dataset],
            dataset=dataset,
            questions=digest([]),
            prompt=bank.prompt,
            max_tokens=bank.max_tokens or find_benchmark(dataset).budget_for(thinks=True),
        )
        found.append(Scores(settings, environment(model.loaded), (), replays))
    return found


def _same_questions(bank: Bank, task: Any) -> bool:
    return bank.portable or not isinstance(task, AnswerTask) or bank.dataset == task.benchmark.dataset


def _settings(model: SophiaLM, bank: Bank | None, prefixes: Sequence[str] = (), **others: Any) -> RunSettings:
    loaded, steering = model.loaded, _UNSTEERED
    if bank and (arm := model.steering.arm(model.condition, bank)).recipe:
        steering = steering_settings(arm, Policy(arm, bank).recipe, prefixes)
    return RunSettings(
        model=loaded.id,
        dtype=loaded.dtype,
        quantize=loaded.quantize,
        bank=bank.hash if bank else "",
        conditions=model.conditions,
        grader=grading.VERSION,
        checkpoint=loaded.id.fingerprint,
        delimiters=loaded.tokenizer.delimiters,
        stopping=loaded.stopping,
        **steering | others,
    )
